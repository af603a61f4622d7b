// A quantised A in the mma kernel: see operand_a.cuh.
#pragma once
#include "mma/operand_a.cuh"
#include "quantized/decoder.cuh"

namespace tilemm {

template <class Cfg>
struct CodedA {
  struct Source { TM_FIELDS(CodedSource); };
  using OwnDecoder = Decoder<Cfg, Cfg::warp_m / 16>;
  using Parts = typename OwnDecoder::Parts;
  static constexpr int kPerByte = 8 / Cfg::CodingA::Code::bits, kPartsAt = OwnDecoder::Codes::bytes;
  static constexpr int stage_bytes = kPartsAt + ceil_div(Parts::bytes, 128) * 128, fixed_bytes = Cfg::table_bytes;

  // The main loop's first barrier follows.
  static TM_DEVICE void prepare(u8* table) {
    if constexpr (fixed_bytes > 0) OwnDecoder::Table::template fill<Cfg::threads>(table);
  }

  class Loader {
   public:
    TM_DEVICE Loader(const Source& from, Window w)
        : codes_(from.codes, w.batch, w.first_row, w.rows, w.first_k / kPerByte, ceil_div(w.depth, kPerByte)),
          coding_(from.coding), batch_(w.batch), first_row_(w.first_row), k_(w.split_start + w.first_k),
          end_(k_ + w.depth) {}

    template <bool Checked>
    TM_DEVICE void start(u8* tile) {
      codes_.template start<Checked>(tile);
      if (!Checked || k_ < end_)
        Parts::template copy<Cfg::threads>(tile + kPartsAt, coding_, batch_, first_row_, k_, ptx::thread_index());
      k_ += Cfg::block_k;
    }

    TM_DEVICE void land(u8* tile) const { codes_.land(tile); }

   private:
    MmaLoader<Cfg, u8, Cfg::block_m, true, Cfg::block_k / kPerByte> codes_;
    const CodingParams& coding_;
    const Batch batch_;
    const u32 first_row_;
    u32 k_;
    const u32 end_;
  };

  class Reader {
   public:
    TM_DEVICE Reader(const Source& from, Window w, u32 row, const u8* table)
        : decoder_(from.coding, w.batch, w.first_row, row, table), k_(w.split_start + w.first_k) {}

    TM_DEVICE void read(MmaFragments<Cfg>& to, const u8* stage, int step) {
      if (step == 0) decoder_.enter(stage, stage + kPartsAt, k_), k_ += Cfg::block_k;
#pragma unroll
      for (int strip = 0; strip < Cfg::warp_m / 16; ++strip) decoder_.decode(to.a(strip), strip, step);
    }

   private:
    OwnDecoder decoder_;
    u32 k_;
  };
};

}  // namespace tilemm
