// The two ends of the ring: TMA puts k-blocks in, and wgmma multiplies them where they lie.
#pragma once
#include "long_sums.cuh"
#include "swizzle.cuh"
#include "wgmma_ring.cuh"

namespace tilemm {

// One operand's part of a stage, from byte `Offset` on. It holds `Arrays` arrays, one below the other, and
// arrives in boxes of whole rows.
template <class Cfg, int Rows, bool KMajor, int Offset, int Arrays = 1>
struct StagedOperand {
  using Layout = OperandTile<typename Cfg::Operand, Rows, Cfg::block_k, KMajor>;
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
    u32 k = work.slice * Cfg::block_k;
#pragma unroll 1
    for (u32 left = work.k_blocks; left > 0; --left, k += k_step, ring.advance()) {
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
    }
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

template <class Cfg>
struct Mainloop {
  static constexpr int loops = Cfg::products == Products::in_turn ? 2 : 1;
  static constexpr int kColumns = Cfg::block_n / loops, kLoopSums = kColumns / 2, kStepDepth = 16;
  using A = StagedOperand<Cfg, Cfg::block_m, Cfg::a_k_major, 0>;
  using B = StagedOperand<Cfg, kColumns, Cfg::b_k_major, A::Layout::bytes, Cfg::products == Products::stacked ? 2 : 1>;
  using Sums = float[Cfg::strips][loops * kLoopSums];
  static constexpr int stage_bytes = A::Layout::bytes + B::Layout::bytes;

  // Computes this warpgroup's rows of the tile. `all_issued` runs when the tensor cores have their last work.
  template <class Callback>
  static TM_DEVICE void multiply(Sums& sums, Ring<Cfg>& ring, const u32 (&k_blocks)[2], u32 first_row,
                                 Callback all_issued) {
    for_each_index<loops>([&](auto loop) {
      constexpr int first_sum = loop.value * kLoopSums;
      const u32 depth = k_blocks[loop.value];
      sum_in_spans<Cfg::span / Cfg::block_k, first_sum, kLoopSums>(sums, depth, [&](u32 first, u32 count) {
        multiply_span<first_sum>(sums, ring, count, first_row, [&] {
          if (loop.value == loops - 1 && first + count == depth) all_issued();
        });
      });
    });
  }

  template <int First, class Callback>
  static TM_DEVICE void multiply_span(Sums& sums, Ring<Cfg>& ring, u32 k_blocks, u32 first_row, Callback all_issued) {
    // One k-block stays in flight while the next is issued, so each stage is released one turn late.
    u32 in_flight = ring.index();
    issue<First>(sums, ring, first_row, false);
#pragma unroll 1
    for (u32 block = 1; block < k_blocks; ++block) {
      const u32 issued = ring.index();
      issue<First>(sums, ring, first_row, true);
      ptx::wgmma_wait<1>();
      ring.release(in_flight);
      in_flight = issued;
    }
    all_issued();
    ptx::wgmma_wait<0>();
    ring.release(in_flight);
    // The compiler does not know that the wait defines them.
#pragma unroll
    for (int i = 0; i < Cfg::strips * kLoopSums; ++i) ptx::pin_register(sums[i / kLoopSums][First + i % kLoopSums]);
  }

  template <int First>
  static TM_DEVICE void issue(Sums& sums, Ring<Cfg>& ring, u32 first_row, bool accumulate) {
    const u32 a = A::descriptor_start(ring.stage(), first_row);
    const u32 b = B::descriptor_start(ring.stage(), 0);
    ring.wait_filled();
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < Cfg::block_k; k += kStepDepth)
#pragma unroll
      for (int strip = 0; strip < Cfg::strips; ++strip)
        ptx::wgmma<typename Cfg::Operand, kColumns, Cfg::a_k_major, Cfg::b_k_major>(
            &sums[strip][First], A::descriptor(a, 64 * strip, k), B::descriptor(b, 0, k), accumulate || k > 0);
    ptx::wgmma_commit();
    ring.advance();
  }
};

}  // namespace tilemm
