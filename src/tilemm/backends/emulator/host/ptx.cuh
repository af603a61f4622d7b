// The wrapper layer on the host. Every name of kernels/ptx is here with the same contract, and passes its
// caller's line on to the model of the hardware, so that a fault can say where it happened.
#pragma once
#include "machine.h"

#define TM_DEVICE inline
#define TM_OUTLINED __attribute__((noinline))

#define TM_KERNEL(name, Kernel, threads, blocks_per_sm)                                                          \
  extern "C" __attribute__((visibility("default"))) const char* tilemm_emulate(                                  \
      const void* params, unsigned size, unsigned blocks, unsigned cluster, unsigned shared_bytes,               \
      const tilemm::emu::Region* regions, unsigned region_count) {                                               \
    if (size != sizeof(Kernel::Params)) return "the packed parameters have another size than the kernel's";      \
    const auto body = [](const void* p) { Kernel::run(*static_cast<const Kernel::Params*>(p)); };                \
    return tilemm::emu::launch({body, params, blocks, threads, cluster, shared_bytes, regions, region_count});   \
  }

namespace tilemm {

#define TM_MATH1(name)                                      \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define TM_MATH2(name)                                                  \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
TM_MATH1(exp) TM_MATH1(exp2) TM_MATH1(log) TM_MATH1(log2) TM_MATH1(log1p) TM_MATH1(sqrt) TM_MATH1(sin) TM_MATH1(cos)
TM_MATH1(tanh) TM_MATH1(erf) TM_MATH1(erfc) TM_MATH1(fabs) TM_MATH1(floor) TM_MATH1(rint) TM_MATH1(trunc)
TM_MATH1(expm1) TM_MATH1(log10) TM_MATH1(cbrt) TM_MATH1(tan) TM_MATH1(asin) TM_MATH1(acos) TM_MATH1(atan)
TM_MATH1(sinh) TM_MATH1(cosh) TM_MATH1(asinh) TM_MATH1(acosh) TM_MATH1(atanh) TM_MATH1(exp10)
TM_MATH2(pow) TM_MATH2(fmod) TM_MATH2(copysign) TM_MATH2(atan2) TM_MATH2(hypot)
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float frexp(float x, int* exponent) { return __builtin_frexpf(x, exponent); }
inline double frexp(double x, int* exponent) { return __builtin_frexp(x, exponent); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }

}  // namespace tilemm

