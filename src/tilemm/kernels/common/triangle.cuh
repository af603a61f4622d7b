// The order of tiles for a product that is symmetric. Only the squares on and below the diagonal are computed, and an
// element below it also runs its mirror's epilogue: see plan/triangles.py.
//
// The triangle is folded into a rectangle, which TileOrder walks in bands: each of the long rows of squares in the
// lower half is continued, from the right, by one of the short rows of the upper half.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

struct TriangularOrder {
  TM_FIELDS(TriangularOrder);

  TM_DEVICE Tile locate(u32 index) const {
    Tile tile = tiles.locate(index);
    tile.row += upper_rows;
    const u32 row = tile.row & -square, column = tile.column & -square;  // of its square
    if (column <= row) return tile;
    return {tile.batch, 2 * upper_rows - square - row + (tile.row - row),
            last_column - column + (tile.column - column)};
  }
};

}  // namespace tilemm
