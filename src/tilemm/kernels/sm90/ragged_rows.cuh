// The Scheduler for groups of rows: the clusters take the tiles of all groups in turn.
#pragma once
#include "sm90/parts.cuh"

namespace tilemm {

template <class Cfg>
class RaggedRowsScheduler {
 public:
  using Params = GroupedOrder;
  static constexpr bool is_ragged = true;

  TM_DEVICE RaggedRowsScheduler(const Params& order, const Sizes& sizes, const SplitK& split_k,
                                const Multicast& multicast)
      : tiles_(order), sizes_(sizes), k_blocks_(split_k.k_blocks), multicast_(multicast), index_(ptx::cluster_index()) {
    find_group();
  }

  TM_DEVICE bool done() const { return sizes_.m == 0; }
  TM_DEVICE const Sizes& sizes() const { return sizes_; }

  TM_DEVICE void advance() {
    index_ += ptx::cluster_count();
    find_group();
  }

  TM_DEVICE Work current() const {
    if (done()) return {};
    return {multicast_.own_tile<Cfg>(tiles_.locate(index_)), 0, tiles_.is_past_the_groups() ? 0 : k_blocks_, k_blocks_};
  }

 private:
  TM_DEVICE void find_group() { sizes_.m = tiles_.reach(index_) ? tiles_.end_of_rows() : 0; }

  RowTiles tiles_;
  Sizes sizes_;
  const u32& k_blocks_;
  const Multicast& multicast_;
  u32 index_;
};

}  // namespace tilemm
