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
  using DenseOrder = Choose<Epilogue::mirrors, TriangularOrder, TileOrder>;
  using Order = Choose<Cfg::ragged != Ragged::none, GroupedOrder, DenseOrder>;
  TM_FIELDS(PointerParams);
};

// A tile, and the parameters themselves: a copy of them would hold registers all through the main loop.
template <class Params>
struct Share {
  Tile tile;
  const Sizes& sizes;
  const decltype(Params::operands)& operands;
  bool exists;  // the grid of a triangle has blocks for whole squares

  static TM_DEVICE bool has_terms() { return true; }
};

// A tile, and the problem as that tile sees it: the rows or the depth end where its group does.
template <class Params>
struct ShareOfGroups {
  Tile tile;
  Sizes sizes;
  decltype(Params::operands) operands;
  bool exists;  // the grid has blocks for the most tiles that ragged rows could have

  TM_DEVICE bool has_terms() const { return operands[0].k > 0; }
};

template <Ragged Along, int MainLoops, class Params>
TM_DEVICE ShareOfGroups<Params> share_of_groups(const Params& p) {
  ShareOfGroups<Params> own{begin_block(p.order.tiles), p.sizes, {}, true};
#pragma unroll
  for (int i = 0; i < MainLoops; ++i) own.operands[i] = p.operands[i];
  if constexpr (Along != Ragged::depth) {
    RowTiles tiles(p.order);
    own.exists = tiles.reach(ptx::block_index());
    if (own.exists) own.tile = tiles.locate(ptx::block_index());
    if constexpr (Along == Ragged::rows) own.sizes.m = tiles.end_of_rows();
    else own.sizes.n = tiles.end_of_rows(), own.tile = own.tile.transposed();
#pragma unroll
    for (int i = 0; i < MainLoops; ++i) own.operands[i].k *= !tiles.is_past_the_groups();
  } else {
    static_assert(MainLoops == 1);
    Group group;
    group.move_to(p.order.groups, own.tile.batch.inner);
    auto& operands = own.operands[0];
    operands.a.data = operands.a.at({}, 0, group.start);
    operands.b.data = operands.b.at({}, 0, group.start);
    operands.k = group.end - group.start;
  }
  return own;
}

// The opening of such a kernel.
template <class Cfg, class Epilogue, int MainLoops, class SourceA>
TM_DEVICE auto begin_share(const PointerParams<Cfg, Epilogue, MainLoops, SourceA>& p) {
  if constexpr (Cfg::ragged == Ragged::none) {
    const Tile tile = begin_block(p.order);
    const bool exists = !Epilogue::mirrors || (tile.row < p.sizes.m && tile.column < p.sizes.n);
    return Share<PointerParams<Cfg, Epilogue, MainLoops, SourceA>>{tile, p.sizes, p.operands, exists};
  } else {
    return share_of_groups<Cfg::ragged, MainLoops>(p);
  }
}

}  // namespace tilemm
