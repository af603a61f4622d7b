// Hopper's own instructions: clusters, transaction barriers, TMA copies and wgmma.
#pragma once

namespace tilemm::ptx {

// ---- Clusters and registers

#define TM_SPECIAL_REGISTER(name, source)       \
  TM_DEVICE u32 name() {                        \
    u32 value;                                  \
    asm("mov.u32 %0, %" source ";" : "=r"(value)); \
    return value;                               \
  }
TM_SPECIAL_REGISTER(cluster_index, "%clusterid.x")
TM_SPECIAL_REGISTER(cluster_count, "%nclusterid.x")
TM_SPECIAL_REGISTER(rank_in_cluster, "%cluster_ctarank")
#undef TM_SPECIAL_REGISTER

// Waits for every thread of the cluster that has not exited. The relaxed form orders no ordinary stores.
template <bool Relaxed>
TM_DEVICE void sync_cluster() {
  if constexpr (Relaxed) asm volatile("barrier.cluster.arrive.relaxed;\n barrier.cluster.wait;" ::: "memory");
  else asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
}

// Where `pointer` points, but in the shared memory of block `rank`.
TM_DEVICE u32 peer_address(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

TM_DEVICE void store_peer(Vector128* to, u32 rank, const Vector128& value) {
  asm volatile("st.shared::cluster.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "r"(peer_address(to, rank)), "r"(value.at[0]), "r"(value.at[1]), "r"(value.at[2]), "r"(value.at[3])
               : "memory");
}

// A whole warpgroup gives registers to the block's pool, or waits until it can take them.
template <int Count>
TM_DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }

template <int Count>
TM_DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

// True in one lane of a converged warp. The compiler then knows that TMA operands are uniform.
TM_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// ---- Transaction barriers. A phase ends when all arrivals, and all expected bytes, are in.

TM_DEVICE void mbarrier_init(Mbarrier* bar, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(bar)), "r"(arrivals) : "memory");
}

// Publishes new barriers to TMA and the cluster. A block or cluster sync must follow.
TM_DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Arrives on bars[index] in block `rank`, which may be this one. Adding .release.cluster would cost a
// device-wide fence, and nothing that was stored is handed over.
TM_DEVICE void mbarrier_arrive(Mbarrier* bars, u32 index, u32 rank) {
  const u32 address = peer_address(bars, rank) + index * u32(sizeof(Mbarrier));  // a loop can hoist the first term
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
}

// Arrives, and holds the phase open until TMA has delivered `bytes` more. Zero fill counts.
TM_DEVICE void mbarrier_arrive_expect(Mbarrier* bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(bar)), "r"(bytes)
               : "memory");
}

// Arrives once all this thread's copies by copy_async have landed.
TM_DEVICE void mbarrier_arrive_after_copies(Mbarrier* bar) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(bar)) : "memory");
}

// Waits until the phase with this parity has ended. On a new barrier, parity 1 passes at once.
TM_DEVICE void mbarrier_wait(Mbarrier* bar, u32 parity) {
  asm volatile("{ .reg .pred done;\n"
               "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra AGAIN; }" ::"r"(shared_address(bar)), "r"(parity) : "memory");
}

// ---- TMA. One thread copies a whole box. Coordinates count elements, the contiguous axis first.

using Coordinates = Vector<u32, 4>;

TM_DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// L2 policies, as `createpolicy` would make them.
constexpr u64 kEvictNormally = 0x1000000000000000, kEvictFirst = 0x12f0000000000000;

// What lies outside the array arrives as zeros.
TM_DEVICE void tma_load(void* to, const TensorMap* map, Coordinates c, Mbarrier* bar, u64 policy) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
               :: "r"(shared_address(to)), "l"(map), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]),
                  "r"(shared_address(bar)), "l"(policy) : "memory");
}

// Brings a box as far as L2.
TM_DEVICE void tma_prefetch(const TensorMap* map, Coordinates c) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :: "l"(map), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]) : "memory");
}

// One read from L2 lands at the same place, and signals the same barrier, in each block of `ranks`.
TM_DEVICE void tma_load_multicast(void* to, const TensorMap* map, Coordinates c, Mbarrier* bar, u16 ranks, u64 policy) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;"
               :: "r"(shared_address(to)), "l"(map), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]),
                  "r"(shared_address(bar)), "h"(ranks), "l"(policy) : "memory");
}

// Makes this thread's ordinary shared stores visible to TMA. A barrier must follow before the copy.
TM_DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// What lies outside the array is dropped, but only in whole vectors along the contiguous axis.
TM_DEVICE void tma_store(const TensorMap* map, Coordinates c, const void* from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               :: "l"(map), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(shared_address(from))
               : "memory");
}

TM_DEVICE void commit_tma_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's `Pending` newest groups have read their shared memory.
template <int Pending>
TM_DEVICE void wait_tma_stores_read() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory"); }

// ---- wgmma. All four warps of a warpgroup must call these together.

// Needed before the first wgmma, and after any ordinary use of the accumulators.
TM_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TM_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until a wait covers their group, accumulators and operands belong to the hardware.
template <int Pending>
TM_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"); }

// Starts d[64 x N] = a b + (accumulate ? d : 0) over 32 bytes of k, given descriptors of shared memory. Only 16-bit
// operands can be other than K-major. The instruction names each register, so instructions.py spells it for each N.
#ifdef TM_FOR_EACH_WGMMA_N
template <class A, class B, int N, bool AIsKMajor, bool BIsKMajor, class Accumulator>
TM_DEVICE void wgmma(Accumulator* d, u64 a, u64 b, bool accumulate) {
#define TM_WGMMA(Width, First, Second, k, names, acc, kept)                                   \
  if constexpr (N == Width && is_same<A, First> && is_same<B, Second>)                        \
    asm volatile(TM_WGMMA_TEXT_##Width(k acc names) : TM_WGMMA_ACCUMULATORS_##Width(kept, d) \
                 : "l"(a), "l"(b), "r"(u32(accumulate)), "n"(int(!AIsKMajor)), "n"(int(!BIsKMajor)));
#define TM_WGMMAS(...) TM_FOR_EACH_WGMMA_N(TM_WGMMA, __VA_ARGS__)
  TM_FOR_EACH_PAIR(TM_WGMMAS)
#undef TM_WGMMAS
#undef TM_WGMMA
}

// The same with A in registers, laid out as for mma. They too belong to the hardware until the wait. B is K-major.
template <class T, int N>
TM_DEVICE void wgmma_from_registers(float* d, const u32 (&a)[4], u64 b, bool accumulate) {
#define TM_WGMMA(Width, Type, names)                                                              \
  if constexpr (N == Width && is_same<T, Type>)                                                   \
    asm volatile(TM_WGMMA_TEXT_##Width("k16.f32" names) : TM_WGMMA_ACCUMULATORS_##Width("+f", d) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(accumulate)));
  TM_FOR_EACH_WGMMA_N(TM_WGMMA, f16, ".f16.f16")
  TM_FOR_EACH_WGMMA_N(TM_WGMMA, bf16, ".bf16.bf16")
#undef TM_WGMMA
}
#endif

}  // namespace tilemm::ptx
