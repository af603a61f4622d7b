// Global and shared memory. Every access must be aligned to its type.
#pragma once

namespace tilemm::ptx {

TM_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The block's one allocation. It starts on a multiple of 1024 bytes, as swizzled tiles need. Call it once, from
// whole warps: on Hopper the address holds the block's rank, and only a shuffle stops the compiler from reading
// that from a slow special register again at every use.
TM_DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  u8* kept = static_cast<u8*>(__cvta_shared_to_generic(shuffle(shared_address(dynamic_shared), 0)));
  __builtin_assume(__isShared(kept));
  return kept;
}

template <class To, class From>
TM_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union { From from; To to; } both{from};
  return both.to;
}

// A vector moves as whole words. Otherwise the compiler may split it into its elements.
template <class T>
using Words = Choose<alignof(T) == sizeof(T) && sizeof(T) == 4, u32,
              Choose<alignof(T) == sizeof(T) && sizeof(T) == 8, uint2,
              Choose<alignof(T) == 16, Vector<uint4, (sizeof(T) + 15) / 16>, T>>>;

template <class T>
TM_DEVICE T load_shared(const T* from) { return bit_cast<T>(*reinterpret_cast<const Words<T>*>(from)); }

template <class T>
TM_DEVICE void store_shared(T* to, T value) { *reinterpret_cast<Words<T>*>(to) = bit_cast<Words<T>>(value); }

// Not __ldg: a read-only load may be moved above wait_for_previous_kernel.
template <class T>
TM_DEVICE T load_global(const T* from) {
  __builtin_assume(__isGlobal(from));
  return bit_cast<T>(*reinterpret_cast<const Words<T>*>(from));
}

template <class T>
TM_DEVICE void store_global(T* to, T value) {
  __builtin_assume(__isGlobal(to));
  *reinterpret_cast<Words<T>*>(to) = bit_cast<Words<T>>(value);
}

TM_DEVICE void prefetch_to_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Starts to copy a vector from global memory. One that does not exist is not read, and arrives as zeros. From sm_80.
TM_DEVICE void copy_async(Vector128* to, const void* from, bool exists = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// The same for 4, 8 or 16 bytes, through L1. Only the first `existing` are read, and the others arrive as zeros.
template <class Piece>
TM_DEVICE void copy_piece_async(Piece* to, const void* from, u32 existing) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               :: "r"(shared_address(to)), "l"(from), "n"(sizeof(Piece)), "r"(existing) : "memory");
}

// Closes a group of this thread's copies. An empty group counts too.
TM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the `Pending` newest groups are unfinished. It covers this thread's copies only.
template <int Pending>
TM_DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

}  // namespace tilemm::ptx
