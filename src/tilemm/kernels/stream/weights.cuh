// How a block of scores becomes the weights of the second product. A thread has parts of two rows: see
// epilogue/fragments.cuh.
//
//   masked                 the score of a place that its row does not see
//   weigh(scores)          turns them into weights, in place
//   rescale(half)          by which the sums over the earlier blocks must then be multiplied, if it `rescales`
//   finish(), finished(sum, half)
#pragma once
#include "common/numbers.cuh"

namespace tilemm {

struct PlainWeights {
  static constexpr bool rescales = false;
  static TM_DEVICE float masked() { return 0; }

  template <int Count>
  TM_DEVICE void weigh(float (&)[Count]) {}
  TM_DEVICE float rescale(int) const { return 1; }
  TM_DEVICE void finish() {}
  TM_DEVICE float finished(float sum, int) const { return sum; }
};

// A softmax whose maximum is the largest score so far. A row that sees nothing gives NaN, or with `ZerosIfBlind` zeros.
template <bool ZerosIfBlind>
class SoftmaxWeights {
 public:
  static constexpr bool rescales = true;
  static TM_DEVICE float masked() { return bit_cast<float>(0xff800000u); }

  template <int Count>
  TM_DEVICE void weigh(float (&scores)[Count]) {
    float largest[2] = {largest_[0], largest_[1]}, shifts[2];
#pragma unroll
    for (int i = 0; i < Count; ++i) largest[i / 2 % 2] = ptx::max_nan(largest[i / 2 % 2], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (u32 gap = 1; gap < 4; gap *= 2) largest[half] = ptx::max_nan(largest[half], in_quad(largest[half], gap));
      shifts[half] = largest[half] == masked() ? 0 : largest[half];
      rescales_[half] = exp_of(largest_[half] - shifts[half]);
      largest_[half] = largest[half];
      totals_[half] *= rescales_[half];
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) totals_[i / 2 % 2] += scores[i] = exp_of(scores[i] - shifts[i / 2 % 2]);
  }

  TM_DEVICE float rescale(int half) const { return rescales_[half]; }

  TM_DEVICE void finish() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (u32 gap = 1; gap < 4; gap *= 2) totals_[half] += in_quad(totals_[half], gap);
      rescales_[half] = ZerosIfBlind && largest_[half] == masked() ? 0 : ptx::reciprocal_approx(totals_[half]);
    }
  }

  TM_DEVICE float finished(float sum, int half) const { return sum * rescales_[half]; }

 private:
  // It subtracts before it scales. One fma would be quicker, but is far off where the scores are large.
  static TM_DEVICE float exp_of(float x) { return ptx::exp2_approx(x * 1.4426950408889634f); }
  static TM_DEVICE float in_quad(float own, u32 gap) { return shuffle_words(own, ptx::lane_index() ^ gap); }

  float largest_[2] = {masked(), masked()}, totals_[2] = {0, 0}, rescales_[2];
};

}  // namespace tilemm
