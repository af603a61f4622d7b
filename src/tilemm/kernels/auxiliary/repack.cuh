// Rewrites an operand with any strides as K-major rows of what the tensor cores read.
//
// A thread takes a patch of a few rows, and of as many k as fill a vector of the copy. Whichever way the operand lies,
// a warp then reads and writes whole sectors, so transposing needs no shared memory.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

enum class Form {
  same,    // the same values, perhaps in a wider type
  tf32,    // rounded
  halves,  // these two are as in methods.cuh
  bytes,
};

// The axis along which the operand is in whole, aligned vectors.
enum class Along { k, rows, neither };

template <class Cfg>
struct Repack {
  using From = typename Cfg::From;
  using To = typename Cfg::To;
  static constexpr int kRows = Cfg::patch_rows, kRun = sizeof(Vector128) / sizeof(To);
  static constexpr int kPlanes = Cfg::form == Form::halves ? 2 : Cfg::form == Form::bytes ? sizeof(From) : 1;
  static constexpr u32 kHalfLine = 32;
  using Patch = From[kRows][kRun];

  struct Params { TM_FIELDS(RepackParams); };

  static TM_DEVICE void load(Patch& patch, const Params& p, Batch batch, u32 row, u32 k) {
    const bool inside = row + kRows <= p.sizes.m && k + kRun <= p.sizes.n;
    if (Cfg::along == Along::k && inside) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const auto run = ptx::load_global(reinterpret_cast<const Vector<From, kRun>*>(p.source.at(batch, row + i, k)));
#pragma unroll
        for (int j = 0; j < kRun; ++j) patch[i][j] = run.at[j];
      }
    } else if (Cfg::along == Along::rows && inside) {
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const auto run = ptx::load_global(reinterpret_cast<const Vector<From, kRows>*>(p.source.at(batch, row, k + j)));
#pragma unroll
        for (int i = 0; i < kRows; ++i) patch[i][j] = run.at[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const From* next = p.source.at(batch, smaller(row + i, p.sizes.m - 1), k);
#pragma unroll
        for (int j = 0; j < kRun; ++j, next += p.source.strides.column)
          patch[i][j] = k + j < p.sizes.n ? ptx::load_global(next) : From{};
      }
    }
  }

  // An infinity goes into the low half, with its sign in the high one. It then meets only the other operand's
  // high half, and so gives the infinity or the NaN that it should.
  static TM_DEVICE f16 half_of(float scaled, int plane) {
    if (fabs(scaled) == highest<float>()) return convert<f16>(plane ? scaled : copysign(1.0f, scaled));
    const f16 high = convert<f16>(scaled);
    return plane ? convert<f16>(scaled - widen(high)) : high;
  }

  static TM_DEVICE To piece(From value, int plane, int exponent) {
    if constexpr (Cfg::form == Form::halves) return half_of(times_power_of_2(value, -exponent), plane);
    else if constexpr (Cfg::form == Form::bytes) return To(value >> 8 * plane);
    else if constexpr (Cfg::form == Form::tf32) return round_to_tf32(value);
    else if constexpr (is_same<From, To>) return value;
    else return convert<To>(widen(value));
  }

  static TM_DEVICE void run(const Params& p) {
    const Tile tile = begin_block(p.order);
    const u32 row = tile.row + ptx::thread_index() / Cfg::threads_along_k * kRows;
    const u32 k = tile.column + ptx::thread_index() % Cfg::threads_along_k * kRun;
    if (row >= p.sizes.m || k >= p.padded_k) return;
    Patch patch;
    load(patch, p, tile.batch, row, k);

    constexpr bool halves = Cfg::form == Form::halves;
    const u32 first = halves ? k + k / kHalfLine * kHalfLine : k, plane_gap = halves ? kHalfLine : p.padded_k;
    int exponents[kRows] = {};
#pragma unroll
    for (int i = 0; i < kRows * halves; ++i)
      exponents[i] = split_exponent(p.amax.load(tile.batch, smaller(row + i, p.sizes.m - 1), 0));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (row + i >= p.sizes.m) break;
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        Vector<To, kRun> pieces;
#pragma unroll
        for (int j = 0; j < kRun; ++j) pieces.at[j] = piece(patch[i][j], plane, exponents[i]);
        To* to = p.copy.at(tile.batch, row + i, 0) + first + plane * plane_gap;
        ptx::store_global(reinterpret_cast<Vector<To, kRun>*>(to), pieces);
      }
    }
  }
};

}  // namespace tilemm
