// Adds up the partial sums of a cluster whose blocks each took a slice of K for the same tile.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

// The tile's warps are dealt out to the blocks, and each warp sends its sums to the block that owns it. The
// owner adds them in the order of the slices, so the bits do not depend on timing. Returns whether this warp
// now holds finished sums. `memory` is the ring, which is idle: such a block has one tile only.
template <class Accumulator, int Strips, int Count>
TM_DEVICE bool gather_partials(Accumulator (&sums)[Strips][Count], u8* memory, const Divisor& slices, u32 warp) {
  constexpr int kLength = sizeof(Chunk) / sizeof(Accumulator), kChunks = Strips * Count / kLength;
  using Run = Vector<Accumulator, kLength>;
  u32 owner = warp;
  const u32 inbox = slices.take_quotient(owner), rank = ptx::rank_in_cluster();
  const auto place = [&](u32 slice, int chunk) {
    return reinterpret_cast<Chunk*>(memory) + ((inbox * slices.value + slice) * kChunks + chunk) * kWarpSize +
           ptx::lane_index();
  };
  const auto sum = [&](int chunk, int i) -> Accumulator& { return sums[chunk * kLength / Count][chunk * kLength % Count + i]; };

  ptx::sync_cluster<true>();  // every main loop is done with its ring
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    Run own;
#pragma unroll
    for (int i = 0; i < kLength; ++i) own.at[i] = sum(chunk, i);
    ptx::store_peer(place(rank, chunk), owner, bit_cast<Chunk>(own));
  }
  ptx::sync_cluster<false>();  // and every partial sum has arrived
  if (owner != rank) return false;

#pragma unroll 1
  for (u32 slice = 0; slice < slices.value; ++slice)
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Run partial = bit_cast<Run>(ptx::load_shared(place(slice, chunk)));
#pragma unroll
      for (int i = 0; i < kLength; ++i) sum(chunk, i) = add_wrapping<Accumulator>(slice ? sum(chunk, i) : 0, partial.at[i]);
    }
  return true;
}

}  // namespace tilemm