namespace tilemm::ptx {

using emu::Site;
#define TM_HERE Site site = Site::here()

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

inline u32 thread_index() { return emu::self->thread; }
inline u32 lane_index() { return emu::self->thread % kWarpSize; }
inline u32 block_index() { return emu::self->block; }
inline u32 shuffle(u32 value, u32 from_lane, TM_HERE) { return emu::shuffle(value, from_lane, site); }
inline u32 ballot(bool vote, TM_HERE) { return emu::ballot(vote, site); }
inline void prefetch_to_l2(const void*) {}
inline u32 count_bits(u32 lanes) { return __builtin_popcount(lanes); }
inline u32 lowest_bit(u32 lanes) { return __builtin_ctz(lanes); }
inline u32 warp_index(TM_HERE) { return emu::shuffle(thread_index() / kWarpSize, 0, site); }
inline void sync_warp(TM_HERE) { emu::shuffle(0, 0, site); }
inline void sync_block(TM_HERE) { emu::sync_block(site); }
template <int Count> void sync_first_threads(TM_HERE) { emu::sync_first_threads(Count, site); }
inline void sync_warpgroup(u32 group, TM_HERE) { emu::sync_warpgroup(group, site); }
inline void wait_for_previous_kernel() { emu::self->may_touch_global = true; }
inline void overlap_previous_kernel() { emu::self->may_touch_global = true; }
inline void allow_next_kernel() {}

inline u8* shared_memory(TM_HERE) { return emu::shuffle(0, 0, site), emu::self->shared; }
inline u32 shared_address(const void* pointer) { return emu::shared_address(pointer); }

template <class T>
T load_shared(const T* from, TM_HERE) { return emu::check_shared(from, sizeof(T), alignof(T), site), *from; }
template <class T>
void store_shared(T* to, const T& value, TM_HERE) { emu::store_shared(to, &value, sizeof(T), alignof(T), site); }
template <class T>
T load_global(const T* from, TM_HERE) { return emu::check_global(from, sizeof(T), alignof(T), false, site), *from; }
template <class T>
void store_global(T* to, const T& value, TM_HERE) {
  emu::check_global(to, sizeof(T), alignof(T), true, site), *to = value;
}

inline void copy_async(Vector128* to, const void* from, bool exists = true, TM_HERE) {
  emu::copy_async(to, from, sizeof(Vector128), exists ? sizeof(Vector128) : 0, site);
}
template <class Piece>
void copy_piece_async(Piece* to, const void* from, u32 existing, TM_HERE) {
  emu::copy_async(to, from, sizeof(Piece), existing, site);
}
inline void commit_copies() { emu::commit(emu::Queue::copies); }
template <int Pending> void wait_copies() { emu::wait_groups(emu::Queue::copies, Pending); }

template <class T> void pin_register(T&) {}
template <class T>
constexpr emu::Type kType = is_same<T, f16>     ? emu::Type::f16
                            : is_same<T, bf16>  ? emu::Type::bf16
                            : is_same<T, float> ? emu::Type::tf32
                            : is_same<T, e4m3>  ? emu::Type::e4m3
                            : is_same<T, e5m2>  ? emu::Type::e5m2
                            : is_same<T, i8>    ? emu::Type::i8
                            : is_same<T, u8>    ? emu::Type::u8
                                                : emu::Type::f64;
inline float f16_to_float(f16 value) { return emu::decode(value.bits, kType<f16>); }
inline f16 float_to_f16(float value) { return {u16(emu::encode(value, kType<f16>))}; }
template <class T>
Pair<T> round_pair(float low, float high) {
  using Bits = decltype(T::bits);
  return {{{Bits(emu::encode(low, kType<T>))}, {Bits(emu::encode(high, kType<T>))}}};
}
inline u32 choose_bytes(u32 low, u32 high, u32 selector) {
  u32 chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= u32(u8((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7))) << 8 * i;
  return chosen;
}
inline u32 and_or(u32 value, u32 mask, u32 set) { return value & mask | set; }
inline u32 dot_bytes(u32 a, u32 b, u32 sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += u8(a >> shift) * u8(b >> shift);
  return sum;
}
template <class T>
u32 fma_pair(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    const auto of = [&](u32 both) { return emu::decode(u16(both >> shift), kType<T>); };
    return emu::encode(of(a) * of(b) + of(c), kType<T>) << shift;
  };
  return half(0) | half(16);
}
inline Pair<f16> widen_e4m3_pair(u16 both) {
  return round_pair<f16>(emu::decode(u8(both), kType<e4m3>), emu::decode(both >> 8, kType<e4m3>));
}
template <class T>
T truncate_to_byte(float value) {
  const float lowest = is_same<T, i8> ? -128 : 0;
  return value == value ? T(smaller(larger(value, lowest), lowest + 255)) : 0;
}
inline float max_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_nan(float a, float b) { return a < b || a != a ? a : b; }
inline float flush_subnormal(float x) { return fabs(x) < 0x1p-126f ? copysign(0.0f, x) : x; }
inline float exp2_approx(float x) { return flush_subnormal(exp2(x)); }
inline float reciprocal_approx(float x) { return flush_subnormal(1 / flush_subnormal(x)); }
inline float sqrt_approx(float x) { return sqrt(x); }

template <bool Transpose>
void load_matrices(u32 (&r)[4], const void* row, TM_HERE) { emu::load_matrices(r, row, Transpose, site); }
template <bool Transpose>
void store_matrices(void* row, const u32 (&r)[4], TM_HERE) { emu::store_matrices(row, r, Transpose, site); }
template <class A, class B, class Accumulator>
void mma(Accumulator* d, const u32 (&a)[4], u32 b0, u32 b1, TM_HERE) {
  emu::mma({d, {a[0], a[1], a[2], a[3]}, {b0, b1}, kType<A>, kType<B>, 16, 32}, site);
}
inline void mma_turing(float* d, u32 a0, u32 a1, u32 b, TM_HERE) {
  emu::mma({d, {a0, a1}, {b}, kType<f16>, kType<f16>, 16, 16}, site);
}
template <class A, class B>
void mma_turing(i32* d, u32 a, u32 b, TM_HERE) { emu::mma({d, {a}, {b}, kType<A>, kType<B>, 8, 16}, site); }
inline void mma_f64(double* d, double a, double b, TM_HERE) {
  emu::mma({d, {bit_cast<u64>(a)}, {bit_cast<u64>(b)}, kType<double>, kType<double>, 8, 32}, site);
}
inline void mma_f64(double* d, double a0, double a1, double b, TM_HERE) {
  emu::mma({d, {bit_cast<u64>(a0), bit_cast<u64>(a1)}, {bit_cast<u64>(b)}, kType<double>, kType<double>, 16, 32}, site);
}

