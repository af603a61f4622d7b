// Types and small helpers that both sides of the wrapper layer share. Kernels include no standard header.
#pragma once

namespace tilemm {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Short floats are storage only: arithmetic happens after `widen`, in float.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool First, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool First, class A, class B> using Choose = typename Choice<First, A, B>::Type;

template <class T> constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T larger(T a, T b) { return a > b ? a : b; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A number that is also a type, so that it can choose among overloads.
template <int I> struct Index { static constexpr int value = I; };

template <int Count, int I = 0, class Visit>
constexpr void for_each_index(Visit visit) {
  if constexpr (I < Count) {
    visit(Index<I>{});
    for_each_index<Count, I + 1>(visit);
  }
}

// Elements that move together, in as few instructions as their size allows.
template <class T, int N>
struct alignas(smaller<int>(sizeof(T) * N, 16)) Vector {
  T at[N];
};
template <class T> using Pair = Vector<T, 2>;
using Vector128 = Vector<u32, 4>;  // 16 bytes: the widest access, and the unit of a swizzle

// The hardware's description of an array, for TMA copies. Opaque to kernels.
struct alignas(128) TensorMap { u64 words[16]; };

// A transaction barrier in shared memory.
struct alignas(8) Mbarrier { u64 state; };

constexpr int kWarpSize = 32;
constexpr int kGroupWarps = 4;  // a warpgroup is the four warps that issue a wgmma together

}  // namespace tilemm
