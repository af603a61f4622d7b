// Conversions between number types, each rounding once, and the helpers that the op table's CUDA text uses.
// ir/rounding.py follows the same rules on the host.
#pragma once
#include "ptx.cuh"

namespace tilemm {

using ptx::bit_cast;

template <class T> constexpr bool is_float = is_same<T, float> || is_same<T, double>;
template <class T> constexpr bool is_float16 = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_float8 = is_same<T, e4m3> || is_same<T, e5m2>;

// Signed overflow is undefined in C++, so integers wrap by computing in this type.
template <class T> using Unsigned = Choose<sizeof(T) == 8, u64, u32>;

// A value in the type that it is computed in. Always exact.
template <class T> TM_DEVICE T widen(T value) { return value; }
TM_DEVICE float widen(f16 value) { return ptx::f16_to_float(value); }
TM_DEVICE float widen(bf16 value) { return bit_cast<float>(u32(value.bits) << 16); }
TM_DEVICE float widen(e5m2 value) { return widen(f16{u16(value.bits << 8)}); }
TM_DEVICE float widen(e4m3 value) {
  const u32 magnitude = value.bits & 0x7f;
  const u32 as_f16 = magnitude == 0x7f ? 0x7e00 : magnitude << 7;  // the right digits, 2^8 too small
  return widen(f16{u16((value.bits & 0x80) << 8 | as_f16)}) * 256.0f;
}

// Rounds to odd, after which rounding to a shorter float is as good as rounding once.
template <class T>
TM_DEVICE float to_float_odd(T value) {
  if constexpr (is_same<T, float> || sizeof(T) < 4) {
    return float(value);
  } else {
    if constexpr (!is_float<T> && sizeof(T) == 8) {
      // Low bits that a double cannot hold become one sticky bit that it can.
      if (fabs(double(value)) >= 0x1p53 && (value & 0xfff)) value = T((u64(value) & ~0xfffull) | 0x800);
    }
    const double exact = double(value);
    const float nearest = float(exact);
    if (double(nearest) == exact || exact != exact) return nearest;
    return bit_cast<float>((bit_cast<u32>(nearest) - (fabs(double(nearest)) > fabs(exact))) | 1);
  }
}

// Drops the low bits of a float's pattern, rounding to nearest even. A carry lands in the exponent.
template <int Dropped>
TM_DEVICE u32 round_off_bits(u32 bits) { return (bits + (1u << (Dropped - 1)) - 1 + (bits >> Dropped & 1)) >> Dropped; }

TM_DEVICE float round_to_tf32(float value) {
  return bit_cast<float>(value != value ? 0x7fffe000 : round_off_bits<13>(bit_cast<u32>(value)) << 13);
}

// A row that is split into halves is first divided by 2 to this power, which brings its amax into [2^14, 2^15).
TM_DEVICE int split_exponent(float amax) { return int(bit_cast<u32>(amax) >> 23) - 127 - 14; }

// In two factors, since the power can be out of range where the result is not.
TM_DEVICE float times_power_of_2(float value, int exponent) {
  const int half = larger(exponent, -252) >> 1, rest = larger(exponent, -252) - half;
  return value * bit_cast<float>((half + 127) << 23) * bit_cast<float>((rest + 127) << 23);
}

TM_DEVICE float unscale(float sum, float row_amax, float column_amax) {
  return times_power_of_2(sum, split_exponent(row_amax) + split_exponent(column_amax));
}

template <int MantissaBits, int Bias>
TM_DEVICE u8 round_to_float8(float value, float largest) {
  const u32 sign = bit_cast<u32>(value) >> 31 << 7;
  if (value != value) return u8(sign | 0x7f);
  const float size = smaller(fabs(value), largest);
  if (size < 1.0f / (1 << (Bias - 1))) return u8(sign | u32(rint(size * (1 << (Bias - 1 + MantissaBits)))));
  return u8(sign | (round_off_bits<23 - MantissaBits>(bit_cast<u32>(size)) - ((127 - Bias) << MantissaBits)));
}

// The ends of a compute type's range. For floats they are the infinities.
template <class T>
TM_DEVICE T highest() {
  if constexpr (is_float<T>) return bit_cast<float>(0x7f800000u);
  else return T(~0ull >> (64 - 8 * sizeof(T) + (T(-1) < T(0))));
}

template <class T>
TM_DEVICE T lowest() {
  if constexpr (is_float<T>) return -highest<T>();
  else return T(-1) < T(0) ? T(-highest<T>() - 1) : T(0);
}

// The power of two at or below |x|, but at least the smallest normal number. For infinity and NaN it is 1.
template <class T>
TM_DEVICE T binade(T x) {
  const Unsigned<T> mask = bit_cast<Unsigned<T>>(highest<T>()), exponent = bit_cast<Unsigned<T>>(x) & mask;
  return exponent == mask ? T(1) : bit_cast<T>(exponent ? exponent : mask & (0 - mask));
}

template <class To, class From>
TM_DEVICE To truncate_saturating(From value) {
  if constexpr (is_same<From, float> && sizeof(To) == 1) return ptx::truncate_to_byte<To>(value);
  if (value != value) return 0;
  return value >= From(highest<To>()) ? highest<To>() : value <= From(lowest<To>()) ? lowest<To>() : To(value);
}

// From a compute type to any type. Floats saturate on their way to float8 and to integers.
template <class To, class From>
TM_DEVICE To convert(From value) {
  if constexpr (is_float16<To> || is_float8<To>) {
    const float x = to_float_odd(value);
    if constexpr (is_same<To, f16>) return ptx::float_to_f16(x);
    else if constexpr (is_same<To, bf16>) return {u16(x != x ? 0x7fff : round_off_bits<16>(bit_cast<u32>(x)))};
    else if constexpr (is_same<To, e4m3>) return {round_to_float8<3, 7>(x, 448.0f)};
    else return {round_to_float8<2, 15>(x, 57344.0f)};
  } else if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) {
    return truncate_saturating<To>(value);
  } else {
    return To(value);
  }
}

