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

  // A thread takes a run of 4 columns. The rows of the partials are padded to whole runs.
  using Run = Vector<Sum, 4>;

  static TM_DEVICE Run add_slices(const Params& p, Batch batch, u32 row, u32 column) {
    // All of a group's loads are under way before the first addition has to wait.
    constexpr u32 kGroup = sizeof(Sum) == 4 ? 16 : 1;
    const Sum* next = p.partials.at({0, batch.inner}, row, column);
    Run sums{};
#pragma unroll 1
    for (u32 first = 0; first < p.sizes.k; first += kGroup) {
      Run group[kGroup];
#pragma unroll
      for (u32 i = 0; i < kGroup; ++i, next += p.partials.strides.outer)
        group[i] = first + i < p.sizes.k ? ptx::load_global(reinterpret_cast<const Run*>(next)) : Run{};
#pragma unroll
      for (const Run& partial : group)
#pragma unroll
        for (int j = 0; j < 4; ++j) sums.at[j] += partial.at[j];
    }
    return sums;
  }

  static TM_DEVICE void run(const Params& p) {
    const Tile tile = begin_block(p.order);
    const u32 row = tile.row + ptx::thread_index() / kWarpSize, column = tile.column + 4 * ptx::lane_index();
    if (row >= p.sizes.m || column >= p.sizes.n) return;
    const RunEpilogue<Epilogue> epilogue(p.epilogue, p.sizes, tile.batch, column);
    epilogue.finish(row, add_slices(p, tile.batch, row, column).at);
  }
};

}  // namespace tilemm
