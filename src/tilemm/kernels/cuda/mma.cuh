// Rung 4: tensor cores through mma.sync. A warp owns warp_m x warp_n sums, and reads its fragments from
// swizzled shared memory with ldmatrix, one step of 16 k ahead of the multiplications.
#pragma once
#include "fragment_epilogue.cuh"
#include "long_sums.cuh"
#include "mma_loader.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct MmaGemm {
  // Two products take a main loop each, unless they are the even and the odd columns of one.
  static constexpr int kSpread = Cfg::interleaved ? 2 : 1, kMainLoops = Epilogue::products / kSpread;
  using Params = PointerParams<Cfg, Epilogue, kMainLoops>;
  using T = typename Cfg::A;
  using LoaderA = MmaLoader<Cfg, Cfg::block_m, Cfg::a_k_major>;
  using LoaderB = MmaLoader<Cfg, Cfg::block_n, Cfg::b_k_major>;
  static constexpr int kStrips = Cfg::warp_m / 16, kColumnPairs = Cfg::warp_n / 16, kSteps = Cfg::block_k / 16;
  static constexpr int kStageBytes = LoaderA::Layout::bytes + LoaderB::Layout::bytes;
  static constexpr int kLoopSums = Cfg::warp_n / 2;
  using Sums = float[kStrips][kMainLoops * kLoopSums];
  static_assert(Cfg::stages * kStageBytes == Cfg::shared_bytes);

  // Loads 16 rows x 16 k as four 8x8 matrices, in the order in which mma takes neighbouring registers: for A
  // the two halves of the rows are neighbours, and for B the two halves of k.
  template <class Layout, bool KMajor, bool IsA>
  static TM_DEVICE void load_square(u32 (&to)[4], const u8* tile, u32 row, u32 k) {
    const u32 lane = ptx::lane_index(), first = lane & 8, second = lane / 16 * 8;
    row += IsA ? first : second;
    k += IsA ? second : first;
    ptx::load_matrices<!KMajor>(
        to, tile + (KMajor ? Layout::offset(row + lane % 8, k) : Layout::offset(k + lane % 8, row)));
  }

  struct Fragments {
    u32 a[kStrips][4], b[kColumnPairs][4];

    TM_DEVICE void load(const u8* stage, int step, u32 row, u32 column) {
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
        load_square<typename LoaderA::Layout, Cfg::a_k_major, true>(a[i], stage, row + 16 * i, 16 * step);
#pragma unroll
      for (int j = 0; j < kColumnPairs; ++j)
        load_square<typename LoaderB::Layout, Cfg::b_k_major, false>(b[j], stage + LoaderA::Layout::bytes,
                                                                     column + 16 * j, 16 * step);
    }

    template <int First>
    TM_DEVICE void multiply_into(Sums& sums) const {
#pragma unroll
      for (int i = 0; i < kStrips; ++i)
#pragma unroll
        for (int block = 0; block < 2 * kColumnPairs; ++block) {
          const u32 low_k = b[block / 2][block % 2 * 2], high_k = b[block / 2][block % 2 * 2 + 1];
          if constexpr (TM_ARCH >= 80) {
            ptx::mma_k16<T>(&sums[i][First + 4 * block], a[i], low_k, high_k);
          } else {
            ptx::mma_k8(&sums[i][First + 4 * block], a[i][0], a[i][1], low_k);
            ptx::mma_k8(&sums[i][First + 4 * block], a[i][2], a[i][3], high_k);
          }
        }
    }
  };

  // A ring of stages, of which all but one are being filled while that one is read.
  struct Pipeline {
    LoaderA a;
    LoaderB b;
    u8* memory;
    u32 filling = 0, reading = Cfg::stages - 1;

    TM_DEVICE u8* stage(u32 index) const { return memory + index * kStageBytes; }

    template <bool Checked>
    TM_DEVICE void start_next_load() {
      a.template start<Checked>(stage(filling));
      b.template start<Checked>(stage(filling) + LoaderA::Layout::bytes);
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
        b.land(stage(reading) + LoaderA::Layout::bytes);
      }
      ptx::sync_block();
      return stage(reading);
    }
  };

  // Multiplies the k-block in `stage`, whose first fragments are loaded, and leaves the next one's loaded.
  template <int First, bool Checked>
  static TM_DEVICE void multiply_block(Sums& sums, Fragments (&fragments)[2], Pipeline& pipeline, const u8*& stage,
                                       u32 row, u32 column) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step == kSteps - 1) stage = pipeline.await_next_stage();
      fragments[(step + 1) % 2].load(stage, (step + 1) % kSteps, row, column);
      if (step == 0) pipeline.template start_next_load<Checked>();
      fragments[step % 2].template multiply_into<First>(sums);
    }
  }

  // Sets the sums from `First` on. `row` and `column` are the warp's first in the tile.
  template <int First>
  static TM_DEVICE void multiply(Sums& sums, const Operands<Cfg>& operands, u32 first_k, u32 depth, Sizes sizes,
                                 Tile tile, u32 row, u32 column, u8* shared) {
    Pipeline pipeline{{operands.a, tile.batch, tile.row, sizes.m, first_k, depth},
                      {operands.b, tile.batch, tile.column, sizes.n, first_k, depth}, shared};
    if (First > 0 || first_k > 0) ptx::sync_block();  // the loop before is done with the stages
#pragma unroll 1
    for (int ahead = 0; ahead < Cfg::stages - 1; ++ahead) pipeline.template start_next_load<true>();
#pragma unroll
    for (int i = 0; i < kStrips * kLoopSums; ++i) sums[i / kLoopSums][First + i % kLoopSums] = 0;

    Fragments fragments[2];
    const u8* stage = pipeline.await_next_stage();
    fragments[0].load(stage, 0, row, column);
    // Without bounds checks the loop has no branch, and the compiler spreads the loads among the mmas.
    u32 k = 0;
    if (tile.row + Cfg::block_m <= sizes.m && tile.column + Cfg::block_n <= sizes.n) {
#pragma unroll 1
      for (; k + Cfg::stages * Cfg::block_k <= depth; k += Cfg::block_k)
        multiply_block<First, false>(sums, fragments, pipeline, stage, row, column);
    }
#pragma unroll 1
    for (; k < depth; k += Cfg::block_k) multiply_block<First, true>(sums, fragments, pipeline, stage, row, column);
  }

  static TM_DEVICE void run(const Params& p) {
    u8* const shared = ptx::shared_memory();
    const Tile tile = begin_block(p.order);
    const u32 warp = ptx::thread_index() / kWarpSize;
    constexpr int warps_across = Cfg::block_n / Cfg::warp_n;
    const u32 row = warp / warps_across * Cfg::warp_m, column = warp % warps_across * Cfg::warp_n;

    Sums sums;
    for_each_index<kMainLoops>([&](auto loop) {
      constexpr int first = loop.value * kLoopSums;
      sum_in_spans<Cfg::span, first, kLoopSums>(sums, p.operands[loop.value].k, [&](u32 first_k, u32 depth) {
        multiply<first>(sums, p.operands[loop.value], first_k, depth, {p.sizes.m, kSpread * p.sizes.n},
                        {tile.batch, tile.row, kSpread * tile.column}, row, column, shared);
      });
    });

    using Finisher = FragmentEpilogue<Epilogue, kStrips, kStripRows, Cfg::warp_n / kSpread>;
    Finisher finisher(p.epilogue, p.sizes, {tile.batch, tile.row + row, tile.column + column / kSpread});
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if constexpr (Cfg::interleaved) separate_columns(sums[strip]);
      typename Finisher::Panel values;
      finisher.compute(values, sums[strip], strip, 0);
      finisher.for_each_result(values, 0, [&](auto which, const auto& results) {
        finisher.store_direct(p.epilogue.result(which), results, strip, 0);
      });
      finisher.reduce(values, strip, 0);
    }
  }
};

}  // namespace tilemm
