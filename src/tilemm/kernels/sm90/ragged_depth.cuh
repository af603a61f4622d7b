// Groups that divide K. The tiles are a dense batch's, and the length of their main loops varies.
//
// A group's k-blocks end where it does, so only the first is short. Its missing lines must be zeros in both operands,
// since zero times a neighbour's NaN is NaN.
#pragma once
#include "sm90/parts.cuh"

namespace tilemm {

template <class Cfg>
class RaggedDepthScheduler {
 public:
  using Params = GroupedOrder;
  static constexpr bool is_ragged = true;

  TM_DEVICE RaggedDepthScheduler(const Params& order, const Sizes& sizes, const SplitK&, const Multicast& multicast)
      : order_(order), sizes_(sizes), multicast_(multicast), index_(ptx::cluster_index()) {}

  TM_DEVICE bool done() const { return !order_.tiles.has(index_); }
  TM_DEVICE const Sizes& sizes() const { return sizes_; }
  TM_DEVICE void advance() { index_ += ptx::cluster_count(); }

  TM_DEVICE Work current() {
    if (done()) return {};
    const Tile tile = multicast_.own_tile<Cfg>(order_.tiles.locate(index_));
    group_.move_to(order_.groups, tile.batch.inner);
    const u32 k_blocks = (group_.end - group_.start + Cfg::block_k - 1) / Cfg::block_k;
    return {tile, 0, k_blocks, 0, 0, i32(group_.end - k_blocks * Cfg::block_k), i32(group_.start)};
  }

 private:
  const Params& order_;
  const Sizes& sizes_;
  const Multicast& multicast_;
  u32 index_;
  Group group_;
};

// For TmaLoader. The tensor map's lines are those of one k-block, and its inner batch axis moves that window along K.
// A box that starts before the window's first line gets zeros there.
struct RaggedDepth {
  template <bool KMajor>
  static TM_DEVICE ptx::Coordinates coordinates(const Work& work, Tile place, u32 k) {
    static_assert(!KMajor);
    const i32 first = work.first_k + i32(k), window = larger(first, work.group_start);
    return {{place.column, u32(first - window), u32(window), place.batch.outer}};
  }
};

}  // namespace tilemm
