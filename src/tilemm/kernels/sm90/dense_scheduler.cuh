// Which tiles, and which part of K, each block of the wgmma kernel works on.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

// How a tile's sums are made. With two products, each has half of the `block_n` columns of sums.
enum class Products {
  one,
  stacked,      // they share A: a stage holds rows of both B, and one wgmma covers them
  interleaved,  // they are the even and the odd columns of one product
  in_turn,      // each has a main loop of its own
};

struct OperandPlan {
  u32 shared;   // 1 if a pair of blocks, on neighbouring tiles, both need it: each loads half of it for both
  u32 streams;  // 1 if it is soon done with, and so should not displace other data in L2
  Batch moves[2];  // for each product: 1 where it differs along a batch axis, and 0 where it is broadcast
  Divisor box_rows;
};

// The choices that are made at launch, and so need no compilation of their own.
struct alignas(8) Schedule {
  OperandPlan a, b;
  Divisor stages;
  // K can be split: its k-blocks are dealt out in turn to `slices` slices, so that together they read along
  // the operands' rows. Either the blocks of a cluster take one slice each, and add them up among themselves,
  // or the outer batch axis counts the slices, and another kernel adds them.
  u32 slices, slice_blocks, longer_slices;
  Divisor cluster_slices;
  u32 second_blocks;  // the k-blocks of a second main loop, which is never split

  TM_DEVICE bool paired() const { return a.shared | b.shared; }
};

struct Work {
  Tile tile;
  u32 slice, k_blocks;
  u32 plane_blocks;  // the k-blocks of all slices: where a row has several planes, the length of one
};

// Producers and consumers each walk this list for themselves, so the ring is all that they share. Both blocks
// of a pair always walk it to the same end: a tile outside the matrix stores nothing.
template <class Cfg>
class WorkList {
 public:
  TM_DEVICE WorkList(const TileOrder& order, const Schedule& schedule)
      : order_(order), schedule_(schedule), index_(ptx::cluster_index()) {}

  TM_DEVICE bool done() const { return index_ >= order_.count; }
  TM_DEVICE void advance() { index_ += ptx::cluster_count(); }

  TM_DEVICE Work current() const {
    const u32 rank = ptx::rank_in_cluster();
    Tile tile = order_.locate(index_);
    tile.row += schedule_.b.shared * rank * Cfg::block_m;
    tile.column += schedule_.a.shared * rank * Cfg::tile_n;
    const u32 slice = schedule_.slices == 1 ? 0 : schedule_.cluster_slices.value > 1 ? rank : tile.batch.outer;
    const u32 blocks = schedule_.slice_blocks, longer = schedule_.longer_slices;
    return {tile, slice, blocks + (slice < longer), blocks * schedule_.slices + longer};
  }

 private:
  const TileOrder& order_;
  const Schedule& schedule_;
  u32 index_;
};

// Ping-pong: the two consumers take turns at the tensor cores. The order is needed for correctness too, since
// a consumer that ran a whole lap of the ring ahead would misread the barriers' parity.
struct Turns {
  Mbarrier may_start[2];

  TM_DEVICE void initialise() {
    for (Mbarrier& bar : may_start) ptx::mbarrier_init(&bar, kGroupWarps);
  }

  // Group 0 starts: parity 1 passes a new barrier.
  TM_DEVICE void wait(u32 group, u32 turn) { ptx::mbarrier_wait(&may_start[group], (turn ^ group ^ 1) & 1); }

  TM_DEVICE void pass(u32 group) {
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(&may_start[group ^ 1], ptx::rank_in_cluster());
  }
};

}  // namespace tilemm
