// Writes a quantised operand out, for a kernel that cannot decode it, or for a product with so many rows that decoding
// it in each tile would cost more. A thread takes eight neighbours, which share their scale, in several rows.
#pragma once
#include "common/tile_order.cuh"
#include "quantized/parts.cuh"

namespace tilemm {

template <class Cfg>
struct Expand {
  using T = typename Cfg::Element;
  using Coding = typename Cfg::CodingA;
  using Code = typename Coding::Code;
  using Run = Vector<u32, Code::bits / 4>;
  static constexpr int kWarps = Cfg::threads / kWarpSize, kRounds = Cfg::block_m / kWarps;
  static_assert(Cfg::block_n == kWarpSize * 8);

  struct Params { TM_FIELDS(ExpandParams); };

  template <class Form>
  static TM_DEVICE float part_at(const Params& p, const PartParams& part, Batch batch, u32 row, u32 k, float absent) {
    using Held = Choose<Form::size == 1, u8, Choose<Form::size == 2, u16, u32>>;
    if constexpr (!Form::exists) return absent;
    const u8* at = p.coding.template row_of<Form>(part, batch, row);
    if constexpr (Form::block_depth > 0) at += k / Form::block_depth * part.firsts.strides.column;
    return Form::Code::value(ptx::load_global(reinterpret_cast<const Held*>(at)));
  }

  static TM_DEVICE void run(const Params& p) {
    const Tile tile = begin_block(p.order);
    const u32 first_row = tile.row + ptx::thread_index() / kWarpSize, own_k = tile.column + 8 * ptx::lane_index();
    const u32 k = smaller(own_k, (p.sizes.n - 1) / 8 * 8);  // all lanes stay, for the shuffles
    const float level = Code::value(ptx::lane_index());

    Run runs[kRounds];
    float scales[kRounds], zeros[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const u32 row = smaller(first_row + round * kWarps, p.sizes.m - 1);
      runs[round] = ptx::load_global(reinterpret_cast<const Run*>(p.codes.at(tile.batch, row, 0)) + k / 8);
      scales[round] = part_at<typename Coding::Scales>(p, p.coding.scales, tile.batch, row, k, 1) *
                      part_at<typename Coding::RowScales>(p, p.coding.row_scales, tile.batch, row, k, 1);
      zeros[round] = part_at<typename Coding::Zeros>(p, p.coding.zeros, tile.batch, row, k, 0);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto element = [&](int i) {
        const u32 code = runs[round].at[i * Code::bits / 32] >> i * Code::bits % 32;
        const float value = Cfg::has_levels ? shuffle_words(level, code) : Code::value(code);
        return (value - zeros[round]) * scales[round];
      };
      Vector128 vector;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = element(2 * i), high = element(2 * i + 1);
        vector.at[i] = rounded_pair<T, typename Coding::Rounded>(low, high);
      }
      if (const u32 row = first_row + round * kWarps; row < p.sizes.m && own_k == k)
        ptx::store_global(reinterpret_cast<Vector128*>(p.copy.at(tile.batch, row, k)), vector);
    }
  }
};

}  // namespace tilemm
