// The two ends of the ring: TMA puts k-blocks in, and wgmma multiplies them where they lie.
#pragma once
#include "swizzle.cuh"
#include "wgmma_ring.cuh"

namespace tilemm {

// One operand's part of a stage. It arrives in boxes of whole rows.
template <class Cfg, int Rows, bool KMajor>
struct StagedOperand {
  using Layout = OperandTile<typename Cfg::Operand, Rows, Cfg::block_k, KMajor>;
  static constexpr u32 kRowBytes = Layout::bytes / Rows;

  // TMA fills rows outside the matrix three times more slowly than it loads them. So boxes that are wholly
  // outside are left out, and those rows keep stale values, whose sums are never stored.
  static TM_DEVICE u32 rows_to_load(const OperandPlan& plan, u32 first_row, u32 rows) {
    u32 covered = (first_row < rows ? smaller<u32>(rows - first_row, Rows) : 0) + plan.box_rows.value - 1;
    return plan.box_rows.take_quotient(covered) * plan.box_rows.value;
  }

  // A pair that shares the operand takes its boxes in turn, and each goes to both blocks.
  static TM_DEVICE void load(u8* tile, const TensorMap& map, const OperandPlan& plan, Batch batch, u32 first_row,
                             u32 rows, u32 k, u32 rank, Mbarrier* filled) {
    const u64 policy = plan.streams ? ptx::kEvictFirst : ptx::kEvictNormally;
#pragma unroll 1
    for (u32 row = plan.shared * rank * plan.box_rows.value; row < rows; row += plan.box_rows.value << plan.shared) {
      const ptx::Coordinates at{{KMajor ? k : first_row + row, KMajor ? first_row + row : k,
                                 batch.inner * plan.moves.inner, batch.outer * plan.moves.outer}};
      if (plan.shared) ptx::tma_load_multicast(tile + row * kRowBytes, &map, at, filled, 0b11, policy);
      else ptx::tma_load(tile + row * kRowBytes, &map, at, filled, policy);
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

  static TM_DEVICE void load(const TensorMap& a, const TensorMap& b, const Schedule& s, Sizes sizes, Work work, Ring<Cfg>& ring) {
    const Tile& tile = work.tile;
    const u32 a_rows = A::rows_to_load(s.a, tile.row, sizes.m), b_rows = B::rows_to_load(s.b, tile.column, sizes.n);
#pragma unroll 1
    for (u32 block = 0; block < work.k_blocks; ++block, ring.advance()) {
      const u32 k = (work.slice + block * s.slices) * Cfg::block_k;
      Mbarrier* filled = ring.claim(a_rows * A::kRowBytes + b_rows * B::kRowBytes);
      A::load(ring.stage(), a, s.a, tile.batch, tile.row, a_rows, k, ring.rank(), filled);
      B::load(ring.stage() + A::Layout::bytes, b, s.b, tile.batch, tile.column, b_rows, k, ring.rank(), filled);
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
