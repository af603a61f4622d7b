// The Loader for a quantised operand: one thread has TMA copy its codes, and a second warp copies its other parts.
#pragma once
#include "quantized/parts.cuh"
#include "sm90/tma_loader.cuh"

namespace tilemm {

// The parts lie behind both operands' tiles: A's first, and B's at the stage's end.
template <class Cfg, class Shared, class Coding>
struct SharedParts : PartTiles<Coding, Shared::is_a || !Cfg::columns_share_scales ? Shared::rows : 1, Cfg::block_k> {
  static constexpr int offset = Shared::is_a ? SharedB<Cfg>::offset + SharedB<Cfg>::Layout::bytes
                                             : Cfg::stage_bytes - ceil_div(SharedParts::bytes, 16) * 16;
};

template <class Cfg, class Shared, class Coding>
class CodedLoader {
  using CodeLoader = TmaLoader<Cfg, Shared>;
  using Parts = SharedParts<Cfg, Shared, Coding>;

 public:
  struct Params { TM_FIELDS(CodedLoaderParams); };
  static constexpr int stage_bytes = CodeLoader::stage_bytes + Parts::bytes;
  static constexpr int arrivals = CodeLoader::arrivals + kWarpSize;
  static constexpr bool uses_tma = true;

  TM_DEVICE CodedLoader(const Params& params, const TensorMap* maps, const Sizes& sizes, const SplitK& split_k,
                        u32 warp)
      : params_(params), split_k_(split_k), codes_(params.codes, maps, sizes, split_k, warp), has_parts_(warp) {}

  static TM_DEVICE bool takes_part(u32 warp) { return warp == 1 || CodeLoader::takes_part(warp); }

  TM_DEVICE void bring_to_l2(const Work& work) const {
    if (!has_parts_) codes_.bring_to_l2(work);
  }

  TM_DEVICE void load(Pipeline<Cfg>& pipeline, int product, const Work& work) const {
    if (!has_parts_) return codes_.load(pipeline, product, work);
    const u32 first_row = Shared::is_a ? work.tile.row : work.tile.column;
#pragma unroll 1
    for (u32 block = 0; block < work.k_blocks; ++block, pipeline.advance()) {
      Mbarrier* const full = pipeline.acquire();
      Parts::template copy<kWarpSize>(pipeline.stage() + Parts::offset, params_.codings[product], work.tile.batch,
                                      first_row, (work.split + block * split_k_.splits) * Cfg::block_k,
                                      ptx::lane_index());
      ptx::mbarrier_arrive_after_copies(full);
    }
  }

  // A thread's copies must not outlive it.
  TM_DEVICE void finish() const {
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  const Params& params_;
  const SplitK& split_k_;
  const CodeLoader codes_;
  const bool has_parts_;
};

}  // namespace tilemm
