// The two ends of the ring: TMA puts k-blocks in, and wgmma multiplies them where they lie.
#pragma once
#include "swizzle.cuh"
#include "wgmma_ring.cuh"

namespace tilemm {

// One operand's part of a stage. A TMA box fills one slab, or half of its lines if a pair shares the operand.
template <class Cfg, int Rows, bool KMajor>
struct StagedOperand {
  using Layout = OperandTile<typename Cfg::Operand, Rows, Cfg::block_k, KMajor>;
  static constexpr int kLines = KMajor ? Rows : Cfg::block_k;

  static TM_DEVICE void load(u8* tile, const TensorMap& map, const OperandPlan& plan, Batch batch, u32 row, u32 k,
                             Mbarrier* filled) {
    const u32 line = plan.shared * ptx::rank_in_cluster() * (kLines / 2);
    const u64 policy = plan.streams ? ptx::kEvictFirst : ptx::kEvictNormally;
#pragma unroll
    for (u32 slab = 0; slab < Layout::slabs; ++slab) {
      u8* to = tile + slab * Layout::slab_bytes + line * Layout::line_bytes;
      const ptx::Coordinates at{{(KMajor ? k : row) + slab * Layout::slab_length, (KMajor ? row : k) + line,
                                 batch.inner * plan.moves.inner, batch.outer * plan.moves.outer}};
      if (plan.shared) ptx::tma_load_multicast(to, &map, at, filled, 0b11, policy);
      else ptx::tma_load(to, &map, at, filled, policy);
    }
  }

  // What wgmma needs to find the tile from `row` on. Its fields count chunks. The mask drops the block's
  // rank, which is in the address too.
  static TM_DEVICE u32 descriptor_start(const u8* tile, u32 row) {
    return ((ptx::shared_address(tile) & 0x3ffff) + (KMajor ? Layout::offset(row, 0) : Layout::offset(0, row))) / 16;
  }

  static TM_DEVICE u64 descriptor(u32 start, int row, int k) {
    constexpr u64 swizzle = Layout::line_bytes == 128 ? 1 : 2;
    constexpr u64 next_8_lines = 8 * Layout::line_bytes / 16;
    constexpr u32 next_slab = KMajor ? 1 : Layout::slab_bytes / 16;  // a K-major instruction stays in one slab
    const u32 offset = (KMajor ? Layout::offset(row, k) : Layout::offset(k, row)) / 16;
    return swizzle << 62 | next_8_lines << 32 | (start + (next_slab << 16 | offset));
  }
};

template <class Cfg>
struct Mainloop {
  using A = StagedOperand<Cfg, Cfg::block_m, Cfg::a_k_major>;
  using B = StagedOperand<Cfg, Cfg::block_n, Cfg::b_k_major>;
  using Sums = float[Cfg::strips][Cfg::block_n / 2];
  static constexpr int stage_bytes = A::Layout::bytes + B::Layout::bytes;
  static constexpr int kStepDepth = 16;

  static TM_DEVICE void load(const TensorMap& a, const TensorMap& b, const Schedule& s, Work work, Ring<Cfg>& ring) {
#pragma unroll 1
    for (u32 block = 0; block < work.k_blocks; ++block, ring.advance()) {
      const u32 k = (work.slice + block * s.slices) * Cfg::block_k;
      Mbarrier* filled = ring.claim();
      A::load(ring.stage(), a, s.a, work.tile.batch, work.tile.row, k, filled);
      B::load(ring.stage() + A::Layout::bytes, b, s.b, work.tile.batch, work.tile.column, k, filled);
    }
  }

  // Computes this warpgroup's rows of the tile. `all_issued` runs when the tensor cores have their last work.
  template <class Callback>
  static TM_DEVICE void multiply(Sums& sums, Ring<Cfg>& ring, u32 k_blocks, u32 first_row, Callback all_issued) {
    // One k-block stays in flight while the next is issued, so each stage is released one turn late.
    u32 in_flight = ring.index();
    issue(sums, ring, first_row, false);
#pragma unroll 1
    for (u32 block = 1; block < k_blocks; ++block) {
      const u32 issued = ring.index();
      issue(sums, ring, first_row, true);
      ptx::wgmma_wait<1>();
      ring.release(in_flight);
      in_flight = issued;
    }
    all_issued();
    ptx::wgmma_wait<0>();
    ring.release(in_flight);
#pragma unroll
    for (auto& strip : sums)
#pragma unroll
      for (float& sum : strip) ptx::pin_register(sum);
  }

  static TM_DEVICE void issue(Sums& sums, Ring<Cfg>& ring, u32 first_row, bool accumulate) {
    const u32 a = A::descriptor_start(ring.stage(), first_row);
    const u32 b = B::descriptor_start(ring.stage() + A::Layout::bytes, 0);
    ring.wait_filled();
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < Cfg::block_k; k += kStepDepth)
#pragma unroll
      for (int strip = 0; strip < Cfg::strips; ++strip)
        ptx::wgmma<typename Cfg::Operand, Cfg::block_n, Cfg::a_k_major, Cfg::b_k_major>(
            sums[strip], A::descriptor(a, 64 * strip, k), B::descriptor(b, 0, k), accumulate || k > 0);
    ptx::wgmma_commit();
    ring.advance();
  }
};

}  // namespace tilemm
