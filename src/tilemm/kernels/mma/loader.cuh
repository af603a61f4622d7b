// Moves one operand of the mma kernel into swizzled shared memory, k-block by k-block, in whole vectors.
// From sm_80 the copies are asynchronous. Turing has none, so there a k-block waits in registers.
#pragma once
#include "common/arrays.cuh"
#include "common/swizzle.cuh"

namespace tilemm {

// The operand's lines are contiguous and aligned, and filled up to whole vectors with zeros.
// Whatever lies outside it becomes zero.
template <class Cfg, class T, int Rows, bool KMajor, int Depth = Cfg::block_k>
class MmaLoader {
  static constexpr int kVectorLength = sizeof(Vector128) / sizeof(T);
  static constexpr int kLines = KMajor ? Rows : Depth, kLength = KMajor ? Depth : Rows;
  static constexpr int kVectorsPerLine = kLength / kVectorLength;
  static constexpr int kLinesPerRound = Cfg::threads / kVectorsPerLine, kRounds = kLines / kLinesPerRound;
  static_assert(kLinesPerRound * kVectorsPerLine == Cfg::threads && kRounds * kLinesPerRound == kLines);

 public:
  using Layout = OperandTile<T, Rows, Depth, KMajor>;

  TM_DEVICE MmaLoader(const Matrix<T>& from, Batch batch, u32 first_row, u32 rows, u32 first_k, u32 depth)
      : from_(from), rows_left_(rows - first_row), k_left_(depth) {
    next_ = from.at(batch, first_row, first_k) + line(0) * pitch() + position();
  }

  template <bool Checked>
  TM_DEVICE void start(u8* tile) {
    if constexpr (!Checked) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) fetch(tile, round, true);
    } else if (k_left_ > 0) {
      const int lines = KMajor ? rows_left_ : k_left_, length = (KMajor ? k_left_ : rows_left_) - int(position());
#pragma unroll
      for (int round = 0; round < kRounds; ++round) fetch(tile, round, int(line(round)) < lines && length > 0);
    }
    next_ += Depth * (KMajor ? 1 : pitch());
    k_left_ -= Depth;
  }

  // Turing only: moves what `start` loaded into shared memory.
  TM_DEVICE void land(u8* tile) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) ptx::store_shared(place(tile, round), held_[round]);
  }

 private:
  static TM_DEVICE u32 line(int round) { return ptx::thread_index() / kVectorsPerLine + round * kLinesPerRound; }
  static TM_DEVICE u32 position() { return ptx::thread_index() % kVectorsPerLine * kVectorLength; }
  static TM_DEVICE Vector128* place(u8* tile, int round) {
    return reinterpret_cast<Vector128*>(tile + Layout::offset(line(round), position()));
  }
  TM_DEVICE i64 pitch() const { return KMajor ? from_.strides.row : from_.strides.column; }

  TM_DEVICE void fetch(u8* tile, int round, bool exists) {
    const T* source = next_ + round * kLinesPerRound * pitch();
    if constexpr (TM_ARCH >= 80) ptx::copy_async(place(tile, round), exists ? source : from_.data, exists);
    else held_[round] = exists ? ptx::load_global(reinterpret_cast<const Vector128*>(source)) : Vector128{};
  }

  const Matrix<T>& from_;
  const T* next_;
  const int rows_left_;
  int k_left_;
  Vector128 held_[kRounds];
};

}  // namespace tilemm
