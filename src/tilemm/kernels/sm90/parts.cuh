// What the four parts of the Hopper kernel hand each other, and what each must provide.
//
//   Scheduler     which tiles a block works on, and on which k-blocks of them
//     Params, Scheduler(params, sizes, split_k, multicast), done(), current(), advance(), and the sizes() at which the
//     current tile's matrix ends. One that `is_ragged` reads memory, and can have tiles with no k-blocks.
//     Producers and consumers each walk one for themselves, so the pipeline is all that they share. All blocks of a
//     cluster must walk it to the same end. One that shares a tile among clusters adds it up in complete(acc, warp).
//   Loader        how one operand's k-blocks get into the pipeline
//     Params, Loader(params, maps, sizes, split_k, warp), load(pipeline, product, work), finish(), for a dense
//     schedule bring_to_l2(work), stage_bytes, uses_tma, and the `arrivals` with which it signals a stage's full
//     barrier. It has up to two warps, and takes_part(warp) chooses its threads among them.
//   MainLoop      how a warpgroup turns one product's k-blocks into its rows of the accumulators. It is its own Params.
//     multiply<First>(acc, pipeline, work, first_row, all_issued) sets those from `First` on, and releases each stage.
//     It calls `all_issued` when the tensor cores have their last work. One with a table fills it in prepare(table).
//   TileEpilogue  what becomes of a warp's accumulators
//     Function, TileEpilogue(function, sizes, maps, barriers, panels), prefetch(origin), finish(inputs, acc) or
//     abandon(), drain(), Barriers, shared_bytes, uses_tma
#pragma once
#include "common/groups.cuh"

namespace tilemm {

constexpr int kGroupRows = 64, kWarpRows = kGroupRows / kGroupWarps;  // of one wgmma

// How a tile's accumulators are filled. With two products, each has half of the `block_n` columns.
enum class Products {
  one,
  stacked,      // they share A: a stage holds rows of both B, and one wgmma covers them
  interleaved,  // they are the even and the odd columns of one product
  in_turn,      // each has a main loop of its own
};

// A thread's, for one strip of 64 rows.
template <class Cfg> constexpr int kLoopAccumulators = Cfg::block_n / Cfg::main_loops / 2;
template <class Cfg> using TileAccumulators = typename Cfg::Accumulator[Cfg::strips][Cfg::block_n / 2];

// The blocks of a cluster take a rectangle of tiles. Those side by side load A once for all, and those one above the
// other B.
struct Multicast {
  TM_FIELDS(Multicast);

  // This block's part of its cluster's tile.
  template <class Cfg>
  TM_DEVICE Tile own_tile(Tile tile) const {
    const u32 rank = ptx::rank_in_cluster();
    return {tile.batch, tile.row + (rank & down) * Cfg::block_m, tile.column + (rank & across) * column_step};
  }
};

// A consumer warp's part of shared memory. A trimmed tile's launch may give it only half of the epilogue's shared_bytes.
struct PanelMemory {
  u8* start;
  u32 bytes;
};

// A MainLoop that has no parameters.
struct PlainLoop { TM_FIELDS(PlainLoop); };

struct Work {
  Tile tile;
  u32 split, k_blocks;  // a split's number is also its first k-block
  u32 plane_blocks;  // the k-blocks of all splits: where a row has several planes, the length of one
  u32 backwards;  // 1 to go from the last k-block to the first, and so start on what the wave before left in L2
  i32 first_k, group_start;  // where groups divide K: see ragged_depth.cuh
};

// The k-blocks are dealt out to the splits in turn, so that together they read along the operands' rows. Either the
// blocks of a cluster take one split each, or the outer batch axis counts the splits: see plan/split_k.py.
struct SplitK {
  TM_FIELDS(SplitK);

  // The same split's share of a second main loop, which has this many k-blocks in all. Only a cluster splits two.
  TM_DEVICE Work second_loop(const Work& first, u32 all_blocks) const {
    u32 longer = all_blocks;
    const u32 each = cluster_splits.take_quotient(longer);
    return {first.tile, first.split, each + (first.split < longer), all_blocks};
  }
};

}  // namespace tilemm
