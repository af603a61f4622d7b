// Copies an operand with any strides to one whose rows are contiguous and aligned, as TMA and cp.async need.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

template <class Cfg>
struct Realign {
  using T = typename Cfg::Element;
  static constexpr int kVectorLength = sizeof(Vector128) / sizeof(T);
  static constexpr int kWarps = Cfg::threads / kWarpSize, kRounds = Cfg::block_m / kWarps;
  static_assert(Cfg::block_n == kWarpSize * kVectorLength);

  struct Params { TM_FIELDS(RealignParams); };

  // A vector at any address, from the five aligned words that cover it. They reach into its neighbours.
  static TM_DEVICE Vector128 load_shifted(const T* from) {
    const u32 excess = u32(reinterpret_cast<u64>(from) % 4);
    const u32* aligned = reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(from) - excess);
    u32 words[5];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = ptx::load_global(aligned + i);
    Vector128 vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) vector.at[i] = u32((u64(words[i + 1]) << 32 | words[i]) >> (8 * excess));
    return vector;
  }

  static TM_DEVICE Vector128 load_elements(const T* from, i64 step, u32 count) {
    Vector<T, kVectorLength> elements;
#pragma unroll
    for (u32 i = 0; i < kVectorLength; ++i) elements.at[i] = i < count ? ptx::load_global(from + i * step) : T{};
    return bit_cast<Vector128>(elements);
  }

  static TM_DEVICE void run(const Params& p) {
    const Tile tile = begin_block(p.order);
    const u32 first_row = tile.row + ptx::thread_index() / kWarpSize;
    const u32 column = tile.column + ptx::lane_index() * kVectorLength;
    if (column >= p.sizes.n) return;
    const auto source = [&](int round) {
      return p.source.at(tile.batch, smaller(first_row + round * kWarps, p.sizes.m - 1), column);
    };

    Vector128 vectors[kRounds];
    if (p.source.strides.column == 1 && column > 0 && column + kVectorLength + 4 <= p.sizes.n) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) vectors[round] = load_shifted(source(round));
    } else {
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        vectors[round] = load_elements(source(round), p.source.strides.column, p.sizes.n - column);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      if (const u32 row = first_row + round * kWarps; row < p.sizes.m)
        ptx::store_global(reinterpret_cast<Vector128*>(p.copy.at(tile.batch, row, column)), vectors[round]);
  }
};

}  // namespace tilemm
