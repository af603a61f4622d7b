// Rung 3 with the user's maths as its inner step: distances, min-plus and their like.
#pragma once
#include "simt/register.cuh"

namespace tilemm {

enum class Start { zero, lowest, highest };

// `Step` is generated as an epilogue is. Its two products are the operands' elements, and its row is the result so far.
template <class Step, Start From>
struct Pairing {
  using T = typename Step::Accumulator;
  static constexpr bool ignores_zeros = false;

  static TM_DEVICE T start() { return From == Start::zero ? T(0) : From == Start::lowest ? lowest<T>() : highest<T>(); }
  static TM_DEVICE T step(T a, T b, T so_far) { return Step{}.apply({{a, b}}, {so_far}, {}, {}).result0; }
};

}  // namespace tilemm
