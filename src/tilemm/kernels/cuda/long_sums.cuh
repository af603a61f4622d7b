// Tensor cores truncate as they add, so the error of a long sum of one sign grows in step with its length.
// Such a sum is therefore made in spans, whose results are added with proper rounding.
#pragma once
#include "ptx.cuh"

namespace tilemm {

// `multiply(first, count)` must set sums[...][First, First + Count) to the product over that range of the `depth`.
// With no `Span` it runs once. The totals are needed so seldom that they live in memory, and take no registers.
template <int Span, int First, int Count, int Strips, int All, class Multiply>
TM_DEVICE void sum_in_spans(float (&sums)[Strips][All], u32 depth, Multiply multiply) {
  if constexpr (Span == 0) {
    multiply(0, depth);
  } else {
    volatile float totals[Strips * Count];
#pragma unroll 1
    for (u32 first = 0; first < depth; first += Span) {
      multiply(first, smaller<u32>(Span, depth - first));
      if (first > 0) {
#pragma unroll
        for (int i = 0; i < Strips * Count; ++i) sums[i / Count][First + i % Count] += totals[i];
      }
      if (first + Span < depth) {
#pragma unroll
        for (int i = 0; i < Strips * Count; ++i) totals[i] = sums[i / Count][First + i % Count];
      }
    }
  }
}

}  // namespace tilemm
