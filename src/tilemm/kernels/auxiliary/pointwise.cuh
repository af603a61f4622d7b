// An epilogue with no main loop. It serves a stage with no product, and a split of K: there its product is the
// sum of the splits' partial sums, in their order.
#pragma once
#include "epilogue/runs.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct Pointwise {
  using Accumulator = typename Epilogue::Accumulator;
  using Run = Vector<Accumulator, 4>;

  struct Params { TM_FIELDS(PointwiseParams); };

  // A warp takes some whole rows of the tile, and a thread a run of 4 columns in each.
  struct WarpLayout {
    static constexpr u32 rows = Cfg::warp_rows, columns = 4 * kWarpSize, interleaved = 1, row_gap = rows;
    static constexpr int patch_rows = Cfg::patch_rows, patches_down = rows / patch_rows;
    static constexpr int patch_columns = 4, patches_across = 1, thread_columns = 4;
    static constexpr u32 row_lanes = 0, column_lanes = kWarpSize - 1;

    static TM_DEVICE u32 row(u32 i) { return i; }
    static TM_DEVICE u32 column(u32 j) { return 4 * ptx::lane_index() + j; }
  };

  static TM_DEVICE Run add_splits(const Params& p, Batch batch, u32 row, u32 column) {
    // A group's loads are all under way before an addition has to wait.
    constexpr u32 kGroup = 64 / sizeof(Accumulator);
    const Accumulator* next = p.partials.at({0, batch.inner}, row, column);
    Run acc{};
#pragma unroll 1
    for (u32 first = 0; first < p.splits; first += kGroup) {
      Run group[kGroup];
#pragma unroll
      for (u32 i = 0; i < kGroup; ++i, next += p.partials.strides.outer)
        group[i] = first + i < p.splits ? ptx::load_global(reinterpret_cast<const Run*>(next)) : Run{};
#pragma unroll
      for (const Run& partial : group)
#pragma unroll
        for (int j = 0; j < 4; ++j) acc.at[j] = add_wrapping(acc.at[j], partial.at[j]);
    }
    return acc;
  }

  static TM_DEVICE void run(const Params& p) {
    Tile origin = begin_block(p.order);
    origin.row += ptx::thread_index() / kWarpSize * WarpLayout::rows;
    if (origin.row >= p.sizes.m) return;
    const u32 column = origin.column + WarpLayout::column(0);
    Run acc = {};
    if constexpr (Epilogue::products > 0) {
      static_assert(WarpLayout::rows == 1);
      if (column < p.sizes.n) acc = add_splits(p, origin.batch, origin.row, column);
    }
    finish_runs<WarpLayout>(p.epilogue, p.sizes, origin,
                            [&](int, int j) { return typename Epilogue::Accumulators{{acc.at[j]}}; });
  }
};

}  // namespace tilemm
