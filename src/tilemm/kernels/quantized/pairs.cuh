// The ways from two neighbouring codes to one register of a fragment. All give the same bits.
//
// A 4-bit way is made by each lane for its byte of every word. It gives their `values` in float32, or else
// both `scaled` at once, in a 16-bit type.
#pragma once
#include "quantized/codes.cuh"

namespace tilemm {

constexpr u32 kSigns = 0x80008000;  // as two floats, -0: adding that changes no product

// The lane's byte goes to both halves of a word, and a mask leaves one code in each. Read as floats, they are linear
// in the codes, so an fma gives each code less its zero, exactly. One fma with the scale folded in would round twice.
//
// In float16 they lie in the low bits of 2^10. bfloat16 has one bit too few for the high code, which is a subnormal
// there: it comes out a quarter of its size, and its scale makes up for that.
template <class Short>
class ByArithmetic {
  static constexpr bool kHalf = is_same<Short, f16>;
  static constexpr u32 kBases = kHalf ? 0x64006400 : 0x00004300;
  static constexpr u32 kFactors = kHalf ? 0x2c003c00 : 0x7f003f80;  // 1, and 2^-4 or 2^127

 public:
  // The shuffles keep these in registers. The assembler would make each again for every use.
  TM_DEVICE explicit ByArithmetic(const u8*)
      : selector_(ptx::shuffle(0x4040 + ptx::lane_index() % 4 * 0x0101, ptx::lane_index())),
        factors_(ptx::shuffle(kFactors + ptx::lane_index(), 0)) {}

  TM_DEVICE u32 scaled(u32 word, u32 zero, u32 scales) const {
    const u32 offsets = kHalf ? zero * 0x100001 + 0xd400e400 : bit_cast<u32>(-0.25f * zero) + zero + 0xc300;
    if constexpr (!kHalf) scales = ptx::fma_pair<Short>(scales, 0x40803f80, kSigns);  // by 1 and 4
    const u32 codes = ptx::and_or(ptx::choose_bytes(word, 0, selector_), 0x00f0000f, kBases);
    return ptx::fma_pair<Short>(ptx::fma_pair<Short>(codes, factors_, offsets), scales, kSigns);
  }

 private:
  const u32 selector_, factors_;
};

// A table in shared memory has both values for each byte. Its lines repeat an entry, so that lanes share no bank.
template <class Code, class Entry, int LineBytes>
class ByTable {
 public:
  TM_DEVICE explicit ByTable(const u8* table)
      : table_(table), factor_(LineBytes << ptx::lane_index() % 4 * 8),
        own_(ptx::lane_index() * sizeof(Pair<Entry>) % LineBytes) {}

  // By the block's first `Threads` threads. A barrier must follow.
  template <int Threads>
  static TM_DEVICE void fill(u8* table) {
    constexpr int kVectors = LineBytes / sizeof(Vector128), kCopies = sizeof(Vector128) / sizeof(Pair<Entry>);
    const float own = Code::value(ptx::lane_index());
#pragma unroll 4
    for (u32 i = ptx::thread_index(); i < 256 * kVectors; i += Threads) {
      const u32 byte = i / kVectors;
      const Pair<Entry> entry = convert_pair<Entry>(shuffle_words(own, byte % 16), shuffle_words(own, byte / 16));
      Vector<Pair<Entry>, kCopies> copies;
#pragma unroll
      for (Pair<Entry>& copy : copies.at) copy = entry;
      ptx::store_shared(reinterpret_cast<Vector128*>(table) + i, bit_cast<Vector128>(copies));
    }
  }

  TM_DEVICE Pair<Entry> values(u32 word) const {
    return ptx::load_shared(reinterpret_cast<const Pair<Entry>*>(table_ + ptx::dot_bytes(word, factor_, own_)));
  }

  TM_DEVICE u32 scaled(u32 word, u32, u32 scales) const {
    return ptx::fma_pair<Entry>(bit_cast<u32>(values(word)), scales, kSigns);
  }

 private:
  const u8* const table_;
  const u32 factor_, own_;
};

// For 8-bit codes, of which a lane has two in every eight.
template <class Code>
class ByConversion {
 public:
  TM_DEVICE explicit ByConversion(const u8*) : selector_(0x10 + ptx::lane_index() % 4 * 0x22) {}

  TM_DEVICE Pair<float> values(u32 first_word, u32 second_word) const {
    const u32 both = ptx::choose_bytes(first_word, second_word, selector_);
    if constexpr (is_same<Code, Float<e4m3>> && TM_ARCH >= 89) {
      const Pair<f16> halves = ptx::widen_e4m3_pair(u16(both));
      return {{widen(halves.at[0]), widen(halves.at[1])}};
    } else {
      return {{Code::value(both), Code::value(both >> 8)}};
    }
  }

 private:
  const u32 selector_;
};

}  // namespace tilemm
