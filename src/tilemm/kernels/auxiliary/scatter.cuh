// Adds each of k terms to the row that its index names: a product whose A has a single 1 in each column.
//
// A warp owns some rows of the result, and looks through all the indices for them. So the terms are added in their
// order, with no atomics.
#pragma once
#include "auxiliary/pointwise.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct Scatter {
  using Accumulator = typename Epilogue::Accumulator;
  using Layout = typename Pointwise<Cfg, Epilogue>::WarpLayout;
  static constexpr u32 kRows = Layout::rows, kAtOnce = 8;  // indices that a lane loads before it needs the first

  struct Params { TM_FIELDS(ScatterParams); };

  // Among the warp's rows, or kRows for another's.
  static TM_DEVICE u32 row_of_term(const Params& p, Tile origin, u32 term) {
    if (term >= p.k) return kRows;
    const u64 row = from_the_start(p.indices.load(origin.batch, 0, term), p.sizes.m) - origin.row;
    return u32(smaller<u64>(row, kRows));
  }

  static TM_DEVICE void add_term(Accumulator (&acc)[kRows][4], const Params& p, Tile origin, u32 term, u32 row) {
    Accumulator run[4];
#pragma unroll
    for (u32 j = 0; j < 4; ++j)
      run[j] = widen(p.terms.load(origin.batch, smaller(origin.column + Layout::column(j), p.sizes.n - 1), term));
#pragma unroll
    for (u32 i = 0; i < kRows * 4; ++i)
      if (i / 4 == row) acc[i / 4][i % 4] = add_wrapping(acc[i / 4][i % 4], run[i % 4]);
  }

  static TM_DEVICE void run(const Params& p) {
    Tile origin = begin_block(p.order);
    origin.row += ptx::thread_index() / kWarpSize * kRows;
    if (origin.row >= p.sizes.m) return;
    Accumulator acc[kRows][4] = {};
#pragma unroll 1
    for (u32 first = 0; first < p.k; first += kAtOnce * kWarpSize) {
      u64 rows = 0;  // a byte for each
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i)
        rows |= u64(row_of_term(p, origin, first + i * kWarpSize + ptx::lane_index())) << 8 * i;
      if (!ptx::ballot(rows != kRows * 0x0101010101010101ull)) continue;
#pragma unroll 1
      for (u32 i = 0; i < kAtOnce; ++i) {
        const u32 row = rows >> 8 * i & 0xff;
        for (u32 lanes = ptx::ballot(row < kRows); lanes; lanes &= lanes - 1) {
          const u32 lane = ptx::lowest_bit(lanes);
          add_term(acc, p, origin, first + i * kWarpSize + lane, ptx::shuffle(row, lane));
        }
      }
    }
    finish_runs<Layout>(p.epilogue, p.sizes, origin,
                        [&](int i, int j) { return typename Epilogue::Accumulators{{acc[i][j]}}; });
  }
};

}  // namespace tilemm
