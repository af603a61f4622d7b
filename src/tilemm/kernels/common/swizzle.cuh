// The layout of a tile in shared memory that TMA, wgmma and ldmatrix all agree on.
#pragma once
#include "common/basics.cuh"

namespace tilemm {

// `Lines` x `Length` elements, contiguous along a line. The tile is cut across its lines into slabs of at
// most 128 bytes a line. Within a slab, a vector's place in its line is XORed with bits of the line's number,
// so that the same vector of 8 neighbouring lines lies in 8 different groups of banks.
// No slab crosses a multiple of `Piece`.
template <class T, int Lines, int Length, int Piece = Length>
struct SwizzledTile {
  static constexpr int line_bytes = Piece * sizeof(T) % 128 == 0 ? 128 : 64;
  static constexpr int slab_length = line_bytes / sizeof(T);
  static constexpr int slab_bytes = Lines * line_bytes;
  static constexpr int slabs = Length / slab_length;
  static constexpr int bytes = slabs * slab_bytes;
  static_assert(Length % slab_length == 0 && Lines % 8 == 0);

  static constexpr u32 offset(u32 line, u32 position) {
    const u32 twist = (line * line_bytes / 128 % (line_bytes / 16)) * 16;
    return position / slab_length * slab_bytes + line * line_bytes + (position % slab_length * u32(sizeof(T)) ^ twist);
  }
};

// An operand's Rows x Depth tile, kept in the orientation that it has in global memory.
template <class T, int Rows, int Depth, bool KMajor>
using OperandTile = Choose<KMajor, SwizzledTile<T, Rows, Depth>, SwizzledTile<T, Depth, Rows>>;

}  // namespace tilemm