#if TM_ARCH == 90
inline u32 cluster_index() { return emu::self->block / emu::running.cluster; }
inline u32 cluster_count() { return emu::running.blocks / emu::running.cluster; }
inline u32 rank_in_cluster() { return emu::self->block % emu::running.cluster; }
template <bool Relaxed> void sync_cluster(TM_HERE) { emu::sync_cluster(site); }
inline void store_peer(Vector128* to, u32 rank, const Vector128& value, TM_HERE) {
  emu::store_peer(to, rank, value, site);
}
template <int Count> void shrink_registers(TM_HERE) { emu::set_registers(Count, site); }
template <int Count> void grow_registers(TM_HERE) { emu::set_registers(Count, site); }
inline bool elect_one(TM_HERE) { return emu::shuffle(0, 0, site), lane_index() == 0; }

inline void mbarrier_init(Mbarrier* bar, u32 arrivals, TM_HERE) { emu::mbarrier_init(bar, arrivals, site); }
inline void fence_mbarrier_init() {}
inline void mbarrier_arrive(Mbarrier* bars, u32 index, u32 rank, TM_HERE) {
  emu::mbarrier_arrive(bars + index, rank, 0, site);
}
inline void mbarrier_arrive_expect(Mbarrier* bar, u32 bytes, TM_HERE) {
  emu::mbarrier_arrive(bar, rank_in_cluster(), bytes, site);
}
inline void mbarrier_arrive_after_copies(Mbarrier* bar, TM_HERE) { emu::mbarrier_arrive_after_copies(bar, site); }
inline void mbarrier_wait(Mbarrier* bar, u32 parity, TM_HERE) { emu::mbarrier_wait(bar, parity, site); }

using Coordinates = Vector<u32, 4>;
inline void prefetch_map(const TensorMap*) {}
inline void tma_prefetch(const TensorMap*, Coordinates) {}
constexpr u64 kEvictNormally = 0, kEvictFirst = 1;
inline void tma_load_multicast(void* to, const TensorMap* map, Coordinates c, Mbarrier* bar, u16 ranks, u64, TM_HERE) {
  emu::tma_load(to, map, c, bar, ranks, site);
}
inline void tma_load(void* to, const TensorMap* map, Coordinates c, Mbarrier* bar, u64, TM_HERE) {
  emu::tma_load(to, map, c, bar, 1 << rank_in_cluster(), site);
}
inline void fence_for_tma() { emu::fence_for_tma(); }
inline void tma_store(const TensorMap* map, Coordinates c, const void* from, TM_HERE) {
  emu::tma_store(map, c, from, site);
}
inline void commit_tma_stores() { emu::commit(emu::Queue::tma_stores); }
template <int Pending> void wait_tma_stores_read() { emu::wait_groups(emu::Queue::tma_stores, Pending); }

inline void wgmma_fence(TM_HERE) { emu::wgmma_fence(site); }
inline void wgmma_commit() { emu::commit(emu::Queue::wgmma); }
template <int Pending> void wgmma_wait(TM_HERE) { emu::wgmma_wait(Pending, site); }
template <class A, class B, int N, bool AIsKMajor, bool BIsKMajor, class Accumulator>
void wgmma(Accumulator* d, u64 a, u64 b, bool accumulate, TM_HERE) {
  emu::wgmma({d, a, b, kType<A>, kType<B>, N, AIsKMajor, BIsKMajor, accumulate}, site);
}
template <class T, int N>
void wgmma_from_registers(float* d, const u32 (&a)[4], u64 b, bool accumulate, TM_HERE) {
  emu::wgmma({d, 0, b, kType<T>, kType<T>, N, true, true, accumulate, a}, site);
}
#endif

}  // namespace tilemm::ptx
