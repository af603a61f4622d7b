// An epilogue with no main loop. Its "product" is the sum of some slices of partial sums, in their order:
// several after a split of K, and none where K is 0 or the function has no product.
#pragma once
#include "epilogue.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct Pointwise {
  using Sum = typename Epilogue::Sum;

  struct Params {
    Matrix<Sum> partials;  // the outer batch axis counts slices
    Sizes sizes;           // and k is their number
    TileOrder order;
    Epilogue epilogue;
  };

  static TM_DEVICE void run(const Params& p) {
    const Tile tile = begin_block(p.order);
    const u32 row = tile.row + ptx::thread_index() / Cfg::block_n;
    const u32 column = tile.column + ptx::thread_index() % Cfg::block_n;
    if (row >= p.sizes.m || column >= p.sizes.n) return;

    // All of a group's loads are under way before the first addition has to wait.
    constexpr u32 kGroup = 16;
    Sum sum = 0;
#pragma unroll 1
    for (u32 first = 0; first < p.sizes.k; first += kGroup) {
      Sum group[kGroup];
#pragma unroll
      for (u32 i = 0; i < kGroup; ++i)
        group[i] = first + i < p.sizes.k ? p.partials.load({first + i, tile.batch.inner}, row, column) : Sum(0);
#pragma unroll
      for (Sum partial : group) sum += partial;
    }
    finish_element(p.epilogue, tile.batch, row, column, sum);
  }
};

}  // namespace tilemm
