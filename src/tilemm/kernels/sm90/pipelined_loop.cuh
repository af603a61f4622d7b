// The MainLoop for types whose accumulators stay in the tensor cores.
#pragma once
#include "sm90/shared_operands.cuh"

namespace tilemm {

// One k-block stays in flight while the next is issued, so each stage is released one turn late.
template <int First, class Operands, class Cfg, class Held, class Callback>
TM_DEVICE void multiply_pipelined(Held& acc, Pipeline<Cfg>& pipeline, u32 k_blocks, u32 first_row,
                                  Callback all_issued, bool adds = false) {
  const auto next_block = [&](bool accumulate) {
    const u32 stage = pipeline.index();
    KBlock<Cfg>(pipeline, first_row).template issue<Operands, First, Cfg::strips>(acc, 0, accumulate);
    pipeline.advance();
    return stage;
  };
  u32 in_flight = next_block(adds);
#pragma unroll 1
  for (u32 block = 1; block < k_blocks; ++block) {
    const u32 issued = next_block(true);
    ptx::wgmma_wait<1>();
    pipeline.release(in_flight);
    in_flight = issued;
  }
  all_issued();
  ptx::wgmma_wait<0>();
  pipeline.release(in_flight);
  pin_accumulators<First, kLoopAccumulators<Cfg>>(acc);
}

template <class Cfg>
struct PipelinedLoop : PlainLoop {
  template <int First, class Callback>
  static TM_DEVICE void multiply(TileAccumulators<Cfg>& acc, Pipeline<Cfg>& pipeline, const Work& work, u32 first_row,
                                 Callback all_issued) {
    const u32 k_blocks = work.k_blocks;
    sum_in_spans<Cfg::span / Cfg::block_k, First, kLoopAccumulators<Cfg>>(acc, k_blocks, [&](u32 first, u32 count) {
      multiply_pipelined<First, OwnTypes<Cfg>>(acc, pipeline, count, first_row, [&] {
        if (first + count == k_blocks) all_issued();
      });
    });
  }
};

}  // namespace tilemm
