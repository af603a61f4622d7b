// The ways from two neighbouring codes to one register of a fragment. All give the same bits.
//
// A 4-bit way is made by each lane for its byte of every word. It has `values`, in float32, and perhaps `short_values`
// in a 16-bit type, where one instruction then scales both.
#pragma once
#include "quantized/codes.cuh"

namespace tilemm {

// A code in the low bits of the float 2^7 or 2^10 is an integer there. Subtracting its zero first is exact, which one
// fma with the scale would not be.
template <class Short>
class ByArithmetic {
  static constexpr bool kHalf = is_same<Short, f16>;
  static constexpr u32 kBases = kHalf ? 0x64006400 : 0x43004300, kOnes = kHalf ? 0x3c003c00 : 0x3f803f80;

 public:
  TM_DEVICE explicit ByArithmetic(const u8*) : selector_(0x4440 + ptx::lane_index() % 4) {}

  TM_DEVICE u32 short_values(u32 word, u32 zero) const {
    const u32 spread = ptx::choose_bytes(word, 0, selector_) * 0x1001;
    return ptx::fma_pair<Short>(ptx::and_or(spread, 0x000f000f, kBases), kOnes, zero * 0x10001 + (kBases | 0x80008000));
  }

 private:
  const u32 selector_;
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

  TM_DEVICE u32 short_values(u32 word, u32) const { return bit_cast<u32>(values(word)); }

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
