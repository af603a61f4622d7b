// Reductions along the rows of a formula whose inputs each vary with the row or with the column, as those of two sets
// of points do. A thread keeps a few rows in registers, and the columns pass by in shared memory, so no lanes meet.
#pragma once
#include "epilogue/warp_reductions.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct Rowwise {
  struct Params { TM_FIELDS(RowwiseParams); };
  struct alignas(sizeof(Vector128)) SharedColumn { typename Epilogue::Column inputs; };
  static_assert(!Epilogue::results && Cfg::threads * sizeof(SharedColumn) <= Cfg::shared_bytes);

  struct WarpLayout {
    static constexpr int patch_rows = Cfg::thread_rows, patches_down = 1;
    static constexpr int patch_columns = 8, patches_across = Cfg::columns / patch_columns;
    static constexpr int thread_columns = Cfg::columns;
    static constexpr u32 row_lanes = kWarpSize - 1, column_lanes = 0;
    static constexpr u32 rows = patch_rows * kWarpSize, columns = Cfg::columns, interleaved = 1, row_gap = rows;

    static TM_DEVICE u32 row(u32 i) { return i * kWarpSize + ptx::lane_index(); }
    static TM_DEVICE u32 column(u32 j) { return j; }
  };
  static constexpr int kRows = WarpLayout::patch_rows, kColumns = WarpLayout::patch_columns;

  // Positions outside the matrix read its edge, and their values go nowhere.
  static TM_DEVICE void run(const Params& p) {
    SharedColumn* const columns = reinterpret_cast<SharedColumn*>(ptx::shared_memory());
    Tile origin = begin_block(p.order);
    origin.row += ptx::thread_index() / kWarpSize * WarpLayout::rows;
    typename Epilogue::Row rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows[i] = p.epilogue.load_row(origin.batch, smaller(origin.row + WarpLayout::row(i), p.sizes.m - 1));

    WarpReductions<Epilogue, WarpLayout> reductions;
#pragma unroll 1
    for (u32 first = 0; first < Cfg::columns; first += kColumns) {
      if (first % Cfg::threads == 0) {
        const u32 own = smaller(origin.column + first + ptx::thread_index(), p.sizes.n - 1);
        const SharedColumn loaded{p.epilogue.load_column(origin.batch, own)};
        ptx::sync_block();
        ptx::store_shared(columns + ptx::thread_index(), loaded);
        ptx::sync_block();
      }
      Patch<Epilogue, WarpLayout> patch;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const SharedColumn column = ptx::load_shared(columns + first % Cfg::threads + j);
#pragma unroll
        for (int i = 0; i < kRows; ++i) patch[i][j] = p.epilogue.apply({}, rows[i], column.inputs, {});
      }
      reductions.add(p.epilogue, p.sizes, origin, patch, 0, first / kColumns);
    }
  }
};

}  // namespace tilemm
