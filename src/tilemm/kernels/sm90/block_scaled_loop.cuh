// The MainLoop for two float8 operands with scales along K. It is PromotingLoop, but each k-block's sums are
// multiplied by its scales as they are added.
#pragma once
#include "sm90/coded_loader.cuh"

namespace tilemm {

template <class Cfg>
struct BlockScaledLoop {
  TM_FIELDS(BlockScaledLoop);

  static_assert(!Cfg::ping_pong);
  using PartsA = SharedParts<Cfg, SharedA<Cfg>, typename Cfg::CodingA>;
  using PartsB = SharedParts<Cfg, SharedB<Cfg>, typename Cfg::CodingB>;
  static constexpr int kCount = kLoopAccumulators<Cfg>;

  template <int First, class Callback>
  TM_DEVICE void multiply(TileAccumulators<Cfg>& acc, Pipeline<Cfg>& pipeline, const Work& work, u32 first_row,
                          Callback) const {
    const u32 lane = ptx::lane_index();
    const u32 row = first_row + ptx::thread_index() / kWarpSize % kGroupWarps * kWarpRows + lane / 4;
    clear_accumulators<First, kCount>(acc);
    float partial[1][kCount];
#pragma unroll 1
    for (u32 block = 0; block < work.k_blocks; ++block, pipeline.advance()) {
      const KBlock<Cfg> k_block(pipeline, first_row);
      const auto of_rows = reinterpret_cast<const float*>(pipeline.stage() + PartsA::offset) + row;
      const auto of_columns = reinterpret_cast<const Pair<float>*>(pipeline.stage() + PartsB::offset);
#pragma unroll
      for (int strip = 0; strip < Cfg::strips; ++strip) {
        k_block.template issue<OwnTypes<Cfg>, 0, 1>(partial, strip, false);
        const float* const own = of_rows + strip * kGroupRows;
        float scales[2] = {ptx::load_shared(own), ptx::load_shared(own + 8)};
        const u32 shared_scale = bit_cast<u32>(ptx::load_shared(of_columns->at));
        ptx::wgmma_wait<0>();
        pin_accumulators<0, kCount>(partial);
        const bool is_last = strip == Cfg::strips - 1;
        if constexpr (Cfg::columns_share_scales) {
          // Made to follow from a sum, or the assembler would wait for these slow loads between the wgmmas.
          const float late = bit_cast<float>(ptx::and_or(bit_cast<u32>(partial[0][0]), zero, shared_scale));
          for (float& scale : scales) scale *= late;
          if (is_last) pipeline.release(pipeline.index());
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          float scale = scales[i / 2 % 2];
          if constexpr (!Cfg::columns_share_scales)
            scale *= ptx::load_shared(of_columns + i / 4 * 4 + lane % 4).at[i % 2];
          acc[strip][First + i] = fma(partial[0][i], scale, acc[strip][First + i]);
        }
        if (is_last && !Cfg::columns_share_scales) pipeline.release(pipeline.index());
      }
    }
  }
};

}  // namespace tilemm