template <class To, class From>
TM_DEVICE Pair<To> convert_pair(From first, From second) {
  if constexpr ((is_float16<To> && TM_ARCH >= 80) || (is_float8<To> && TM_ARCH >= 89))
    return ptx::round_pair<To>(to_float_odd(first), to_float_odd(second));
  else return {{convert<To>(first), convert<To>(second)}};
}

template <class T>
TM_DEVICE T add_wrapping(T a, T b) {
  if constexpr (is_float<T>) return a + b;
  else return T(Unsigned<T>(a) + Unsigned<T>(b));
}

// Kernels are compiled without contraction, so that a result does not depend on the kernel that made it.
template <class T>
TM_DEVICE T multiply_add(T a, T b, T sum) {
  if constexpr (is_float<T>) return fma(a, b, sum);
  else return T(Unsigned<T>(a) * Unsigned<T>(b) + Unsigned<T>(sum));
}

template <class T>
TM_DEVICE T max_or_nan(T a, T b) {
  if constexpr (is_same<T, float> && TM_ARCH >= 80) return ptx::max_nan(a, b);
  else return a > b || a != a ? a : b;
}

template <class T>
TM_DEVICE T min_or_nan(T a, T b) {
  if constexpr (is_same<T, float> && TM_ARCH >= 80) return ptx::min_nan(a, b);
  else return a < b || a != a ? a : b;
}

// 1 / (1 + exp(-x)), in a form that cannot overflow.
template <class T>
TM_DEVICE T logistic(T x) {
  const T decay = exp(-fabs(x));
  return (x < 0 ? decay : T(1)) / (1 + decay);
}

// 1 / (1 + 2^x). An overflow gives the right limit, 0.
TM_DEVICE float logistic_base2_approx(float x) { return ptx::reciprocal_approx(1.0f + ptx::exp2_approx(x)); }

// Takes any value from another lane, word by word.
template <class T>
TM_DEVICE T shuffle_words(T value, u32 from_lane) {
  struct Words { u32 at[sizeof(T) / 4]; };
  Words words = bit_cast<Words>(value);
#pragma unroll
  for (u32& word : words.at) word = ptx::shuffle(word, from_lane);
  return bit_cast<T>(words);
}

// Coefficients come lowest first.
template <class... Higher>
TM_DEVICE float polynomial(float x, float first, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) return first;
  else return fma(polynomial(x, higher...), x, first);
}

// The normal distribution's mass beyond t, for t >= 0. The polynomial is a minimax fit of its log2 on [0, 13.5].
// Beyond that it keeps falling, and the mass is below the normal range.
TM_DEVICE float normal_tail_approx(float t) {
  return ptx::exp2_approx(polynomial(t, -0.999997838f, -1.15119727f, -0.458609906f, -0.0538788944f, 0.00854921519f,
                                     -0.00097719351f, 7.59483278e-05f, -3.7510154e-06f, 1.05005468e-07f,
                                     -1.25631671e-09f));
}

}  // namespace tilemm
