// Rung 4: tensor cores through mma.sync. A warp owns warp_m x warp_n accumulators, and reads its fragments from
// swizzled shared memory with ldmatrix, one step ahead of the multiplications.
#pragma once
#include "common/operands.cuh"
#include "epilogue/fragments.cuh"
#include "mma/operand_a.cuh"

namespace tilemm {

template <class Cfg, class Epilogue, class OperandA>
struct MmaGemm {
  // Two products take a main loop each, unless they are the even and the odd columns of one.
  static constexpr int kSpread = Cfg::interleaved ? 2 : 1, kMainLoops = Epilogue::products / kSpread;
  using Params = PointerParams<Cfg, Epilogue, kMainLoops, typename OperandA::Source>;
  using OwnOperands = Operands<Cfg, typename OperandA::Source>;
  using Fragments = MmaFragments<Cfg>;
  using LoaderB = MmaLoader<Cfg, typename Cfg::B, Cfg::block_n, Cfg::b_k_major>;
  static constexpr int kStrips = Cfg::warp_m / 16, kSteps = Steps<Cfg>::count;
  static constexpr int kStageBytes = OperandA::stage_bytes + LoaderB::Layout::bytes;
  static constexpr int kLoopAccumulators = Cfg::warp_n / 2;
  using Accumulators = typename Cfg::Accumulator[kStrips][kMainLoops * kLoopAccumulators];
  static_assert(Cfg::stages * kStageBytes + OperandA::fixed_bytes == Cfg::shared_bytes);

  // A ring of stages, of which all but one are being filled while that one is read.
  struct Pipeline {
    typename OperandA::Loader a;
    LoaderB b;
    typename OperandA::Reader a_reader;
    u8* memory;
    u32 filling = 0, reading = Cfg::stages - 1;

    TM_DEVICE u8* stage(u32 index) const { return memory + index * kStageBytes; }

    template <bool Checked>
    TM_DEVICE void start_next_load() {
      a.template start<Checked>(stage(filling));
      b.template start<Checked>(stage(filling) + OperandA::stage_bytes);
      if constexpr (TM_ARCH >= 80) ptx::commit_copies();
      filling = filling + 1 == Cfg::stages ? 0 : filling + 1;
    }

    // The barrier also tells that every warp is done with the stage before, so that one can be refilled.
    TM_DEVICE const u8* await_next_stage() {
      reading = reading + 1 == Cfg::stages ? 0 : reading + 1;
      if constexpr (TM_ARCH >= 80) {
        ptx::wait_copies<Cfg::stages - 2>();
      } else {
        a.land(stage(reading));
        b.land(stage(reading) + OperandA::stage_bytes);
      }
      ptx::sync_block();
      return stage(reading);
    }

    TM_DEVICE void read(Fragments& to, const u8* stage, int step, u32 column) {
      a_reader.read(to, stage, step);
      to.load_b(stage + OperandA::stage_bytes, step, column);
    }
  };

  // Where a warp works: its block's tile in operands of these sizes, and its own first row and column in that.
  struct Place {
    Sizes sizes;
    Tile tile;
    u32 row, column;
    u8* shared;
  };

