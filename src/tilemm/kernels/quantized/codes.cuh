// The small number types of quantised operands, and how an operand combines them. ir/codes.py names each.
//
// A type has its `bits`, and the `value` of a code that lies in the low bits of a word, whatever the others hold.
#pragma once
#include "common/numbers.cuh"

namespace tilemm {

// 2^23 + code is a float whose low bits are the code, which spares the slow conversion from an integer.
template <int Bits, int Zero, bool Signed>
struct Integer {
  static constexpr int bits = Bits, zero = Zero;

  static TM_DEVICE float value(u32 code) {
    constexpr u32 kSign = Signed ? 1 << (Bits - 1) : 0;
    return bit_cast<float>((code & ((1 << Bits) - 1)) ^ (0x4b000000 | kSign)) - (0x1p23f + kSign + Zero);
  }
};

// Any 4-bit type, by the bit patterns of its 16 values.
template <u32... Patterns>
struct Levels {
  static constexpr int bits = 4;

  static TM_DEVICE float value(u32 code) {
    u32 found = 0, number = 0;
    ((found = code % 16 == number++ ? Patterns : found), ...);
    return bit_cast<float>(found);
  }
};

template <class T>
struct Float {
  static constexpr int bits = 8 * sizeof(T);

  static TM_DEVICE float value(u32 code) {
    if constexpr (is_same<T, float>) return bit_cast<float>(code);
    else if constexpr (is_same<T, e4m3> && TM_ARCH >= 89) return widen(ptx::widen_e4m3_pair(u16(code)).at[0]);
    else return widen(T{decltype(T::bits)(code)});
  }
};

// Its ends are 2^-127 and NaN, where a float with that exponent would be 0 and infinity.
struct PowerOfTwo {
  static constexpr int bits = 8;

  static TM_DEVICE float value(u32 code) { return bit_cast<float>(code % 256 << 23 | u32((code + 1) % 256 < 2) << 22); }
};

// The scales, the zeros or the row scales: a code for each block of `Rows` x `Depth`, where 0 is a whole axis.
// Each row of them starts on a multiple of `Alignment` bytes.
template <class PartCode, u32 Rows, u32 Depth, int Alignment>
struct Part {
  using Code = PartCode;
  static constexpr bool exists = true;
  static constexpr u32 block_rows = Rows, block_depth = Depth;
  static constexpr int size = ceil_div(Code::bits, 8), alignment = Alignment;
};

struct NoPart : Part<Float<float>, 0, 0, 4> { static constexpr bool exists = false; };

// An element is (value - zero) * (scale * row_scale) in float32, rounded to `Rounded` and then to the product's type.
template <class OwnCode, class OwnRounded, class OwnScales, class OwnZeros, class OwnRowScales>
struct Coding {
  using Code = OwnCode;
  using Rounded = OwnRounded;
  using Scales = OwnScales;
  using Zeros = OwnZeros;
  using RowScales = OwnRowScales;
};

// Two elements in the product's type, as a fragment's register holds them.
template <class T, class Rounded>
TM_DEVICE u32 rounded_pair(float low, float high) {
  const Pair<Rounded> pair = convert_pair<Rounded>(low, high);
  if constexpr (is_same<T, Rounded>) return bit_cast<u32>(pair);
  else return bit_cast<u32>(convert_pair<T>(widen(pair.at[0]), widen(pair.at[1])));
}

}  // namespace tilemm
