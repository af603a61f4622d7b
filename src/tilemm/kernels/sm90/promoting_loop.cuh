// The MainLoop for float8 and for halves of float32: each k-block is summed apart, and then added in float32.
#pragma once
#include "sm90/shared_operands.cuh"

namespace tilemm {

// The strips take turns at one set of partial sums. While this warpgroup adds them, the other has the tensor cores.
template <class Cfg>
struct PromotingLoop : PlainLoop {
  static_assert(!Cfg::ping_pong);
  static constexpr int kCount = kLoopAccumulators<Cfg>;

  template <int First, class Callback>
  static TM_DEVICE void multiply(TileAccumulators<Cfg>& acc, Pipeline<Cfg>& pipeline, const Work& work, u32 first_row,
                                 Callback) {
    clear_accumulators<First, kCount>(acc);
    float partial[1][kCount];
#pragma unroll 1
    for (u32 block = 0; block < work.k_blocks; ++block, pipeline.advance()) {
      const KBlock<Cfg> k_block(pipeline, first_row);
#pragma unroll
      for (int strip = 0; strip < Cfg::strips; ++strip) {
        k_block.template issue<OwnTypes<Cfg>, 0, 1>(partial, strip, false);
        ptx::wgmma_wait<0>();
        if (strip == Cfg::strips - 1) pipeline.release(pipeline.index());
        pin_accumulators<0, kCount>(partial);
#pragma unroll
        for (int i = 0; i < kCount; ++i) acc[strip][First + i] += partial[0][i];
      }
    }
  }
};

}  // namespace tilemm
