// The Scheduler for a whole matrix, or a triangle: the clusters take its tiles in turn. One outside it stores nothing.
#pragma once
#include "common/triangle.cuh"
#include "sm90/parts.cuh"

namespace tilemm {

template <class Cfg, class Order = TileOrder>
class DenseScheduler {
 public:
  struct Params { TM_FIELDS(DenseParams); };
  static constexpr bool is_ragged = false;

  TM_DEVICE DenseScheduler(const Params& params, const Sizes& sizes, const SplitK& split_k,
                           const Multicast& multicast)
      : p_(params), sizes_(sizes), split_k_(split_k), multicast_(multicast),
        index_(params.first + ptx::cluster_index()) {}

  TM_DEVICE bool done() const { return index_ >= p_.end; }
  TM_DEVICE const Sizes& sizes() const { return sizes_; }

  TM_DEVICE void advance() {
    index_ += ptx::cluster_count();
    backwards_ ^= p_.alternates;
  }

  TM_DEVICE Work current() const {
    const u32 rank = ptx::rank_in_cluster();
    const Tile tile = multicast_.own_tile<Cfg>(p_.order.locate(index_));
    const u32 split = split_k_.splits == 1 ? 0 : split_k_.cluster_splits.value > 1 ? rank : tile.batch.outer;
    const u32 k_blocks = split_k_.k_blocks, longer = split_k_.longer_splits;
    return {tile, split, k_blocks + (split < longer), k_blocks * split_k_.splits + longer, backwards_};
  }

 protected:
  const Params& p_;
  const Sizes& sizes_;
  const SplitK& split_k_;
  const Multicast& multicast_;
  u32 index_, backwards_ = 0;
};

}  // namespace tilemm
