// The order in which the tiles of a result are visited.
//
// Tiles that run at the same time should share operands, so that most loads hit L2. So the order goes down
// a band of a few tile rows, then steps one column along it. Every second band runs backwards, and starts
// on the columns that are still in L2. Batches that share A, such as heads, lie side by side.
#pragma once
#include "common/arrays.cuh"

namespace tilemm {

// Division of numbers under 2^31 as a multiplication and a shift, prepared on the host.
struct Divisor {
  TM_FIELDS(Divisor);

  // Returns the quotient, and leaves the remainder in `number`.
  TM_DEVICE u32 take_quotient(u32& number) const {
    const u32 quotient = u32(u64(number) * multiplier >> shift);
    number -= quotient * value;
    return quotient;
  }
};

struct Tile {
  Batch batch;
  u32 row, column;  // of its first element

  TM_DEVICE Tile transposed() const { return {batch, column, row}; }
};

// Narrow heads can be tiled as one wide matrix, in which they lie side by side. This turns a place in that matrix
// into the place in its head, which is an inner batch. With no `HeadColumns` there is no such matrix.
template <u32 HeadColumns>
TM_DEVICE Tile in_its_head(Tile place) {
  if constexpr (HeadColumns == 0) return place;
  else return {{place.batch.outer, place.column / HeadColumns}, place.row, place.column % HeadColumns};
}

struct TileOrder {
  TM_FIELDS(TileOrder);

  TM_DEVICE bool has(u32 index) const { return index < count; }

  TM_DEVICE Tile locate(u32 index) const {
    u32 inner = per_batch.take_quotient(index);
    const u32 outer = inner_batches.take_quotient(inner);
    const u32 band = per_band.take_quotient(index);
    const u32 along = band < full_bands ? band_height.take_quotient(index) : last_band_height.take_quotient(index);
    u32 across = band % 2 ? tiles_across - 1 - along : along;
    inner += per_head.take_quotient(across);
    return {{outer, inner}, (band * band_height.value + index) * tile_rows, across * tile_columns};
  }
};

// The opening of a kernel that gives each block one tile.
template <class Order>
TM_DEVICE Tile begin_block(const Order& order) {
  const Tile tile = order.locate(ptx::block_index());
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  return tile;
}

}  // namespace tilemm
