// A product with a few rows, which is all reading B. Nothing of B is used twice, so it goes straight into registers.
//
// A thread has a run of 4 columns, and a slice of k: one run of 4 in each step. Neighbouring threads take neighbours in
// memory, whichever way B lies. At the end the threads of a column meet in shared memory, and are added in order.
#pragma once
#include "common/operands.cuh"
#include "epilogue/elements.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct VectorGemm {
  using Params = PointerParams<Cfg, Epilogue>;
  using Accumulator = typename Epilogue::Accumulator;
  template <class T> using Run = Vector<T, 4>;

  static constexpr int kRows = Cfg::block_m, kColumns = Cfg::block_n, kRuns = kColumns / 4;
  static constexpr int kSlices = Cfg::threads / kRuns, kStep = 4 * kSlices, kStepsInFlight = Cfg::block_k / kStep;
  using Sums = Run<Accumulator>[kSlices][kRows * kRuns + 1];  // the odd pitch spreads the slices over the banks
  static_assert(Cfg::b_wide && sizeof(Sums) <= Cfg::shared_bytes);

  static TM_DEVICE u32 own_run() {
    return Cfg::b_k_major ? ptx::thread_index() / kSlices : ptx::thread_index() % kRuns;
  }
  static TM_DEVICE u32 own_slice() {
    return Cfg::b_k_major ? ptx::thread_index() % kSlices : ptx::thread_index() / kRuns;
  }

  // A thread's operands for 4 values of k. They are zero past the depth, and repeat the last row or column past those.
  struct Step {
    Run<typename Cfg::A> a[kRows];
    Run<typename Cfg::B> b[4];

    TM_DEVICE void load(const Operands<Cfg>& from, Sizes sizes, Tile tile, u32 k, u32 depth) {
#pragma unroll
      for (u32 i = 0; i < 4; ++i)
        b[i] = Cfg::b_k_major ? run_at(from.b.at(tile.batch, smaller(tile.column + i, sizes.n - 1), 0) + k, k < depth)
                              : run_at(from.b.at(tile.batch, 0, k + i) + smaller(tile.column, sizes.n - 4),
                                       k + i < depth);
#pragma unroll
      for (u32 i = 0; i < kRows; ++i) {
        const u32 row = smaller(tile.row + i, sizes.m - 1);
        if constexpr (Cfg::a_k_major && Cfg::a_wide) {
          a[i] = run_at(from.a.at(tile.batch, row, 0) + k, k < depth);
        } else {
#pragma unroll
          for (u32 e = 0; e < 4; ++e)
            a[i].at[e] = k + e < depth ? from.a.load(tile.batch, row, k + e) : typename Cfg::A{};
        }
      }
    }

    TM_DEVICE void multiply_into(Run<Accumulator> (&acc)[kRows]) const {
#pragma unroll
      for (int i = 0; i < 16 * kRows; ++i) {
        const int k = i / (4 * kRows), row = i / 4 % kRows, j = i % 4;
        const auto of_b = Cfg::b_k_major ? b[j].at[k] : b[k].at[j];
        acc[row].at[j] = multiply_add(Accumulator(widen(a[row].at[k])), Accumulator(widen(of_b)), acc[row].at[j]);
      }
    }

    template <class T>
    static TM_DEVICE Run<T> run_at(const T* first, bool exists) {
      return exists ? ptx::load_global(reinterpret_cast<const Run<T>*>(first)) : Run<T>{};
    }
  };

  // Returns the sum of this thread's element of the tile, if it has one.
  static TM_DEVICE Accumulator multiply(const Operands<Cfg>& operands, Sizes sizes, Tile tile, Sums& sums) {
    const u32 depth = operands.depth(tile.batch);
    tile.column += 4 * own_run();
    Run<Accumulator> acc[kRows] = {};
#pragma unroll 1
    for (u32 k = 4 * own_slice(); k < depth; k += Cfg::block_k) {
      Step steps[kStepsInFlight];
#pragma unroll
      for (int i = 0; i < kStepsInFlight; ++i) steps[i].load(operands, sizes, tile, k + i * kStep, depth);
#pragma unroll
      for (const Step& step : steps) step.multiply_into(acc);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) ptx::store_shared(&sums[own_slice()][row * kRuns + own_run()], acc[row]);
    ptx::sync_block();
    Accumulator sum = 0;
    if (const u32 own = ptx::thread_index(); own < kRows * kColumns) {
#pragma unroll 16
      for (const auto& slice : sums) sum = add_wrapping(sum, ptx::load_shared(&slice[own / 4].at[own % 4]));
    }
    ptx::sync_block();
    return sum;
  }

  static TM_DEVICE void run(const Params& p) {
    u8* const shared = ptx::shared_memory();
    const auto own = begin_share(p);
    typename Epilogue::Accumulators acc;
#pragma unroll
    for (int i = 0; i < Epilogue::products; ++i)
      acc.at[i] = multiply(own.operands[i], own.sizes, own.tile, *reinterpret_cast<Sums*>(shared));
    // The threads that have no element see themselves below the matrix.
    const Sizes sizes{smaller<u32>(own.sizes.m, own.tile.row + kRows), own.sizes.n};
    finish_element<kRows, kColumns>(p.epilogue, sizes, own.tile, acc, shared);
  }
};

}  // namespace tilemm
