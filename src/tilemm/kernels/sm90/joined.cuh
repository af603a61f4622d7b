// A sum of products as one product: its k-blocks are those of each term in turn. K is never split here.
#pragma once
#include "sm90/pipelined_loop.cuh"

namespace tilemm {

template <class Cfg, class TermLoader>
class JoinedLoader {
 public:
  struct Params { TM_FIELDS(JoinedLoaderParams); };
  static constexpr int stage_bytes = TermLoader::stage_bytes, arrivals = TermLoader::arrivals;
  static constexpr bool uses_tma = TermLoader::uses_tma;

  TM_DEVICE JoinedLoader(const Params& params, const TensorMap* maps, const Sizes& sizes, const SplitK& split_k,
                         u32 warp)
      : params_(params), loader_(params.terms, maps, sizes, split_k, warp) {}

  static TM_DEVICE bool takes_part(u32 warp) { return TermLoader::takes_part(warp); }

  TM_DEVICE void bring_to_l2(const Work& work) const { loader_.bring_to_l2({work.tile, 0, params_.k_blocks[0], 0}); }

  TM_DEVICE void load(Pipeline<Cfg>& pipeline, int, const Work& work) const {
#pragma unroll 1
    for (int term = 0; term < Cfg::a_arrays; ++term)
      loader_.load(pipeline, term, {work.tile, 0, params_.k_blocks[term], 0});
  }

  TM_DEVICE void finish() const { loader_.finish(); }

 private:
  const Params& params_;
  const TermLoader loader_;
};

// The MainLoop where the first term has a scale. The accumulators take it before the other terms are added.
template <class Cfg>
struct ScalingLoop {
  TM_FIELDS(ScalingLoop);

  template <int First, class Callback>
  TM_DEVICE void multiply(TileAccumulators<Cfg>& acc, Pipeline<Cfg>& pipeline, const Work& work, u32 first_row,
                          Callback all_issued) const {
    multiply_pipelined<0, OwnTypes<Cfg>>(acc, pipeline, scaled_blocks, first_row, [] {});
#pragma unroll
    for (auto& strip : acc)
#pragma unroll
      for (float& sum : strip) sum *= scale.value;
    pin_accumulators<0, kLoopAccumulators<Cfg>>(acc);
    multiply_pipelined<0, OwnTypes<Cfg>>(acc, pipeline, work.k_blocks - scaled_blocks, first_row, all_issued, true);
  }
};

}  // namespace tilemm
