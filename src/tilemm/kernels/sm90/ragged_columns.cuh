// The Scheduler for groups of rows in a product that is computed as its transpose.
#pragma once
#include "sm90/ragged_rows.cuh"

namespace tilemm {

template <class Cfg>
class RaggedColumnsScheduler {
 public:
  using Params = GroupedOrder;
  static constexpr bool is_ragged = true;

  TM_DEVICE RaggedColumnsScheduler(const Params& order, const Sizes& sizes, const SplitK& split_k,
                                   const Multicast& multicast)
      : rows_(order, {sizes.n, sizes.m}, split_k, multicast), sizes_{sizes.m, rows_.sizes().m} {}

  TM_DEVICE bool done() const { return rows_.done(); }
  TM_DEVICE const Sizes& sizes() const { return sizes_; }

  TM_DEVICE void advance() {
    rows_.advance();
    sizes_.n = rows_.sizes().m;
  }

  // There is no multicast, which would move the tile along the wrong axis.
  TM_DEVICE Work current() const {
    Work work = rows_.current();
    work.tile = work.tile.transposed();
    return work;
  }

 private:
  RaggedRowsScheduler<Cfg> rows_;
  Sizes sizes_;
};

}  // namespace tilemm
