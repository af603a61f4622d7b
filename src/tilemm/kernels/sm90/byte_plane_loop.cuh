// The MainLoop for wide integers: a pipelined loop for each pair of planes of bytes. See common/methods.cuh.
#pragma once
#include "sm90/pipelined_loop.cuh"

namespace tilemm {

template <class Cfg>
struct BytePlaneLoop : PlainLoop {
  static_assert(!Cfg::ping_pong);

  template <int First, class Callback>
  static TM_DEVICE void multiply(TileAccumulators<Cfg>& acc, Pipeline<Cfg>& pipeline, const Work& work, u32 first_row,
                                 Callback) {
    constexpr int kCount = kLoopAccumulators<Cfg>;
    sum_byte_products<Cfg, First, kCount>(acc, work.k_blocks, [&](auto& partial, Term term, auto types) {
      multiply_pipelined<0, decltype(types)>(partial, pipeline, term.count, first_row, [] {}, !term.opens);
    });
  }
};

}  // namespace tilemm
