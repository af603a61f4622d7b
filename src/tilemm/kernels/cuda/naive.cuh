// Rung 1: one thread for each element. Every multiplication costs two loads from global memory.
#pragma once
#include "epilogue.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct NaiveGemm {
  using Params = PointerParams<Cfg, Epilogue>;
  using Sum = typename Epilogue::Sum;

  static TM_DEVICE void run(const Params& p) {
    const Tile tile = begin_block(p.order);
    const u32 row = tile.row + ptx::thread_index() / Cfg::block_n;
    const u32 column = tile.column + ptx::thread_index() % Cfg::block_n;
    if (row >= p.sizes.m || column >= p.sizes.n) return;

    Sum sum = 0;
    for (u32 k = 0; k < p.sizes.k; ++k)
      sum = multiply_add<Sum>(widen(p.a.load(tile.batch, row, k)), widen(p.b.load(tile.batch, column, k)), sum);
    finish_element(p.epilogue, tile.batch, row, column, sum);
  }
};

}  // namespace tilemm