  // Multiplies the k-block in `stage`, whose first fragments are loaded, and leaves the next one's loaded.
  template <int First, class Pairing, bool Checked, class Held>
  static TM_DEVICE void multiply_block(Held& acc, Fragments (&fragments)[2], Pipeline& pipeline, const u8*& stage,
                                       const Place& at) {
    float partial[kStrips][kLoopAccumulators] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps - 1) stage = pipeline.await_next_stage();
      pipeline.read(fragments[(step + 1) % 2], stage, (step + 1) % kSteps, at.column);
      if (step == 0) pipeline.template start_next_load<Checked>();
      if constexpr (Steps<Cfg>::promoted) fragments[step % 2].template multiply_into<0, Pairing>(partial);
      else fragments[step % 2].template multiply_into<First, Pairing>(acc);
    }
    if constexpr (Steps<Cfg>::promoted) {
#pragma unroll
      for (int i = 0; i < kStrips * kLoopAccumulators; ++i)
        acc[i / kLoopAccumulators][First + i % kLoopAccumulators] +=
            partial[i / kLoopAccumulators][i % kLoopAccumulators];
    }
  }

  // Sets the accumulators from `First` on to the product of `depth` of each operand's k, from `a_k` and `b_k` on.
  // With `adds` they keep what they hold.
  template <int First, class Pairing, class Held>
  static TM_DEVICE void multiply(Held& acc, const OwnOperands& operands, u32 a_k, u32 b_k, u32 depth, const Place& at,
                                 bool adds = false) {
    const Tile tile = at.tile;
    const Window of_a{tile.batch, tile.row, at.sizes.m, a_k, depth, tile.batch.outer * operands.split_length};
    Pipeline pipeline{{operands.a, of_a},
                      {operands.b, tile.batch, tile.column, at.sizes.n, b_k, depth},
                      {operands.a, of_a, at.row, at.shared + Cfg::stages * kStageBytes},
                      at.shared};
    if (kMainLoops > 1 || (a_k | b_k)) ptx::sync_block();  // the loop before is done with the stages
#pragma unroll 1
    for (int ahead = 0; ahead < Cfg::stages - 1; ++ahead) pipeline.template start_next_load<true>();
    if (!adds) clear_accumulators<First, kLoopAccumulators>(acc);

    Fragments fragments[2];
    const u8* stage = pipeline.await_next_stage();
    pipeline.read(fragments[0], stage, 0, at.column);
    // Without bounds checks the loop has no branch, and the compiler spreads the loads among the mmas.
    u32 k = 0;
    if (tile.row + Cfg::block_m <= at.sizes.m && tile.column + Cfg::block_n <= at.sizes.n) {
#pragma unroll 1
      for (; k + Cfg::stages * Cfg::block_k <= depth; k += Cfg::block_k)
        multiply_block<First, Pairing, false>(acc, fragments, pipeline, stage, at);
    }
#pragma unroll 1
    for (; k < depth; k += Cfg::block_k) multiply_block<First, Pairing, true>(acc, fragments, pipeline, stage, at);
  }

  template <int First>
  static TM_DEVICE void sum_product(Accumulators& acc, const OwnOperands& operands, const Place& at) {
    const u32 k = operands.depth(at.tile.batch), plane = operands.k;
    if constexpr (Cfg::summing == Summing::bytes) {
      const u32 k_blocks = (k + Cfg::block_k - 1) / Cfg::block_k;
      sum_byte_products<Cfg, First, kLoopAccumulators>(acc, k_blocks, [&](auto& partial, Term term, auto types) {
        const u32 first = term.first * Cfg::block_k, depth = smaller(term.count * Cfg::block_k, k - first);
        const u32 a_k = term.a_plane * plane + first, b_k = term.b_plane * plane + first;
        multiply<0, decltype(types)>(partial, operands, a_k, b_k, depth, at, !term.opens);
      });
    } else {
      sum_in_spans<Cfg::span, First, kLoopAccumulators>(acc, k, [&](u32 first, u32 depth) {
        multiply<First, OwnTypes<Cfg>>(acc, operands, first, first, depth, at);
      });
    }
  }

  static TM_DEVICE void run(const Params& p) {
    u8* const shared = ptx::shared_memory();
    const auto own = begin_share(p);
    if (!own.exists) return;
    OperandA::prepare(shared + Cfg::stages * kStageBytes);
    const Tile tile = own.tile;
    const u32 warp = ptx::thread_index() / kWarpSize;
    constexpr int warps_across = Cfg::block_n / Cfg::warp_n;
    const u32 row = warp / warps_across * Cfg::warp_m, column = warp % warps_across * Cfg::warp_n;

    Accumulators acc;
    const Place at{
        {own.sizes.m, kSpread * own.sizes.n}, {tile.batch, tile.row, kSpread * tile.column}, row, column, shared};
    for_each_index<kMainLoops>([&](auto loop) {
      constexpr int first = loop.value * kLoopAccumulators;
      if (own.has_terms()) sum_product<first>(acc, own.operands[loop.value], at);
      else clear_accumulators<first, kLoopAccumulators>(acc);
    });

    using Finisher = FragmentEpilogue<Epilogue, kStrips, kStripRows, Cfg::warp_n / kSpread>;
    Finisher finisher(p.epilogue, own.sizes, {tile.batch, tile.row + row, tile.column + column / kSpread});
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if constexpr (Cfg::interleaved) separate_columns(acc[strip]);
      typename Finisher::Panel values;
      finisher.compute(values, acc[strip], strip, 0);
      finisher.for_each_result(values, strip, 0, [&](auto which, const auto& results) {
        finisher.store_direct(p.epilogue.result(which), results, strip, 0);
      });
      finisher.reduce(values, strip, 0);
    }
  }
};

}  // namespace tilemm
