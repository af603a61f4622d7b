// The parameters of every kernel that reads its operands through pointers, and one block's share of them.
#pragma once
#include "common/groups.cuh"
#include "common/triangle.cuh"

namespace tilemm {

template <class Cfg, class SourceA = Matrix<typename Cfg::A>>
struct Operands {
  TM_FIELDS(Operands);

  TM_DEVICE u32 depth(Batch batch) const {
    return split_length ? smaller(split_length, k - batch.outer * split_length) : k;
  }
};

template <class Cfg, class Epilogue, int MainLoops = Epilogue::products, class SourceA = Matrix<typename Cfg::A>>
struct PointerParams {
  using Order = Choose<Cfg::ragged != Ragged::none, GroupedOrder, Choose<Epilogue::mirrors, TriangularOrder, TileOrder>>;
  TM_FIELDS(PointerParams);
};

// A tile, and the problem as that tile sees it: with groups, the rows or the depth end where its group does.
template <class Cfg, int MainLoops, class SourceA>
struct Share {
  Tile tile;
  Sizes sizes;
  Operands<Cfg, SourceA> operands[MainLoops];
  bool exists;  // the grid has blocks for the most tiles that ragged rows could have, or for whole squares

  // A sum of no terms needs no main loop. Only groups have such sums.
  TM_DEVICE bool has_terms() const { return Cfg::ragged == Ragged::none || operands[0].k > 0; }
};

// The opening of such a kernel.
template <class Cfg, class Epilogue, int MainLoops, class SourceA>
TM_DEVICE Share<Cfg, MainLoops, SourceA> begin_share(const PointerParams<Cfg, Epilogue, MainLoops, SourceA>& p) {
  Share<Cfg, MainLoops, SourceA> own{{}, p.sizes, {}, true};
#pragma unroll
  for (int i = 0; i < MainLoops; ++i) own.operands[i] = p.operands[i];
  if constexpr (Cfg::ragged == Ragged::none) {
    own.tile = begin_block(p.order);
    if constexpr (Epilogue::mirrors) own.exists = own.tile.row < own.sizes.m && own.tile.column < own.sizes.n;
  } else if constexpr (Cfg::ragged != Ragged::depth) {
    begin_block(p.order.tiles);
    RowTiles tiles(p.order);
    own.exists = tiles.reach(ptx::block_index());
    if (own.exists) own.tile = tiles.locate(ptx::block_index());
    if constexpr (Cfg::ragged == Ragged::rows) own.sizes.m = tiles.end_of_rows();
    else own.sizes.n = tiles.end_of_rows(), own.tile = own.tile.transposed();
#pragma unroll
    for (int i = 0; i < MainLoops; ++i) own.operands[i].k *= !tiles.is_past_the_groups();
  } else {
    static_assert(MainLoops == 1);
    own.tile = begin_block(p.order.tiles);
    Group group;
    group.move_to(p.order.groups, own.tile.batch.inner);
    auto& operands = own.operands[0];
    operands.a.data = operands.a.at({}, 0, group.start);
    operands.b.data = operands.b.at({}, 0, group.start);
    operands.k = group.end - group.start;
  }
  return own;
}

}  // namespace tilemm
