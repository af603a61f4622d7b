// The epilogue of a warp whose threads hold runs of 4 neighbours, in the register and pointwise kernels.
#pragma once
#include "epilogue/warp_reductions.cuh"

namespace tilemm {

template <class Input>
TM_DEVICE auto read_in_run(const Input& input, Sizes sizes, Batch batch, u32 row, u32 first, int i) {
  return input.load(batch, row, smaller(first + i, sizes.n - 1));
}

// The compiler makes one load of the four that a run asks for.
template <class T>
TM_DEVICE T read_in_run(const InRuns<T>& input, Sizes sizes, Batch batch, u32 row, u32 first, int i) {
  const T* run = input.at(batch, row, 0) + smaller(first, (sizes.n - 1) / 4 * 4);
  return ptx::load_global(reinterpret_cast<const Vector<T, 4>*>(run)).at[i];
}

template <class T>
TM_DEVICE PlaceInRun<T> read_in_run(const TableInRuns<T>& table, Sizes sizes, Batch batch, u32 row, u32 first, int i) {
  return {table.load(batch, row, 0) + smaller(first, sizes.n - 4), i};
}

// `Layout` is as in warp_reductions.cuh, with patches 4 columns wide. `acc(i, j)` gives the Accumulators of
// the thread's i-th row and j-th column. Positions outside the matrix read its edge, and their values go nowhere.
template <class Layout, class Epilogue, class Accumulators>
TM_DEVICE void finish_runs(const Epilogue& epilogue, const Sizes& sizes, Tile origin, Accumulators acc) {
  WarpReductions<Epilogue, Layout> reductions;
#pragma unroll
  for (int across = 0; across < Layout::patches_across; ++across) {
    const u32 column = origin.column + Layout::column(4 * across);
    typename Epilogue::Column columns[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) columns[j] = epilogue.load_column(origin.batch, smaller(column + j, sizes.n - 1));
#pragma unroll
    for (int down = 0; down < Layout::patches_down; ++down) {
      const int first = down * Layout::patch_rows;
      if (!Epilogue::reductions && origin.row + Layout::row(first) >= sizes.m) continue;
      Patch<Epilogue, Layout> patch;
#pragma unroll
      for (int i = 0; i < Layout::patch_rows; ++i) {
        const u32 row = smaller(origin.row + Layout::row(first + i), sizes.m - 1);
        const auto row_inputs = epilogue.load_row(origin.batch, row);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto read = [&](const auto& input) { return read_in_run(input, sizes, origin.batch, row, column, j); };
          patch[i][j] =
              epilogue.apply(acc(first + i, 4 * across + j), row_inputs, columns[j], epilogue.load_element(read));
        }
      }
#pragma unroll
      for (int i = 0; i < Layout::patch_rows; ++i)
        if (const u32 row = origin.row + Layout::row(first + i); row < sizes.m)
          store_results(epilogue, sizes, origin.batch, row, column, patch[i]);
      reductions.add(epilogue, sizes, origin, patch, down, across);
    }
  }
}

}  // namespace tilemm
