// Rung 1: one thread for each element. Every multiplication costs two loads from global memory.
#pragma once
#include "common/operands.cuh"
#include "epilogue/elements.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct NaiveGemm {
  using Params = PointerParams<Cfg, Epilogue>;
  using Accumulator = typename Epilogue::Accumulator;

  static TM_DEVICE Accumulator multiply(const Operands<Cfg>& operands, Batch batch, u32 row, u32 column) {
    Accumulator sum = 0;
    for (u32 k = 0; k < operands.k; ++k)
      sum = multiply_add<Accumulator>(widen(operands.a.load(batch, row, k)), widen(operands.b.load(batch, column, k)),
                                      sum);
    return sum;
  }

  static TM_DEVICE void run(const Params& p) {
    u8* const shared = Epilogue::reductions ? ptx::shared_memory() : nullptr;
    const auto own = begin_share(p);
    if (!own.exists) return;
    const Tile tile = own.tile;
    const u32 row = tile.row + ptx::thread_index() / Cfg::block_n;
    const u32 column = tile.column + ptx::thread_index() % Cfg::block_n;

    typename Epilogue::Accumulators acc = {};
    if (row < own.sizes.m && column < own.sizes.n) {
#pragma unroll
      for (int i = 0; i < Epilogue::products; ++i) acc.at[i] = multiply(own.operands[i], tile.batch, row, column);
    }
    finish_element<Cfg::block_m, Cfg::block_n>(p.epilogue, own.sizes, tile, acc, shared);
  }
};

}  // namespace tilemm
