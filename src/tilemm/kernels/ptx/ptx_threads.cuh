// Who a thread is, and how threads meet.
#pragma once

namespace tilemm::ptx {

TM_DEVICE u32 thread_index() { return threadIdx.x; }
TM_DEVICE u32 lane_index() { return threadIdx.x % kWarpSize; }
TM_DEVICE u32 block_index() { return blockIdx.x; }

// Every lane of the warp must call these.
TM_DEVICE u32 shuffle(u32 value, u32 from_lane) { return __shfl_sync(0xffffffff, value, from_lane); }
TM_DEVICE u32 ballot(bool vote) { return __ballot_sync(0xffffffff, vote); }
TM_DEVICE u32 count_bits(u32 lanes) { return __popc(lanes); }
TM_DEVICE u32 lowest_bit(u32 lanes) { return __ffs(lanes) - 1; }

// The shuffle proves to the compiler that all lanes agree, so what follows can live in uniform registers.
TM_DEVICE u32 warp_index() { return shuffle(threadIdx.x / kWarpSize, 0); }

TM_DEVICE void sync_warp() { __syncwarp(); }
TM_DEVICE void sync_block() { __syncthreads(); }

// Among so many of the block's threads, in whole warps.
template <int Count>
TM_DEVICE void sync_first_threads() { asm volatile("bar.sync 1, %0;" ::"n"(Count) : "memory"); }

// Among the 128 threads of the warpgroup with this number.
TM_DEVICE void sync_warpgroup(u32 group) { asm volatile("bar.sync %0, 128;" ::"r"(2 + group) : "memory"); }

// From sm_90 a kernel is launched while the one before it still runs. Only prefetches may come before this.
TM_DEVICE void wait_for_previous_kernel() {
#if TM_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// In its place, for a kernel that shares nothing written with those that may still run. One of its threads must wait
// after all, so that the next kernel's wait covers them too. The fence drops what this SM has cached of earlier ones.
TM_DEVICE void overlap_previous_kernel() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Lets the next kernel in the stream start its prologue. It affects timing only.
TM_DEVICE void allow_next_kernel() {
#if TM_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace tilemm::ptx
