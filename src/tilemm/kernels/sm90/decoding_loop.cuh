// The MainLoop for a quantised A, which wgmma takes from registers. A warpgroup decodes one batch of steps while the
// tensor cores multiply the batch before.
#pragma once
#include "quantized/decoder.cuh"
#include "sm90/coded_loader.cuh"

namespace tilemm {

template <class Cfg>
struct DecodingLoop {
  TM_FIELDS(DecodingLoop);

  using OwnDecoder = Decoder<Cfg, 1>;
  using B = SharedB<Cfg>;
  static constexpr int kBatch = Cfg::batch_steps, kBatches = Steps<Cfg>::count / kBatch;
  static_assert(Cfg::strips == 1 && !Cfg::ping_pong && kBatches % 2 == 0);

  static TM_DEVICE void prepare(u8* table) {
    constexpr int kThreads = Cfg::consumers * kGroupWarps * kWarpSize;
    OwnDecoder::Table::template fill<kThreads>(table);
    ptx::sync_first_threads<kThreads>();
  }

  template <int First, class Callback>
  TM_DEVICE void multiply(TileAccumulators<Cfg>& acc, Pipeline<Cfg>& pipeline, const Work& work, u32 first_row,
                          Callback) const {
    const u32 row = first_row + ptx::thread_index() / kWarpSize % kGroupWarps * kWarpRows;
    OwnDecoder decoder(codings[First > 0], work.tile.batch, work.tile.row, row, pipeline.memory() - Cfg::table_bytes);
    constexpr int kSpan = Cfg::span / Cfg::block_k;
    sum_in_spans<kSpan, First, kLoopAccumulators<Cfg>>(acc, work.k_blocks, [&](u32 first, u32 count) {
      multiply_span<First>(acc, pipeline, decoder, (work.split + first * splits) * Cfg::block_k, count);
    });
  }

  // A stage is released when the next one's first batch is issued, and so its own last is done.
  template <int First>
  TM_DEVICE void multiply_span(TileAccumulators<Cfg>& acc, Pipeline<Cfg>& pipeline, OwnDecoder& decoder, u32 k,
                               u32 k_blocks) const {
    u32 fragments[2][kBatch][4], in_flight = 0;
#pragma unroll 1
    for (u32 block = 0; block < k_blocks; ++block, k += splits * Cfg::block_k, pipeline.advance()) {
      const u8* const stage = pipeline.stage();
      const u32 b = B::descriptor_start(stage, 0);
      pipeline.wait_full();
      if constexpr (Cfg::gathers) ptx::fence_for_tma();
      decoder.enter(stage, stage + SharedParts<Cfg, SharedA<Cfg>, typename Cfg::CodingA>::offset, k);
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        auto& own = fragments[batch % 2];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) decoder.decode(own[i], 0, batch * kBatch + i);
#pragma unroll
        for (int i = 0; i < 4 * kBatch; ++i) ptx::pin_register(own[i / 4][i % 4]);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0, step = batch * kBatch; i < kBatch; ++i, ++step)
          ptx::wgmma_from_registers<typename Cfg::A, B::rows>(
              &acc[0][First], own[i], B::descriptor(b, 0, Steps<Cfg>::b_k(step)), block > 0 || step > 0);
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (batch == 0) pipeline.release(in_flight, block > 0);
      }
      in_flight = pipeline.index();
    }
    ptx::wgmma_wait<0>();
    pipeline.release(in_flight);
    pin_accumulators<First, kLoopAccumulators<Cfg>>(acc);
  }
};

}  // namespace tilemm
