// The number formats of the tensor cores, worked out from their definitions and not as the kernels do it.
#include "state.h"

namespace tilemm::emu {

struct Format { int exponent_bits, mantissa_bits, unused_bits; };

static Format format_of(Type type) {
  constexpr Format floats[] = {{5, 10, 0}, {8, 7, 0}, {8, 10, 13}, {4, 3, 0}, {5, 2, 0}};
  return floats[int(type)];
}

static int size_of(Type type) { return type == Type::f64 ? 8 : type == Type::tf32 ? 4 : type <= Type::bf16 ? 2 : 1; }

static double power_of_2(int exponent) {
  const u64 bits = u64(exponent + 1023) << 52;
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

double decode(u64 bits, Type type) {
  if (type == Type::i8) return i8(bits);
  if (type == Type::u8) return u8(bits);
  if (double value; type == Type::f64) return memcpy(&value, &bits, sizeof value), value;
  const auto [exponent_bits, mantissa_bits, unused_bits] = format_of(type);
  bits >>= unused_bits;
  const int top = (1 << exponent_bits) - 1, one = 1 << mantissa_bits;
  const int exponent = bits >> mantissa_bits & top, mantissa = bits & one - 1;
  const double sign = bits >> (mantissa_bits + exponent_bits) & 1 ? -1 : 1;
  if (exponent == top && type != Type::e4m3) return mantissa ? NAN : sign * INFINITY;
  if (exponent == top && mantissa == one - 1) return NAN;  // e4m3 has no infinity
  return sign * (exponent ? one + mantissa : mantissa) * power_of_2(std::max(exponent, 1) - top / 2 - mantissa_bits);
}

u32 encode(float value, Type type) {
  const auto [exponent_bits, mantissa_bits, unused_bits] = format_of(type);
  const int top = (1 << exponent_bits) - 1, lowest = 1 - top / 2;
  const u32 sign_bit = 1 << (exponent_bits + mantissa_bits), infinity = top << mantissa_bits;
  if (value != value) return sign_bit - 1 << unused_bits;
  const double size = std::min<double>(std::fabs(value), 0x1p128);
  const int exponent = size ? std::max(std::ilogb(size), lowest) : lowest;
  const u32 code = (exponent - lowest << mantissa_bits) + u32(std::rint(size * power_of_2(mantissa_bits - exponent)));
  const u32 largest = type == Type::e4m3 ? sign_bit - 2 : type == Type::e5m2 ? infinity - 1 : infinity;
  return (std::signbit(value) * sign_bit | std::min(code, largest)) << unused_bits;
}

}  // namespace tilemm::emu
