// Copies an operand with any strides to one whose rows are contiguous and aligned, as TMA and cp.async need.
#pragma once
#include "epilogue/epilogue.cuh"

namespace tilemm {

template <class Cfg>
struct Realign {
  using T = typename Cfg::Element;
  static constexpr int kChunkLength = sizeof(Chunk) / sizeof(T);
  static constexpr int kWarps = Cfg::threads / kWarpSize, kPasses = Cfg::block_m / kWarps;
  static_assert(Cfg::block_n == kWarpSize * kChunkLength);

  struct Params {
    Matrix<T> from, to;
    Sizes sizes;
    TileOrder order;
  };

  // A chunk at any address, from the five aligned words that cover it. They reach into its neighbours.
  static TM_DEVICE Chunk load_shifted(const T* from) {
    const u32 excess = u32(reinterpret_cast<u64>(from) % 4);
    const u32* aligned = reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(from) - excess);
    u32 words[5];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = ptx::load_global(aligned + i);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) chunk.at[i] = u32((u64(words[i + 1]) << 32 | words[i]) >> (8 * excess));
    return chunk;
  }

  static TM_DEVICE Chunk load_elements(const T* from, i64 step, u32 count) {
    Vector<T, kChunkLength> elements;
#pragma unroll
    for (u32 i = 0; i < kChunkLength; ++i) elements.at[i] = i < count ? ptx::load_global(from + i * step) : T{};
    return bit_cast<Chunk>(elements);
  }

  static TM_DEVICE void run(const Params& p) {
    const Tile tile = begin_block(p.order);
    const u32 first_row = tile.row + ptx::thread_index() / kWarpSize;
    const u32 column = tile.column + ptx::lane_index() * kChunkLength;
    if (column >= p.sizes.n) return;
    const auto source = [&](int pass) {
      return p.from.at(tile.batch, smaller(first_row + pass * kWarps, p.sizes.m - 1), column);
    };

    Chunk chunks[kPasses];
    if (p.from.strides.column == 1 && column > 0 && column + kChunkLength + 4 <= p.sizes.n) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) chunks[pass] = load_shifted(source(pass));
    } else {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        chunks[pass] = load_elements(source(pass), p.from.strides.column, p.sizes.n - column);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      if (const u32 row = first_row + pass * kWarps; row < p.sizes.m)
        ptx::store_global(reinterpret_cast<Chunk*>(p.to.at(tile.batch, row, column)), chunks[pass]);
  }
};

}  // namespace tilemm
