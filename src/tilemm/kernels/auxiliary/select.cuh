// The first elements of each row in the order of their values: a top-k, or a sort. A block is one warp, with one row.
//
// The warp reads its row once. An element that beats the k-th best so far waits in shared memory, and each 32 of those
// are merged with the best. In a search it starts from the winners so far, and reads only the flagged groups: see
// epilogue/sieve.cuh.
#pragma once
#include "auxiliary/ranking.cuh"
#include "common/tile_order.cuh"
#include "epilogue/sieve.cuh"

namespace tilemm {

template <class Cfg>
struct Select {
  using T = typename Cfg::T;
  struct Params { TM_FIELDS(SelectParams); };
  using Order = Ordering<T, Cfg::is_float, Cfg::is_signed>;
  using Candidate = typename Order::Candidate;
  static constexpr int kWidth = Cfg::width, kLoads = kWidth > 1 ? 4 : 8;  // that a lane has in flight

  static TM_DEVICE void run(const Params& p) {
    Ranking<Candidate> ranking(reinterpret_cast<Candidate*>(ptx::shared_memory()), p.count);
    u32* const groups = reinterpret_cast<u32*>(ranking.end(kWarpSize * kWidth));
    const Order order(p.descends, p.last_wins);
    const Tile tile = begin_block(p.order);
    if (p.first) {  // the product has pushed them out, and the flags take as long to come
      const u32 rank = p.count * ptx::lane_index() / kWarpSize;
      ptx::prefetch_to_l2(p.values.at(tile.batch, tile.row, rank));
      ptx::prefetch_to_l2(p.indices.at(tile.batch, tile.row, rank));
    }

    const u32 length = p.flags.data ? list_groups(groups, p, tile) * kSieveColumns : p.length;
    if (!length) return;
    if (p.first)
      ranking.start_with([&](u32 rank) {
        return order.candidate(p.values.load(tile.batch, tile.row, rank), p.indices.load(tile.batch, tile.row, rank));
      });
#pragma unroll 1
    for (u32 first = 0; first < length; first += kLoads * kWarpSize * kWidth)
      offer_next(ranking, order, p, tile, p.flags.data ? groups : nullptr, first, length);

    ranking.merge_all();
    for (u32 rank = ptx::lane_index(); rank < p.count; rank += kWarpSize) {
      const Candidate own = ranking.at(rank);
      if (p.values.data) ptx::store_global(p.values.at(tile.batch, tile.row, rank), order.value_of(own));
      if (p.indices.data) ptx::store_global(p.indices.at(tile.batch, tile.row, rank), i64(order.index_of(own)));
    }
  }

  // Lists the groups whose flags are raised, and lowers those. A search's first chunk has all its groups.
  static TM_DEVICE u32 list_groups(u32* groups, const Params& p, Tile tile) {
    constexpr u32 kWords = 4;
    u32* const flags = reinterpret_cast<u32*>(p.flags.at(tile.batch, tile.row, 0));
    const u32 words = (p.length + 4 * kSieveColumns - 1) / (4 * kSieveColumns);
    u32 listed = 0;
#pragma unroll 1
    for (u32 first = ptx::lane_index(); first - ptx::lane_index() < words; first += kWords * kWarpSize) {
      u32 fours[kWords];
#pragma unroll
      for (u32 i = 0, own = first; i < kWords; ++i, own += kWarpSize)
        fours[i] = own >= words ? 0 : p.first ? ptx::load_global(flags + own) : ~0u;
#pragma unroll
      for (u32 i = 0, own = first; i < kWords; ++i, own += kWarpSize) {
        if (!ptx::ballot(fours[i])) continue;
        if (fours[i]) ptx::store_global(flags + own, 0u);
#pragma unroll
        for (u32 j = 0; j < 4; ++j) listed += append(groups + listed, 4 * own + j, fours[i] >> 8 * j & 1);
      }
    }
    ptx::sync_warp();
    return listed;
  }

  // `first` and `length` count the elements of the listed groups, or else those of the row.
  static TM_DEVICE void offer_next(Ranking<Candidate>& ranking, Order order, const Params& p, Tile tile,
                                   const u32* groups, u32 first, u32 length) {
    u32 columns[kLoads];
    Vector<T, kWidth> runs[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const u32 at = first + (load * kWarpSize + ptx::lane_index()) * kWidth;
      columns[load] = at < length ? at : p.length;
      if (groups && at < length)
        columns[load] = ptx::load_shared(groups + at / kSieveColumns) * kSieveColumns + at % kSieveColumns;
      runs[load] = {};
      if (columns[load] < p.length)
        runs[load] = ptx::load_global(
            reinterpret_cast<const Vector<T, kWidth>*>(p.rows.at(tile.batch, tile.row, columns[load])));
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      if (first + load * kWarpSize * kWidth >= length) break;
      const bool exists = columns[load] < p.length;
      decltype(Candidate::key) best = 0;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) best = larger(best, order.key_of(runs[load].at[i]));
      if (!ptx::ballot(exists && best >= ranking.bar().key)) continue;
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        ranking.offer(order.candidate(runs[load].at[i], p.first + columns[load] + i), exists);
      ranking.merge_whole_warps();
    }
  }
};

}  // namespace tilemm
