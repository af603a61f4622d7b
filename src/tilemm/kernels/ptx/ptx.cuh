// The wrapper layer: everything that only a GPU understands has a name here, and nowhere else is `asm` used.
// The emulator has a second implementation of these names, so the kernels need no #ifdef.
//
// TM_ARCH is the generation whose instructions may be used: 75, 80, 90 and so on.
#pragma once

#define TM_DEVICE __device__ __forceinline__
#define TM_OUTLINED __device__ __noinline__

// The entry point for a struct with `Params` and `run`. Tensor maps must stay in the constant bank.
#define TM_KERNEL(name, Kernel, threads, blocks_per_sm)                                        \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm)                         \
      name(const __grid_constant__ Kernel::Params params) { Kernel::run(params); }

#include "common/basics.cuh"
#include "ptx_threads.cuh"
#include "ptx_memory.cuh"
#include "ptx_math.cuh"
#include "ptx_mma.cuh"
#if TM_ARCH == 90
#include "ptx_hopper.cuh"
#endif
