// How a quantised operand's scales and zeros come into a stage with each k-block, and how a thread reads its rows'.
//
// Their rows can have any pitch, which rules TMA out. So threads copy the aligned pieces that cover a row's share.
#pragma once
#include "common/arrays.cuh"
#include "quantized/codes.cuh"

namespace tilemm {

struct PartParams { TM_FIELDS(PartParams); };

struct CodingParams {
  TM_FIELDS(CodingParams);

  // Rows outside the operand read its last one.
  template <class Form>
  TM_DEVICE const u8* row_of(const PartParams& part, Batch batch, u32 row) const {
    row = smaller(row, row_count - 1);
    const u8* const first = part.firsts.at(batch, row, 0);
    if constexpr (Form::block_rows > 1) return first + rows.load(batch, row, 0) / Form::block_rows * part.block_stride;
    else return first;
  }
};

// One part's share of a stage. common/codings.py derives the same sizes.
template <class Form, int Rows, int Depth>
class PartTile {
  static constexpr u32 kBlockDepth = Form::block_depth ? Form::block_depth : 1u << 31;

 public:
  static constexpr int count = ceil_div(Depth, smaller<u32>(kBlockDepth, Depth));  // of a row

 private:
  static constexpr int kBytes = count * Form::size, kGrain = smaller(smaller(Form::alignment, kBytes), 16);
  static constexpr int kPiece = larger(kGrain, 4), kPieces = ceil_div(kBytes + kPiece - kGrain, kPiece);
  using Piece = Vector<u32, kPiece / 4>;

  static TM_DEVICE u32 first_byte(u32 k) { return k / kBlockDepth * Form::size; }

 public:
  static constexpr int bytes = Form::exists ? Rows * kPieces * kPiece : 0;

  // A row's codes for one k-block.
  struct Held {
    u32 words[ceil_div(kBytes, 4)];

    TM_DEVICE u32 code(int k) const {
      const int at = k * count / Depth * Form::size;
      return words[at / 4] >> at % 4 * 8;
    }
    TM_DEVICE float value(int k) const { return Form::Code::value(code(k)); }
  };

  // How far a row starts into its first piece.
  static TM_DEVICE u32 excess(const u8* row) { return Form::alignment < 4 ? u32(reinterpret_cast<u64>(row)) % 4 : 0; }

  // What lies past the row's end arrives as zeros: the next row's scales could be NaN. Only whole words, taken one at
  // a time, need not be contiguous.
  static TM_DEVICE void copy(u8* tile, u32 own_row, const u8* row, const PartParams& part, u32 k) {
    if constexpr (count == 1 && Form::size == 4) row += k / kBlockDepth * (part.firsts.strides.column - 4);
    const i32 start = first_byte(k) - (kGrain < 4 ? (excess(row) + first_byte(k)) % 4 : 0);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const i32 at = start + i * kPiece;
      Piece* const to = reinterpret_cast<Piece*>(tile) + own_row * kPieces + i;
      const u32 existing = smaller(larger(i32(part.length) - at, 0), kPiece);
      if constexpr (TM_ARCH >= 80) {
        ptx::copy_piece_async(to, row + at, existing);
      } else {
        Vector<u8, kPiece> piece;
#pragma unroll
        for (u32 j = 0; j < kPiece; ++j) piece.at[j] = j < existing ? ptx::load_global(row + at + j) : 0;
        ptx::store_shared(to, bit_cast<Piece>(piece));
      }
    }
  }

  // The same for a word a row, in so few instructions that one warp keeps up with the float8 tensor cores.
  static constexpr bool is_a_word_a_row = count == 1 && Form::size == 4 && Form::block_rows == 1 && TM_ARCH >= 80;

  template <int Threads>
  static TM_DEVICE void copy_words(u8* tile, const PartParams& part, Batch batch, u32 first_row, u32 row_count, u32 k,
                                   u32 thread) {
    const u8* const first = part.firsts.at(batch, 0, k / kBlockDepth);
#pragma unroll
    for (u32 above = 0; above < Rows; above += Threads) {
      if (Rows % Threads && above + thread >= Rows) break;
      const u8* const own = first + smaller(first_row + above + thread, row_count - 1) * part.firsts.strides.row;
      ptx::copy_piece_async(reinterpret_cast<Piece*>(tile) + above + thread, own, 4);
    }
  }

  static TM_DEVICE Held read(const u8* tile, u32 own_row, u32 row_excess, u32 k) {
    u32 words[kPieces * kPiece / 4 + 1] = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Piece piece = ptx::load_shared(reinterpret_cast<const Piece*>(tile) + own_row * kPieces + i);
#pragma unroll
      for (int j = 0; j < kPiece / 4; ++j) words[i * kPiece / 4 + j] = piece.at[j];
    }
    const u32 shift = kGrain < 4 ? (row_excess + first_byte(k)) % 4 * 8 : 0;
    Held held;
#pragma unroll
    for (int i = 0; i < ceil_div(kBytes, 4); ++i) held.words[i] = u32((u64(words[i + 1]) << 32 | words[i]) >> shift);
    return held;
  }
};

// All the parts of an operand's tile, one after the other.
template <class Coding, int Rows, int Depth>
struct PartTiles {
  using Scales = PartTile<typename Coding::Scales, Rows, Depth>;
  using Zeros = PartTile<typename Coding::Zeros, Rows, Depth>;
  using RowScales = PartTile<typename Coding::RowScales, Rows, Depth>;
  static constexpr int zeros_at = Scales::bytes, row_scales_at = zeros_at + Zeros::bytes;
  static constexpr int bytes = row_scales_at + RowScales::bytes;

  // By `Threads` threads, of which this is number `thread`.
  template <int Threads>
  static TM_DEVICE void copy(u8* tiles, const CodingParams& params, Batch batch, u32 first_row, u32 k, u32 thread) {
    if constexpr (Scales::is_a_word_a_row && bytes == Scales::bytes)
      Scales::template copy_words<Threads>(tiles, params.scales, batch, first_row, params.row_count, k, thread);
    else copy_each_part<Threads>(tiles, params, batch, first_row, k, thread);
  }

  template <int Threads>
  static TM_DEVICE void copy_each_part(u8* tiles, const CodingParams& params, Batch batch, u32 first_row, u32 k,
                                       u32 thread) {
#pragma unroll(Rows > 128 ? 1 : 4)
    for (u32 above = 0; above < Rows; above += Threads) {
      const u32 own = above + thread;
      if (Rows % Threads && own >= Rows) break;
      const auto copy_part = [&](auto form, const PartParams& part, int offset) {
        using Form = decltype(form);
        if constexpr (Form::exists)
          PartTile<Form, Rows, Depth>::copy(tiles + offset, own, params.row_of<Form>(part, batch, first_row + own),
                                            part, k);
      };
      copy_part(typename Coding::Scales{}, params.scales, 0);
      copy_part(typename Coding::Zeros{}, params.zeros, zeros_at);
      copy_part(typename Coding::RowScales{}, params.row_scales, row_scales_at);
    }
  }
};

}  // namespace tilemm
