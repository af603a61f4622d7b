// Moves one operand of the register kernel from global memory, through registers, into a shared tile that
// is indexed [k][row] whatever the operand's layout.
#pragma once
#include "common/arrays.cuh"

namespace tilemm {

// A thread moves runs of 4 elements. `Wide` promises that a run is contiguous and aligned, and that the
// contiguous axis is a whole number of runs. Otherwise runs go along k, one element at a time.
template <class Cfg, class T, class Accumulator, int Rows, bool KMajor, bool Wide>
class RegisterLoader {
  static constexpr bool kAlongK = KMajor || !Wide;
  static constexpr int kTileRuns = Rows * Cfg::block_k / 4;
  static constexpr int kRuns = ceil_div(kTileRuns, Cfg::threads);

 public:
  // A warp's transposing stores touch 16 rows at two values of k that are 4 apart. The padding puts those
  // two groups 16 banks apart.
  using SharedTile = Accumulator[Cfg::block_k][Rows + 4];

  // Loads the k-block that starts at `first_k`, which can be negative: that part is zero. Rows past the end
  // repeat the last ones, and their accumulators are never stored.
  TM_DEVICE RegisterLoader(const Matrix<T>& from, Batch batch, u32 first_row, u32 rows, int first_k) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Place place = place_of(i);
      const int k = first_k + place.k;
      next_[i] = from.at(batch, smaller(first_row + place.row, rows - (kAlongK ? 1 : 4)), 0) + k * from.strides.column;
#pragma unroll
      for (int e = 0; e < 4; ++e)
        held_[i].at[e] = k + (kAlongK ? e : 0) < 0 ? T{} : ptx::load_global(next_[i] + e * step(from));
    }
  }

  TM_DEVICE void load_next(const Matrix<T>& from) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      next_[i] += Cfg::block_k * (KMajor && Wide ? 1 : from.strides.column);
      if constexpr (Wide) {
        held_[i] = ptx::load_global(reinterpret_cast<const Vector<T, 4>*>(next_[i]));
      } else {
#pragma unroll
        for (int e = 0; e < 4; ++e) held_[i].at[e] = ptx::load_global(next_[i] + e * step(from));
      }
    }
  }

  TM_DEVICE void store(SharedTile& to) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const Place place = place_of(i);
      Vector<Accumulator, 4> run;
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        run.at[e] = Accumulator(widen(held_[i].at[e]));
        if constexpr (kAlongK) ptx::store_shared(&to[place.k + e][place.row], run.at[e]);
      }
      if constexpr (!kAlongK)
        ptx::store_shared(reinterpret_cast<Vector<Accumulator, 4>*>(&to[place.k][place.row]), run);
    }
  }

 private:
  struct Place { int row, k; };

  static TM_DEVICE i64 step(const Matrix<T>& from) { return Wide ? 1 : from.strides.column; }

  // Where there are more threads than runs, the spare ones repeat another's work.
  static TM_DEVICE Place place_of(int i) {
    const u32 run = (ptx::thread_index() % Cfg::threads + i * Cfg::threads) % kTileRuns;
    if constexpr (kAlongK) return {int(run / 2 % Rows), int(run / (2 * Rows) * 8 + run % 2 * 4)};
    else return {int(run % (Rows / 4) * 4), int(run / (Rows / 4))};
  }

  const T* next_[kRuns];
  Vector<T, 4> held_[kRuns];
};

}  // namespace tilemm
