// An operand in the ring: how TMA puts its k-blocks in, and how wgmma finds them there.
#pragma once
#include "common/methods.cuh"
#include "common/swizzle.cuh"
#include "sm90/pipeline.cuh"

namespace tilemm {

// One operand's part of a stage, from byte `Offset` on. It holds `Arrays` arrays, one below the other, and
// arrives in boxes of whole rows.
template <class Cfg, int Rows, bool KMajor, int Offset, int Arrays = 1>
struct StagedOperand {
  using Layout = OperandTile<typename Cfg::A, Rows, Cfg::block_k, KMajor>;
  static constexpr u32 kRowBytes = Layout::bytes / Rows, kArrayRows = Rows / Arrays;

  // TMA fills rows outside the matrix three times more slowly than it loads them. So boxes that are wholly
  // outside are left out, and those rows keep stale values, whose sums are never stored.
  static TM_DEVICE u32 rows_to_load(const Divisor& box_rows, u32 first_row, u32 rows) {
    u32 covered = (first_row < rows ? smaller<u32>(rows - first_row, kArrayRows) : 0) + box_rows.value - 1;
    return box_rows.take_quotient(covered) * box_rows.value;
  }

  // Brings all the k-blocks of one tile. A pair that shares the operand takes its boxes in turn, and each box
  // goes to both blocks. With small tiles this loop's own latency sets the pace, so all else is done before it.
  template <bool Shared>
  static TM_DEVICE void load(Ring<Cfg>& ring, const TensorMap* maps, const OperandPlan& plan, int product,
                             const Work& work, u32 first_row, u32 rows, u32 k_step) {
    const u64 policy = plan.streams ? ptx::kEvictFirst : ptx::kEvictNormally;
    const u32 loaded = rows_to_load(plan.box_rows, first_row, rows), box = plan.box_rows.value;
    Batch batches[Arrays];
#pragma unroll
    for (int i = 0; i < Arrays; ++i)
      batches[i] = {work.tile.batch.outer * plan.moves[product + i].outer,
                    work.tile.batch.inner * plan.moves[product + i].inner};
    const auto load_block = [&](u32 k) {
      Mbarrier* filled = ring.claim(Arrays * loaded * kRowBytes);
#pragma unroll
      for (u32 i = 0; i < Arrays; ++i)
#pragma unroll 1
        for (u32 row = Shared ? (ring.rank() ^ i) * box : 0; row < loaded; row += Shared ? 2 * box : box) {
          u8* to = ring.stage() + Offset + (i * kArrayRows + row) * kRowBytes;
          const ptx::Coordinates at{
              {KMajor ? k : first_row + row, KMajor ? first_row + row : k, batches[i].inner, batches[i].outer}};
          if constexpr (Shared) ptx::tma_load_multicast(to, &maps[product + i], at, filled, 0b11, policy);
          else ptx::tma_load(to, &maps[product + i], at, filled, policy);
        }
    };
    for_each_term<Cfg>(work.k_blocks, [&](Term term) {
      const u32 plane = Offset == 0 ? term.a_plane : term.b_plane;
      u32 k = (plane * work.plane_blocks + work.slice) * Cfg::block_k + term.first * k_step;
#pragma unroll 1
      for (u32 left = term.count; left > 0; --left, k += k_step, ring.advance()) load_block(k);
    });
  }

  // What wgmma needs to find the tile from `row` on. Its fields count chunks. The mask drops the block's
  // rank, which is in the address too.
  static TM_DEVICE u32 descriptor_start(const u8* stage, u32 row) {
    return ((ptx::shared_address(stage) & 0x3ffff) + Offset +
            (KMajor ? Layout::offset(row, 0) : Layout::offset(0, row))) /
           16;
  }

  static TM_DEVICE u64 descriptor(u32 start, int row, int k) {
    constexpr u64 swizzle = Layout::line_bytes == 128 ? 1 : 2;
    constexpr u64 next_8_lines = 8 * Layout::line_bytes / 16;
    constexpr u32 next_slab = KMajor ? 1 : Layout::slab_bytes / 16;  // a K-major instruction stays in one slab
    const u32 offset = (KMajor ? Layout::offset(row, k) : Layout::offset(k, row)) / 16;
    return swizzle << 62 | next_8_lines << 32 | (start + (next_slab << 16 | offset));
  }
};

}  // namespace tilemm
