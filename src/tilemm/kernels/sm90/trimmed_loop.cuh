// The MainLoop of a tile whose width is chosen at launch, so that one kernel fits its tiles to every M.
//
// A wgmma has its N in its opcode. So there is a loop for each width at which the tile's last panel can end. The
// accumulators beyond that width are never set, and never stored.
#pragma once
#include "epilogue/fragments.cuh"
#include "sm90/shared_operands.cuh"

namespace tilemm {

template <class Cfg>
struct TrimmedLoop {
  TM_FIELDS(TrimmedLoop);

  // As in pipelined_loop.cuh, but the loops share their end: otherwise the assembler serialises the wgmmas.
  template <int First, class Callback>
  TM_DEVICE void multiply(TileAccumulators<Cfg>& acc, Pipeline<Cfg>& pipeline, const Work& work, u32 first_row,
                          Callback all_issued) const {
    const u32 in_flight = issue_all<Cfg::block_n>(acc, pipeline, work.k_blocks, first_row);
    all_issued();
    ptx::wgmma_wait<0>();
    pipeline.release(in_flight);
    pin_accumulators<0, kLoopAccumulators<Cfg>>(acc);
  }

  // Returns the last stage.
  template <int Width>
  TM_DEVICE u32 issue_all(TileAccumulators<Cfg>& acc, Pipeline<Cfg>& pipeline, u32 k_blocks, u32 first_row) const {
    if constexpr (Width - 8 > Cfg::block_n - kPanelColumns)
      if (width < Width) return issue_all<Width - 8>(acc, pipeline, k_blocks, first_row);
    u32 in_flight = 0;
#pragma unroll 1
    for (u32 block = 0; block < k_blocks; ++block, pipeline.advance()) {
      KBlock<Cfg>(pipeline, first_row).template issue<OwnTypes<Cfg>, 0, Cfg::strips, Width>(acc, 0, block > 0);
      ptx::wgmma_wait<1>();
      pipeline.release(in_flight, block > 0);  // a branch here would lengthen the loop of a small tile
      in_flight = pipeline.index();
    }
    return in_flight;
  }
};

}  // namespace tilemm
