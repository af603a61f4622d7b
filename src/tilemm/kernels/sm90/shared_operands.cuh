// Where the operands lie in a stage, and how wgmma multiplies them there.
#pragma once
#include "common/methods.cuh"
#include "common/swizzle.cuh"
#include "sm90/pipeline.cuh"

namespace tilemm {

// One operand's part of a stage, from byte `Offset` on. It holds `Arrays` arrays, one below the other.
template <class Cfg, int Rows, bool KMajor, int Offset, int Bits, int Arrays = 1>
struct SharedOperand {
  static constexpr int packed = ceil_div(8, Bits);  // codes in an element of the tile
  using Layout = OperandTile<Choose<(Bits > 8), typename Cfg::A, u8>, Rows, Cfg::block_k / packed, KMajor>;
  static constexpr bool is_a = Offset == 0, k_major = KMajor;
  static constexpr u32 rows = Rows, offset = Offset, arrays = Arrays;

  // What wgmma needs to find the tile from `row` on. Its fields count 16 bytes. The mask drops the block's
  // rank, which is in the address too.
  static TM_DEVICE u32 descriptor_start(const u8* stage, u32 row) {
    const u32 in_tile = KMajor ? Layout::offset(row, 0) : Layout::offset(0, row);
    return ((ptx::shared_address(stage) & 0x3ffff) + Offset + in_tile) / 16;
  }

  static TM_DEVICE u64 descriptor(u32 start, int row, int k) {
    constexpr u64 swizzle = Layout::line_bytes == 128 ? 1 : 2;
    constexpr u64 next_8_lines = 8 * Layout::line_bytes / 16;
    constexpr u32 next_slab = KMajor ? 1 : Layout::slab_bytes / 16;  // a K-major instruction stays in one slab
    const u32 in_tile = (KMajor ? Layout::offset(row, k) : Layout::offset(k, row)) / 16;
    return swizzle << 62 | next_8_lines << 32 | (start + (next_slab << 16 | in_tile));
  }
};

template <class Cfg> using SharedA = SharedOperand<Cfg, Cfg::block_m, Cfg::a_k_major, 0, Cfg::a_bits>;
template <class Cfg>
using SharedB = SharedOperand<Cfg, Cfg::block_n / Cfg::main_loops, Cfg::b_k_major, SharedA<Cfg>::Layout::bytes,
                              8 * sizeof(typename Cfg::B), Cfg::products == Products::stacked ? 2 : 1>;

// The k-block in the pipeline's current stage, once it is there.
template <class Cfg>
class KBlock {
  using A = SharedA<Cfg>;
  using B = SharedB<Cfg>;

 public:
  TM_DEVICE KBlock(const Pipeline<Cfg>& pipeline, u32 first_row)
      : a_(A::descriptor_start(pipeline.stage(), first_row)), b_(B::descriptor_start(pipeline.stage(), 0)) {
    pipeline.wait_full();
    if constexpr (Cfg::gathers) ptx::fence_for_tma();  // wgmma reads as TMA does, and threads have written this stage
  }

  // Starts the wgmmas of some strips, as one group.
  template <class Operands, int First, int Strips, int Width = B::rows, class Held>
  TM_DEVICE void issue(Held& acc, int first_strip, bool accumulate) const {
    using Step = Steps<Cfg>;
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Step::count; ++step)
#pragma unroll
      for (int strip = 0; strip < Strips; ++strip)
        ptx::wgmma<typename Operands::A, typename Operands::B, Width, Cfg::a_k_major, Cfg::b_k_major>(
            &acc[strip][First], A::descriptor(a_, kGroupRows * (first_strip + strip), Step::a_k(step)),
            B::descriptor(b_, 0, Step::b_k(step)), accumulate || step > 0);
    ptx::wgmma_commit();
  }

 private:
  const u32 a_, b_;
};

// The compiler does not know that a wait defines the accumulators.
template <int First, int Count, class Accumulator, int Strips, int All>
TM_DEVICE void pin_accumulators(Accumulator (&acc)[Strips][All]) {
#pragma unroll
  for (int i = 0; i < Strips * Count; ++i) ptx::pin_register(acc[i / Count][First + i % Count]);
}

}  // namespace tilemm
