// Grouped products: consecutive groups of rows, whose sizes only the device reads. Each thread that needs a group's
// bounds adds up the sizes before it, so no launch has to prepare anything.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

// What the groups divide.
enum class Ragged {
  none,
  rows,     // M. Each group has its own B, which is an inner batch.
  columns,  // N: the same, computed as its transpose
  depth,    // K. Each group has its own result, which is an inner batch.
};

struct Groups {
  TM_FIELDS(Groups);

  // A negative size counts as 0, and no group passes the end. One more group has whatever is left.
  TM_DEVICE u32 end_of(u32 number, u32 start) const {
    if (number == count) return length;
    const u8* at = sizes + number * stride;
    const i64 size = are_wide ? ptx::load_global(reinterpret_cast<const i64*>(at))
                              : ptx::load_global(reinterpret_cast<const i32*>(at));
    return start + u32(smaller<i64>(larger<i64>(size, 0), length - start));
  }
};

// It starts before the first.
struct Group {
  u32 number = ~0u, start = 0, end = 0;

  TM_DEVICE void advance(const Groups& groups) {
    start = end;
    end = groups.end_of(++number, start);
  }

  TM_DEVICE void move_to(const Groups& groups, u32 wanted) {
    if (wanted + 1 < number + 1) *this = {};
#pragma unroll 1
    while (number != wanted) advance(groups);
  }
};

// With ragged rows, `tiles` is for the most rows of tiles that the groups could have, and its heads are outer batches.
struct GroupedOrder { TM_FIELDS(GroupedOrder); };

// Counts the tiles of ragged rows, group by group. No tile has rows of two groups. Within a group the order goes down
// bands, as TileOrder's does. The rows past the last group have tiles too, since their results must be stored.
class RowTiles {
 public:
  TM_DEVICE explicit RowTiles(const GroupedOrder& order) : order_(order) {}

  // Whether that tile exists. The indices must not fall from call to call.
  TM_DEVICE bool reach(u32 index) {
#pragma unroll 1
    while (index - first_ >= down_ * order_.tiles.tiles_across) {
      if (is_past_the_groups()) return false;
      first_ += down_ * order_.tiles.tiles_across;
      group_.advance(order_.groups);
      u32 covered = group_.end - group_.start + order_.tile_rows.value - 1;
      down_ = order_.tile_rows.take_quotient(covered);
    }
    return true;
  }

  TM_DEVICE Tile locate(u32 index) const {
    const TileOrder& tiles = order_.tiles;
    index -= first_;
    const u32 above = tiles.per_band.take_quotient(index) * tiles.band_height.value;
    const u32 height = smaller(tiles.band_height.value, down_ - above);
    u32 across = index / height;
    const u32 row = group_.start + (above + index - across * height) * tiles.tile_rows;
    const u32 outer = tiles.per_head.take_quotient(across);
    return {{outer, smaller(group_.number, order_.groups.count - 1)}, row, across * tiles.tile_columns};
  }

  TM_DEVICE u32 end_of_rows() const { return group_.end; }
  TM_DEVICE bool is_past_the_groups() const { return group_.number == order_.groups.count; }

 private:
  const GroupedOrder& order_;
  Group group_;
  u32 first_ = 0, down_ = 0;  // the group's first tile, and its rows of tiles
};

}  // namespace tilemm
