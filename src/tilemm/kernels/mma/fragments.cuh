// A warp's operands for one step of the mma kernel: how they come from shared memory, and go into mma.sync.
#pragma once
#include "common/methods.cuh"
#include "common/swizzle.cuh"

namespace tilemm {

template <class Cfg>
class MmaFragments {
  using T = typename Cfg::A;
  using LayoutA = OperandTile<T, Cfg::block_m, Cfg::block_k, Cfg::a_k_major>;
  using LayoutB = OperandTile<T, Cfg::block_n, Cfg::block_k, Cfg::b_k_major>;
  static constexpr int kStrips = Cfg::warp_m / 16, kColumnPairs = Cfg::warp_n / 16;
  static constexpr bool kDouble = is_same<T, double>;
  using Square = Choose<kDouble, double[2], u32[4]>;  // a lane's part of 16 rows

 public:
  // `row` and `column` are the warp's first in the tile.
  TM_DEVICE void load_a(const u8* tile, int step, u32 row) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i)
      load_square<LayoutA, Cfg::a_k_major, true>(a_[i], tile, row + 16 * i, Steps<Cfg>::a_k(step));
  }

  TM_DEVICE void load_b(const u8* tile, int step, u32 column) {
#pragma unroll
    for (int j = 0; j < kColumnPairs; ++j)
      load_square<LayoutB, Cfg::b_k_major, false>(b_[j], tile, column + 16 * j, Steps<Cfg>::b_k(step));
  }

  TM_DEVICE Square& a(int strip) { return a_[strip]; }

  template <int First, class Operands, class Accumulators>
  TM_DEVICE void multiply_into(Accumulators& acc) const {
#pragma unroll
    for (int i = 0; i < kStrips; ++i)
#pragma unroll
      for (int block = 0; block < 2 * kColumnPairs; ++block)
        multiply<typename Operands::A, typename Operands::B>(&acc[i][First + 4 * block], a_[i], b_[block / 2],
                                                             block % 2);
  }

 private:
  // Four matrices of 8 rows x 16 bytes, in the order in which mma takes neighbouring registers: for A the two
  // halves of the rows are neighbours, and for B the two halves of k. Only 16-bit operands can be transposed.
  template <class Layout, bool KMajor, bool IsA>
  static TM_DEVICE void load_square(u32 (&to)[4], const u8* tile, u32 row, u32 k) {
    const u32 lane = ptx::lane_index(), first = lane / 8 % 2, second = lane / 16;
    row += 8 * (IsA ? first : second);
    k += Steps<Cfg>::depth / 2 * (IsA ? second : first);
    ptx::load_matrices<!KMajor>(
        to, tile + (KMajor ? Layout::offset(row + lane % 8, k) : Layout::offset(k + lane % 8, row)));
  }

  // Any four k can make a step, if A and B agree. These four share no bank, in either layout.
  template <class Layout, bool KMajor, bool IsA>
  static TM_DEVICE void load_square(double (&to)[2], const u8* tile, u32 row, u32 k) {
    const u32 q = ptx::lane_index() % 4, own_k = q % 2 + q / 2 * 8 + 2 * (q ^ k / 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 own_row = 8 * half + ptx::lane_index() / 4;
      const u32 offset = KMajor ? Layout::offset(row, 0) + Layout::offset(own_row, own_k)
                                : Layout::offset(0, row) + Layout::offset(own_k, own_row);
      to[half] = ptx::load_shared(reinterpret_cast<const double*>(tile + offset));
    }
  }

  // One block of 16x8 accumulators, from `half` of B's square. Older cards need several instructions for it.
  template <class A, class B, class Accumulator>
  static TM_DEVICE void multiply(Accumulator* d, const Square& a, const Square& b, int half) {
    if constexpr (kDouble && TM_ARCH >= 90) {
      ptx::mma_f64(d, a[0], a[1], b[half]);
    } else if constexpr (kDouble) {
      ptx::mma_f64(d, a[0], b[half]);
      ptx::mma_f64(d + 2, a[1], b[half]);
    } else if constexpr (TM_ARCH >= 80) {
      ptx::mma<A, B>(d, a, b[2 * half], b[2 * half + 1]);
    } else if constexpr (is_float<Accumulator>) {
      ptx::mma_turing(d, a[0], a[1], b[2 * half]);
      ptx::mma_turing(d, a[2], a[3], b[2 * half + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::mma_turing<A, B>(d + i % 2 * 2, a[i], b[2 * half + i / 2]);
    }
  }

  Square a_[kStrips], b_[kColumnPairs];
};

}  // namespace tilemm
