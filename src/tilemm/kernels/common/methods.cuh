// How each number type goes through the tensor cores, in mma and wgmma alike. methods.py chooses.
//
// Every instruction takes one step of 32 bytes along k, whatever the type. So the types differ only in which steps
// of A meet which steps of B, and in when the accumulators leave the tensor cores.
#pragma once
#include "common/numbers.cuh"

namespace tilemm {

enum class Summing {
  whole,     // the accumulators stay in the tensor cores
  promoted,  // float8, which they add with some 14 bits: each k-block's accumulators are added in float32 outside them
  halves,    // float32 as a high and a low float16, promoted likewise. A line holds 32 high halves, then the 32 low.
  bytes,     // integers as planes of bytes, one after the other along k. Each pair of planes is a product.
};

constexpr int kStepBytes = 32;

// The steps of one k-block, and the k at which each reads the operands.
template <class Cfg>
struct Steps {
  static constexpr bool halves = Cfg::summing == Summing::halves;
  static constexpr bool promoted = halves || Cfg::summing == Summing::promoted;
  static constexpr int depth = kStepBytes / sizeof(typename Cfg::A);
  static constexpr int count = halves ? 6 : Cfg::block_k / depth;

  // Low by high and high by low come first, while the sum is too small to truncate them. Low by low is left out.
  static constexpr int k(int step, bool low_first) {
    return depth * (halves ? step % 2 + 2 * (step / 2 == !low_first) : step);
  }
  static constexpr int a_k(int step) { return k(step, !Cfg::mirrored); }
  static constexpr int b_k(int step) { return k(step, Cfg::mirrored); }
};

// The types of one instruction's operands.
template <class First, class Second>
struct Types {
  using A = First;
  using B = Second;
};

template <class Cfg> using OwnTypes = Types<typename Cfg::A, typename Cfg::B>;

// One product of two planes, over `count` k-blocks from the `first`. Those of equal weight make one partial sum, which
// the first of them `opens` and the last `closes`.
struct Term {
  u32 a_plane, b_plane, first, count;
  bool opens, closes;
};

// Pairs of planes whose weight is beyond the sum's width are left out. K goes in spans, for two reasons: a span's
// partial sums cannot overflow 32 bits, and its planes stay in L2 from one pair to the next.
template <class Cfg, class Visit>
TM_DEVICE void for_each_term(u32 k_blocks, Visit visit) {
  if constexpr (Cfg::summing != Summing::bytes) {
    visit(Term{0, 0, 0, k_blocks, true, true});
  } else {
    constexpr u32 kSpan = 8192 / larger(Cfg::planes, 4) / Cfg::block_k, kTop = Cfg::planes - 1;
    constexpr u32 kWeights = smaller<u32>(2 * kTop + 1, sizeof(typename Cfg::Accumulator));
#pragma unroll 1
    for (u32 first = 0; first < k_blocks; first += kSpan)
#pragma unroll 1
      for (u32 weight = 0; weight < kWeights; ++weight) {
        const u32 highest = smaller(weight, kTop), lowest = weight - highest;
#pragma unroll 1
        for (u32 i = lowest; i <= highest; ++i) {
          const u32 a = weight % 2 ? i : weight - i;  // to and fro, so that each weight starts on the newest planes
          visit(Term{a, weight - a, first, smaller(kSpan, k_blocks - first), i == lowest, i == highest});
        }
      }
  }
}

template <int First, int Count, class Accumulator, int Strips, int All>
TM_DEVICE void clear_accumulators(Accumulator (&acc)[Strips][All]) {
#pragma unroll
  for (int i = 0; i < Strips * Count; ++i) acc[i / Count][First + i % Count] = 0;
}

// Sets acc[...][First, First + Count). `multiply(partial, term, types)` must add the term's sum to `partial`, or set
// that where the term opens it.
template <class Cfg, int First, int Count, class Accumulator, int Strips, int All, class Multiply>
TM_DEVICE void sum_byte_products(Accumulator (&acc)[Strips][All], u32 k_blocks, Multiply multiply) {
  using A = typename Cfg::A;
  using B = typename Cfg::B;
  clear_accumulators<First, Count>(acc);
  i32 partial[Strips][Count] = {};
  for_each_term<Cfg>(k_blocks, [&](Term term) {
    // Only the top plane has a sign.
    const bool a_top = is_same<A, u8> || term.a_plane == Cfg::planes - 1;
    const bool b_top = is_same<B, u8> || term.b_plane == Cfg::planes - 1;
    if (a_top && b_top) multiply(partial, term, Types<A, B>{});
    else if (a_top) multiply(partial, term, Types<A, u8>{});
    else if (b_top) multiply(partial, term, Types<u8, B>{});
    else multiply(partial, term, Types<u8, u8>{});
    if (!term.closes) return;
    const Accumulator weight = Accumulator(1) << 8 * (term.a_plane + term.b_plane);
#pragma unroll
    for (int i = 0; i < Strips * Count; ++i) {
      Accumulator& sum = acc[i / Count][First + i % Count];
      sum = multiply_add<Accumulator>(partial[i / Count][i % Count], weight, sum);
    }
  });
}

// Tensor cores truncate as they add floats, so the error of a long sum of one sign grows in step with its length.
// Such a sum is therefore made in spans, whose results are added with proper rounding.
//
// `multiply(first, count)` must set acc[...][First, First + Count) to the product over that range of the
// `depth`. With no `Span` it runs once. The totals are needed so seldom that they live in memory, and take no
// registers.
template <int Span, int First, int Count, class Accumulator, int Strips, int All, class Multiply>
TM_DEVICE void sum_in_spans(Accumulator (&acc)[Strips][All], u32 depth, Multiply multiply) {
  if constexpr (Span == 0) {
    multiply(0, depth);
  } else {
    volatile float totals[Strips * Count];
#pragma unroll 1
    for (u32 first = 0; first < depth; first += Span) {
      multiply(first, smaller<u32>(Span, depth - first));
      if (first > 0) {
#pragma unroll
        for (int i = 0; i < Strips * Count; ++i) acc[i / Count][First + i % Count] += totals[i];
      }
      if (first + Span < depth) {
#pragma unroll
        for (int i = 0; i < Strips * Count; ++i) totals[i] = acc[i / Count][First + i % Count];
      }
    }
  }
}

}  // namespace tilemm
