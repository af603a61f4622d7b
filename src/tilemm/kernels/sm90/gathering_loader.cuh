// The Loader for an operand whose lines are chosen by indices, which TMA cannot do. Two warps copy it in vectors.
//
// Its lines are its rows where the groups divide those, and otherwise its k. A line with no valid index is zeros.
#pragma once
#include "sm90/shared_operands.cuh"

namespace tilemm {

template <class Cfg, class Shared>
class GatheringLoader {
  using Layout = typename Shared::Layout;
  using T = Choose<Shared::is_a, typename Cfg::A, typename Cfg::B>;
  static constexpr int kWarps = 2, kLanesALine = Layout::line_bytes / sizeof(Vector128);
  static constexpr int kLinesARound = kWarpSize / kLanesALine, kVectorLength = sizeof(Vector128) / sizeof(T);
  // A warp's lines come in batches of 32, for which each lane holds one index.
  static constexpr int kLines = (Shared::k_major ? Shared::rows : Cfg::block_k) / kWarps;
  static constexpr int kBatches = ceil_div(kLines, kWarpSize);
  static constexpr u32 kMissing = ~0u;
  static_assert(Shared::arrays == 1 && Shared::k_major == (Cfg::ragged != Ragged::depth) && kLines % 8 == 0);

 public:
  struct Params { TM_FIELDS(GatheringLoaderParams); };
  static constexpr int stage_bytes = Layout::bytes, arrivals = kWarps * kWarpSize;
  static constexpr bool uses_tma = false;

  static TM_DEVICE bool takes_part(u32) { return true; }

  TM_DEVICE GatheringLoader(const Params& params, const TensorMap*, const Sizes& sizes, const SplitK&, u32 warp)
      : params_(params), sizes_(sizes), first_line_(warp * kLines) {}

  TM_DEVICE void load(Pipeline<Cfg>& pipeline, int, const Work& work) const {
    if constexpr (Shared::k_major) {
      u32 indices[kBatches];
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const u32 first_row = (Shared::is_a ? work.tile.row : work.tile.column) + first_line_;
        const u32 row = first_row + batch * kWarpSize + ptx::lane_index();
        indices[batch] = index_at(row, row < (Shared::is_a ? sizes_.m : sizes_.n));
      }
#pragma unroll 1
      for (u32 block = 0; block < work.k_blocks; ++block) copy_block(pipeline, indices, block * Cfg::block_k);
    } else {
      const auto index_in = [&](u32 block) {
        const i32 k = work.first_k + i32(block * Cfg::block_k + first_line_ + ptx::lane_index());
        return index_at(k, k >= work.group_start && block < work.k_blocks);
      };
      u32 next = index_in(0);
#pragma unroll 1
      for (u32 block = 0; block < work.k_blocks; ++block) {
        const u32 indices[kBatches] = {next};
        next = index_in(block + 1);  // it arrives during the wait for a stage
        copy_block(pipeline, indices, Shared::is_a ? work.tile.row : work.tile.column);
      }
    }
  }

  // A thread's copies must not outlive it.
  TM_DEVICE void finish() const {
    ptx::commit_copies();
    ptx::wait_copies<0>();
  }

 private:
  TM_DEVICE u32 index_at(u32 place, bool exists) const {
    return exists ? ptx::load_global(params_.indices + place * params_.index_stride) : kMissing;
  }

  // Fills the next stage from each line's elements from `first` on.
  TM_DEVICE void copy_block(Pipeline<Cfg>& pipeline, const u32 (&indices)[kBatches], u32 first) const {
    const u32 lane = ptx::lane_index(), own_line = lane / kLanesALine, position = lane % kLanesALine * kVectorLength;
    const T* const in_line_0 = params_.table + first + position;
    const i32 left = params_.length - (first + position);
    u8* const tile = pipeline.stage() + Shared::offset + first_line_ * Layout::line_bytes;
    Mbarrier* full = pipeline.acquire();
#pragma unroll
    for (int line = 0; line < kLines; line += kLinesARound) {
      const u32 index = ptx::shuffle(indices[line / kWarpSize], line % kWarpSize + own_line);
      const T* const from = in_line_0 + u64(smaller(index, params_.lines - 1)) * params_.pitch;
      u8* const to = tile + line / 8 * 8 * Layout::line_bytes + Layout::offset(line % 8 + own_line, position);
#pragma unroll
      for (int slab = 0; slab < Layout::slabs; ++slab)
        ptx::copy_async(reinterpret_cast<Vector128*>(to + slab * Layout::slab_bytes), from + slab * Layout::slab_length,
                        index < params_.lines && slab * Layout::slab_length < left);
    }
    ptx::mbarrier_arrive_after_copies(full);
    pipeline.advance();
  }

  const Params& params_;
  const Sizes& sizes_;
  const u32 first_line_;  // of this warp's
};

}  // namespace tilemm
