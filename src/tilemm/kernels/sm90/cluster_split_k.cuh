// Adds up the partial sums of a cluster whose blocks each took a split of K for the same tile.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

// The tile's warps are dealt out to the blocks, and each warp sends its accumulators to the block that owns it. The
// owner adds them in the order of the splits, so the bits do not depend on timing. Returns whether this warp
// now holds the tile's accumulators. `memory` is the pipeline's, which is idle: such a block has one tile only.
template <class Accumulator, int Strips, int Count>
TM_DEVICE bool add_splits_in_cluster(Accumulator (&acc)[Strips][Count], u8* memory, const Divisor& splits, u32 warp) {
  constexpr int kLength = sizeof(Vector128) / sizeof(Accumulator), kVectors = Strips * Count / kLength;
  using Run = Vector<Accumulator, kLength>;
  u32 owner = warp;
  const u32 inbox = splits.take_quotient(owner), rank = ptx::rank_in_cluster();
  const auto place = [&](u32 split, int vector) {
    return reinterpret_cast<Vector128*>(memory) + ((inbox * splits.value + split) * kVectors + vector) * kWarpSize +
           ptx::lane_index();
  };
  const auto sum = [&](int vector, int i) -> Accumulator& {
    return acc[vector * kLength / Count][vector * kLength % Count + i];
  };

  ptx::sync_cluster<true>();  // every main loop is done with its stages
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    Run own;
#pragma unroll
    for (int i = 0; i < kLength; ++i) own.at[i] = sum(vector, i);
    ptx::store_peer(place(rank, vector), owner, bit_cast<Vector128>(own));
  }
  ptx::sync_cluster<false>();  // and every partial sum has arrived
  if (owner != rank) return false;

#pragma unroll 1
  for (u32 split = 0; split < splits.value; ++split)
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const Run partial = bit_cast<Run>(ptx::load_shared(place(split, vector)));
#pragma unroll
      for (int i = 0; i < kLength; ++i)
        sum(vector, i) = add_wrapping<Accumulator>(split ? sum(vector, i) : 0, partial.at[i]);
    }
  return true;
}

}  // namespace tilemm
