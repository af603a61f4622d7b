// The host's twin of kernels/ptx/ptx_second_product.cuh.
#pragma once
#include "ptx.cuh"

namespace tilemm::ptx {

template <class T, int N, bool BIsKMajor>
void second_wgmma(float* d, const u32 (&a)[4], u64 b, TM_HERE) {
  emu::wgmma({d, 0, b, kType<T>, kType<T>, N, true, BIsKMajor, true, a}, site);
}

}  // namespace tilemm::ptx
