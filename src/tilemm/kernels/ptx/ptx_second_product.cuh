// A wgmma for kernels with two products, whose second has another N than their first, and its A in registers.
#pragma once
#include "ptx.cuh"

namespace tilemm::ptx {

// Starts d[64 x N] += a b over 16 of k. `a` is laid out as for mma, and belongs to the hardware until the wait.
// The instruction names each register, so stream/config.py spells it for its types, its N and B's layout.
template <class T, int N, bool BIsKMajor>
TM_DEVICE void second_wgmma(float* d, const u32 (&a)[4], u64 b) {
  asm volatile(TM_SECOND_WGMMA_TEXT : TM_SECOND_WGMMA_ACCUMULATORS(d)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

}  // namespace tilemm::ptx
