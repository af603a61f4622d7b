// One operand's way into the streaming kernel: a TMA loader with a pipeline to itself, since each is released at its
// own time.
#pragma once
#include "sm90/tma_loader.cuh"

namespace tilemm {

// A stage has `Rows` of the operand, and `Depth` of the axis that its product sums over.
template <class Cfg, int Rows, int Depth, bool KMajor>
struct Feed {
  struct Own : Cfg {
    static constexpr int block_k = Depth, stage_bytes = Rows * Depth * sizeof(typename Cfg::A);
    static constexpr bool threads_read_stages = false, clears_edges = false;
  };
  using Shared = SharedOperand<Own, Rows, KMajor, 0, 8 * sizeof(typename Cfg::A)>;
  using Loader = TmaLoader<Own, Shared>;
  struct Params { TM_FIELDS(FeedParams); };

  const Params& p;
  Pipeline<Own> pipeline;

  TM_DEVICE Feed(const Params& params, PipelineBarriers<Cfg::max_stages>& barriers, u8* memory)
      : p(params), pipeline(barriers, memory, params.stages, params.loader.sharers) {}

  TM_DEVICE u8* end() const { return pipeline.memory() + p.stages.value * Own::stage_bytes; }

  // Producer: fills a stage with the rows from `row` on, for each of these blocks of its depth.
  TM_DEVICE void load(Batch batch, u32 row, u32 first_block, u32 blocks) {
    const Loader loader(p.loader, &p.map, p.rows, SplitK{1}, 0);
    loader.load(pipeline, 0, Work{{batch, row, 0}, first_block, blocks});
  }

  // Consumer: waits for the current stage, and gives what Shared::descriptor needs.
  TM_DEVICE u32 await(u32 row = 0) const {
    const u32 start = Shared::descriptor_start(pipeline.stage(), row);
    pipeline.wait_full();
    return start;
  }

  TM_DEVICE void release() {
    pipeline.release(pipeline.index());
    pipeline.advance();
  }
};

}  // namespace tilemm
