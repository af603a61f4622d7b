// Turns a stage's codes into fragments of A, in registers. Only A can come from registers in wgmma, so a quantised
// operand is always A.
//
// The codes stay in their plain order. All four lanes of a quad read the same vector of a row, which costs shared
// memory little, and each keeps its own bytes. Every element gets exactly the bits that dequantising gives it.
#pragma once
#include "common/swizzle.cuh"
#include "quantized/pairs.cuh"
#include "quantized/parts.cuh"

namespace tilemm {

enum class Way { arithmetic, short_table, table, conversion };

// For a warp that has `Strips` strips of 16 rows, one below the other.
template <class Cfg, int Strips>
class Decoder {
  using Coding = typename Cfg::CodingA;
  using Code = typename Coding::Code;
  using Rounded = typename Coding::Rounded;
  using T = typename Cfg::A;
  static constexpr bool kIsShort = Cfg::way == Way::arithmetic || Cfg::way == Way::short_table;
  static constexpr int kStepsAVector = 8 / Code::bits, kVectors = Cfg::block_k / 16 / kStepsAVector;
  static constexpr int kAhead = Cfg::vectors_ahead;  // of a row's, that are loaded before they are needed

 public:
  using Codes = SwizzledTile<u8, Cfg::block_m, Cfg::block_k * Code::bits / 8>;
  using Parts = PartTiles<Coding, Cfg::block_m, Cfg::block_k>;
  using Table = ByTable<Code, Choose<kIsShort, Rounded, float>, Cfg::table_bytes / 256>;

  // `row` is the warp's first in the tile.
  TM_DEVICE Decoder(const CodingParams& params, Batch batch, u32 tile_row, u32 row, const u8* table)
      : pairs_(table), row_(row + ptx::lane_index() / 4) {
#pragma unroll
    for (int i = 0; i < 2 * Strips; ++i) {
      const u32 own = tile_row + row_ + 8 * i;
      rows_[i].scales_excess = Parts::Scales::excess(params.row_of<typename Coding::Scales>(params.scales, batch, own));
      rows_[i].zeros_excess = Parts::Zeros::excess(params.row_of<typename Coding::Zeros>(params.zeros, batch, own));
    }
  }

  // Before the steps of the k-block that starts at `k`.
  TM_DEVICE void enter(const u8* codes, const u8* parts, u32 k) {
    codes_ = codes;
#pragma unroll
    for (int i = 0; i < 2 * Strips; ++i) {
      Row& row = rows_[i];
#pragma unroll
      for (int vector = 0; vector < kAhead; ++vector) load(i, vector);
      row.scales = Parts::Scales::read(parts, row_ + 8 * i, row.scales_excess, k);
      if constexpr (Coding::Zeros::exists)
        row.zeros = Parts::Zeros::read(parts + Parts::zeros_at, row_ + 8 * i, row.zeros_excess, k);
      if constexpr (Coding::RowScales::exists)
        row.row_scales = Parts::RowScales::read(parts + Parts::row_scales_at, row_ + 8 * i, 0, k);
    }
  }

  // The steps must come in their order.
  TM_DEVICE void decode(u32 (&fragment)[4], int strip, int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Row& row = rows_[2 * strip + half];
#pragma unroll
      for (int i = 0; i < 2; ++i) fragment[2 * i + half] = pair_of(row, 16 * step + 8 * i);
      if ((step + 1) % kStepsAVector == 0) load(2 * strip + half, step / kStepsAVector + kAhead);
    }
  }

 private:
  struct Row {
    Vector128 codes[kAhead];
    typename Parts::Scales::Held scales;
    typename Parts::Zeros::Held zeros;
    typename Parts::RowScales::Held row_scales;
    u32 scales_excess, zeros_excess;
  };

  TM_DEVICE void load(int row, int vector) {
    if (vector >= kVectors) return;
    const u32 offset = Codes::offset(row_, vector * sizeof(Vector128)) + row * 8 * Codes::line_bytes;
    rows_[row].codes[vector % kAhead] = ptx::load_shared(reinterpret_cast<const Vector128*>(codes_ + offset));
  }

  // The lane's two of the eight elements from `k` on. The compiler does what they share with others only once.
  TM_DEVICE u32 pair_of(const Row& row, int k) const {
    const u32* const words = &row.codes[k * Code::bits / 128 % kAhead].at[k * Code::bits / 32 % 4];
    if constexpr (kIsShort) {
      u32 zero = 0;
      if constexpr (Coding::Zeros::exists) zero = row.zeros.code(k) % 256;
      else if constexpr (Cfg::way == Way::arithmetic) zero = Code::zero;
      const u32 scale = is_same<typename Coding::Scales::Code, PowerOfTwo>
                            ? ptx::choose_bytes(bit_cast<u32>(row.scales.value(k)), 0, 0x3232)
                            : ptx::choose_bytes(row.scales.code(k), 0, 0x1010);
      const u32 scaled = pairs_.scaled(words[0], zero, scale);
      const auto pair = bit_cast<Pair<Rounded>>(scaled);
      return is_same<T, Rounded> ? scaled : rounded_pair<T, T>(widen(pair.at[0]), widen(pair.at[1]));
    } else {
      Pair<float> values;
      if constexpr (Code::bits == 4) values = pairs_.values(words[0]);
      else values = pairs_.values(words[0], words[1]);
      float scale = row.scales.value(k);
      if constexpr (Coding::RowScales::exists) scale *= row.row_scales.value(k);
      if constexpr (Coding::Zeros::exists)
        for (float& value : values.at) value -= row.zeros.value(k);
      return rounded_pair<T, Rounded>(values.at[0] * scale, values.at[1] * scale);
    }
  }

  using Pairs = Choose<Cfg::way == Way::arithmetic, ByArithmetic<Rounded>,
                       Choose<Cfg::way == Way::conversion, ByConversion<Code>, Table>>;
  const Pairs pairs_;
  const u32 row_;  // the lane's first
  const u8* codes_;
  Row rows_[2 * Strips];
};

}  // namespace tilemm
