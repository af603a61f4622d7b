// The Scheduler that shares the K of a short last wave with the SMs that it would leave idle: a form of stream-K.
//
// It takes two launches of one kernel, which run side by side. In the first, the helpers multiply the early pieces of
// the last wave's tiles, and store their partial sums. The second is the dense schedule, but a tile of the last wave
// has only the rest of K, and then adds its pieces in order. It waits for the first launch just there. All of that
// launch's blocks have started by then, so nothing can deadlock, and there are no counters to clear.
//
// Unlike in the usual stream-K, all tiles are cut at the same k-blocks. So those that run together still share their
// operands in L2.
#pragma once
#include "sm90/dense_scheduler.cuh"

namespace tilemm {

template <class Cfg, class Order = TileOrder>
class LastWaveScheduler : public DenseScheduler<Cfg, Order> {
  using Dense = DenseScheduler<Cfg, Order>;
  using Dense::index_;  // of a tile, or for a helper of a piece: first the first piece of each tile, and so on
  using Dense::multicast_;
  using Accumulator = typename Cfg::Accumulator;
  static constexpr int kLength = sizeof(Vector128) / sizeof(Accumulator), kStripRuns = Cfg::block_n / 2 / kLength;
  static constexpr int kRuns = Cfg::strips * kStripRuns, kTileWarps = Cfg::block_m / Cfg::strips / kWarpRows;
  using Run = Vector<Accumulator, kLength>;

 public:
  struct Params { TM_FIELDS(LastWaveParams); };

  TM_DEVICE LastWaveScheduler(const Params& params, const Sizes& sizes, const SplitK& split_k,
                              const Multicast& multicast)
      : Dense(params.dense, sizes, split_k, multicast), p_(params) {}

  TM_DEVICE Work current() const {
    u32 tile = index_, first_block = index_ < p_.first_tile ? 0 : p_.pieces * p_.piece_blocks;
    if (p_.helps) {
      first_block = p_.tiles.take_quotient(tile) * p_.piece_blocks;
      tile += p_.first_tile;
    }
    const u32 all_blocks = this->split_k_.k_blocks, k_blocks = p_.helps ? p_.piece_blocks : all_blocks - first_block;
    const Tile place = multicast_.template own_tile<Cfg>(p_.dense.order.locate(tile));
    return {place, first_block, k_blocks, all_blocks, this->backwards_};
  }

  // After the main loop. Returns whether this warp now holds the tile's whole sums.
  TM_DEVICE bool complete(TileAccumulators<Cfg>& acc, u32 warp) const {
    if (p_.helps) store_piece(acc, runs_of(index_, warp));
    else if (index_ >= p_.first_tile) add_pieces(acc, warp);
    return !p_.helps;
  }

 private:
  TM_DEVICE u32 all_pieces() const { return p_.pieces * p_.tiles.value; }

  // A thread's runs lie a warp apart, in the order of its registers, so each access is whole lines.
  TM_DEVICE Run* runs_of(u32 piece, u32 warp) const {
    const u32 block = piece * (multicast_.ranks + 1) + ptx::rank_in_cluster();
    return reinterpret_cast<Run*>(p_.partials) + (block * kTileWarps + warp % kTileWarps) * kRuns * kWarpSize +
           ptx::lane_index();
  }

  static TM_DEVICE void store_piece(const TileAccumulators<Cfg>& acc, Run* to) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Run own;
#pragma unroll
      for (int i = 0; i < kLength; ++i) own.at[i] = acc[run / kStripRuns][run % kStripRuns * kLength + i];
      ptx::store_global(to + run * kWarpSize, own);
    }
  }

  TM_DEVICE void add_pieces(TileAccumulators<Cfg>& acc, u32 warp) const {
    ptx::wait_for_previous_kernel();
#pragma unroll 1
    for (u32 piece = index_ - p_.first_tile; piece < all_pieces(); piece += p_.tiles.value) {
      const Run* const from = runs_of(piece, warp);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const Run partial = ptx::load_global(from + run * kWarpSize);
#pragma unroll
        for (int i = 0; i < kLength; ++i) {
          Accumulator& sum = acc[run / kStripRuns][run % kStripRuns * kLength + i];
          sum = add_wrapping(sum, partial.at[i]);
        }
      }
    }
  }

  const Params& p_;
};

}  // namespace tilemm
