// Conversions and special-function instructions. exp, erf and the like are the compiler's own.
#pragma once

namespace tilemm::ptx {

// Makes the compiler have the value at this point: what computes it stays above, and what uses it below.
TM_DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TM_DEVICE void pin_register(i32& value) { asm volatile("" : "+r"(value)::"memory"); }
TM_DEVICE void pin_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Each of the selector's low four digits names one of the eight bytes.
TM_DEVICE u32 choose_bytes(u32 low, u32 high, u32 selector) {
  u32 chosen;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(low), "r"(high), "r"(selector));
  return chosen;
}

// One instruction, where the compiler would take one for each constant.
TM_DEVICE u32 and_or(u32 value, u32 mask, u32 set) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(set));
  return result;
}

// `sum` plus the products of the four pairs of unsigned bytes.
TM_DEVICE u32 dot_bytes(u32 a, u32 b, u32 sum) {
  u32 result;
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum));
  return result;
}

// a b + c on two 16-bit floats at once, with subnormals. bfloat16 from sm_80.
template <class T>
TM_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (is_same<T, f16>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// From sm_89.
TM_DEVICE Pair<f16> widen_e4m3_pair(u16 both) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(both));
  return bit_cast<Pair<f16>>(halves);
}

TM_DEVICE float f16_to_float(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

TM_DEVICE f16 float_to_f16(float value) {
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
}

// Rounds two floats in one instruction: to 16 bits from sm_80, and to 8 bits, saturating, from sm_89.
template <class T>
TM_DEVICE Pair<T> round_pair(float low, float high) {
  Choose<sizeof(T) == 2, u32, u16> packed;
#define TM_ROUND(Type, name, constraint) \
  if constexpr (is_same<T, Type>) asm("cvt.rn." name ".f32 %0, %1, %2;" : constraint(packed) : "f"(high), "f"(low));
  TM_ROUND(f16, "f16x2", "=r")
  TM_ROUND(bf16, "bf16x2", "=r")
  TM_ROUND(e4m3, "satfinite.e4m3x2", "=h")
  TM_ROUND(e5m2, "satfinite.e5m2x2", "=h")
#undef TM_ROUND
  return bit_cast<Pair<T>>(packed);
}

// Toward zero, and saturating. NaN gives 0.
template <class T>
TM_DEVICE T truncate_to_byte(float value) {
  i32 whole;
  if constexpr (is_same<T, i8>) asm("cvt.rzi.s8.f32 %0, %1;" : "=r"(whole) : "f"(value));
  else asm("cvt.rzi.u8.f32 %0, %1;" : "=r"(whole) : "f"(value));
  return T(whole);
}

// Unlike fmaxf and fminf, these give NaN if either argument is. From sm_80.
TM_DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

TM_DEVICE float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Within 2 ulp. Subnormal results become zero.
TM_DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp. Subnormal results become zero.
TM_DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-23, relative.
TM_DEVICE float sqrt_approx(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace tilemm::ptx
