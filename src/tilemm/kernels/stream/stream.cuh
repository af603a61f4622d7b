// f(a @ b.T) @ v on Hopper, in attention's words: a block keeps 128 queries, and the keys and values stream past.
//
// A warpgroup turns the accumulators of the first product into the register operand of the second, so the scores never
// leave its registers. It starts one block's first product together with the second of the block before, and runs f
// while that one is under way. The two warpgroups take turns to start theirs.
#pragma once
#include "ptx_second_product.cuh"
#include "epilogue/fragments.cuh"
#include "stream/feed.cuh"
#include "stream/weights.cuh"

namespace tilemm {

struct Band {
  TM_FIELDS(Band);

  // The columns from `first` to before `end`.
  struct Seen { u32 first, end; };
  TM_DEVICE u32 clipped(i64 column) const { return u32(smaller<i64>(larger<i64>(column, 0), length)); }
  TM_DEVICE Seen by_any(u32 row, u32 rows) const { return {clipped(row + lowest), clipped(row + highest + rows)}; }
  TM_DEVICE Seen by_all(u32 row, u32 rows) const { return {by_any(row + rows - 1, 1).first, by_any(row, 1).end}; }
};

template <class Cfg, class Weights, class Middle, class Epilogue>
struct Stream {
  using T = typename Cfg::A;
  static constexpr int kRows = Cfg::consumers * kGroupRows, kBlock = Cfg::block_n, kStep = 16;
  static constexpr int kConsumerWarps = Cfg::consumers * kGroupWarps, kScores = kBlock / 2, kSums = Cfg::width / 2;
  using Queries = Feed<Cfg, kRows, Cfg::depth, Cfg::a_k_major>;
  using Keys = Feed<Cfg, kBlock, Cfg::depth, Cfg::b_k_major>;
  using Values = Feed<Cfg, Cfg::width, kBlock, Cfg::v_k_major>;
  using Scoring = FragmentEpilogue<Middle, 1, kGroupRows, kBlock>;
  struct Params { TM_FIELDS(StreamParams); };

  struct Barriers {
    PipelineBarriers<Cfg::max_stages> queries, keys, values;
    Turns turns;
  };
  static_assert(sizeof(Barriers) <= Cfg::fixed_bytes);

  // A block's rows, and the blocks of keys that any of them sees. There is always one, if only to be masked.
  struct Task {
    Batch batch;
    u32 row, first, blocks;
  };

  static TM_DEVICE Task task_of(const Params& p) {
    const Tile tile = p.order.locate(ptx::block_index());
    const u32 row = (p.sizes.m - 1) / kRows * kRows - tile.row;  // under a causal mask the last rows take longest
    const Band::Seen seen = p.band.by_any(row, kRows);
    const u32 own = tile.batch.outer * p.split_blocks, own_end = p.split_blocks ? own + p.split_blocks : ~0u;
    const u32 first = larger(own, seen.first / kBlock), end = smaller(own_end, (seen.end + kBlock - 1) / kBlock);
    return first < end ? Task{tile.batch, row, first, end - first} : Task{tile.batch, row, own, 1};
  }

  static TM_DEVICE void run(const Params& p) {
    u8* shared = ptx::shared_memory();
    Barriers& barriers = *reinterpret_cast<Barriers*>(shared);
    Queries queries(p.queries, barriers.queries, shared + Cfg::fixed_bytes);
    Keys keys(p.keys, barriers.keys, queries.end());
    Values values(p.values, barriers.values, keys.end());
    const u32 warp = ptx::warp_index();

    if (warp < kConsumerWarps && ptx::elect_one()) {
      queries.pipeline.initialise(warp, 1), keys.pipeline.initialise(warp, 1), values.pipeline.initialise(warp, 1);
      if (warp == kConsumerWarps - 1) barriers.turns.initialise();
      ptx::fence_mbarrier_init();
    }
    ptx::sync_block();

    if (warp >= kConsumerWarps) {
      ptx::shrink_registers<Cfg::producer_registers>();
      if (!ptx::elect_one()) return;
      const Task task = task_of(p);
      ptx::wait_for_previous_kernel();
      ptx::allow_next_kernel();
      if (warp == kConsumerWarps) queries.load(task.batch, task.row, 0, 1);
      if (warp == kConsumerWarps + 1) values.load(task.batch, 0, task.first, task.blocks);
      if (warp == kConsumerWarps + 2)
        for (u32 block = 0; block < task.blocks; ++block) keys.load(task.batch, (task.first + block) * kBlock, 0, 1);
    } else {
      ptx::grow_registers<Cfg::consumer_registers>();
      const Task task = task_of(p);
      ptx::wait_for_previous_kernel();
      float sums[1][kSums];
      multiply(sums, p, task, queries, keys, values, barriers.turns, warp);
      finish(sums[0], p, {task.batch, task.row + warp * kWarpRows, 0});
    }
  }

  static TM_DEVICE void multiply(float (&sums)[1][kSums], const Params& p, Task task, const Queries& queries,
                                 Keys& keys, Values& values, Turns& turns, u32 warp) {
    const u32 group = warp / kGroupWarps, own_queries = queries.await(group * kGroupRows);
    Tile corner{task.batch, task.row + warp * kWarpRows, task.first * kBlock};
    float scores[1][kScores];
    u32 operand[kBlock / kStep][4];
    Weights weights;
    EarlierSpans earlier;
    clear_accumulators<0, kSums>(sums);

    const auto start_scores = [&] {
      const u32 own_keys = keys.await();
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < Cfg::steps; ++step)
        ptx::wgmma<T, T, kBlock, Cfg::a_k_major, Cfg::b_k_major>(
            scores[0], Queries::Shared::descriptor(own_queries, 0, step * kStep),
            Keys::Shared::descriptor(own_keys, 0, step * kStep), step > 0);
      ptx::wgmma_commit();
    };
    const auto start_sums = [&] {
      const u32 own_values = values.await();
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kBlock / kStep; ++step)
        ptx::second_wgmma<T, Cfg::width, Cfg::v_k_major>(sums[0], operand[step],
                                                         Values::Shared::descriptor(own_values, 0, step * kStep));
      ptx::wgmma_commit();
    };
    const auto weigh = [&](const Scoring& scoring) {
      pin_accumulators<0, kScores>(scores);
      keys.release();
      score(scores[0], scoring, p.band, corner);
      weights.weigh(scores[0]);
      pin_accumulators<0, kScores>(scores);  // or the maths could sink below the wait that it is meant to fill
      corner.column += kBlock;
    };
    // For 16-bit types, accumulators that are packed in pairs have the very layout of a register operand.
    const auto pack = [&] {
#pragma unroll
      for (int i = 0; i < kScores / 2; ++i) {
        operand[i / 4][i % 4] = bit_cast<u32>(convert_pair<T>(scores[0][2 * i], scores[0][2 * i + 1]));
        ptx::pin_register(operand[i / 4][i % 4]);
      }
      pin_accumulators<0, kSums>(sums);
    };

    const Scoring first(p.middle, p.middle_sizes, corner);
    turns.wait(group, 0);
    start_scores();
    turns.pass(group);
    ptx::wgmma_wait<0>();
    weigh(first);
    pack();
#pragma unroll 1
    for (u32 block = 1; block < task.blocks; ++block) {
      const Scoring scoring(p.middle, p.middle_sizes, corner);
      turns.wait(group, block);
      start_scores();
      start_sums();
      turns.pass(group);
      ptx::wgmma_wait<Cfg::overlaps ? 1 : 0>();
      weigh(scoring);
      // Any wait here would do. Without its loop, the assembler moves the next line above the maths.
      if (block + 1 < task.blocks) keys.await();
      ptx::wgmma_wait<0>();
      pin_accumulators<0, kSums>(sums);
      values.release();
      earlier.take(sums[0], block);
      if constexpr (Weights::rescales) {
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums[0][i] *= weights.rescale(i / 2 % 2);
        earlier.rescale(weights);
      }
      pack();
    }
    start_sums();
    ptx::wgmma_wait<0>();
    pin_accumulators<0, kSums>(sums);
    earlier.give_back(sums[0], task.blocks);
    weights.finish();
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[0][i] = weights.finished(sums[0][i], i / 2 % 2);
  }

  // The user's function, and then the mask. Only blocks on the band's edge, or past the last key, need that.
  static TM_DEVICE void score(float (&scores)[kScores], const Scoring& scoring, const Band& band, Tile corner) {
    for_each_index<Scoring::panels>([&](auto panel) {
      typename Scoring::Panel values;
      scoring.compute(values, scores, 0, panel.value);
#pragma unroll
      for (int i = 0; i < 4 * kPanelBlocks; ++i)
        scores[panel.value * 4 * kPanelBlocks + i] = values[i / 2 % 2][i / 4 * 2 + i % 2].result(Index<0>{});
    });
    const Band::Seen by_all = band.by_all(corner.row, kWarpRows);
    if (by_all.first <= corner.column && corner.column + kBlock <= by_all.end) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Band::Seen seen = band.by_any(corner.row + Scoring::Layout::row(half), 1);
      const u32 start = corner.column + Scoring::Layout::column(0) - seen.first;
      const u32 count = larger(seen.end, seen.first) - seen.first;
#pragma unroll
      for (int j = 0; j < kScores / 2; ++j) {
        float& own = scores[j / 2 * 4 + 2 * half + j % 2];
        own = start + j / 2 * 8 + j % 2 < count ? own : Weights::masked();
      }
    }
  }

  // A very long sum is made in spans, for the reason that sum_in_spans gives. The earlier ones wait in memory.
  struct EarlierSpans {
    static constexpr u32 kBlocks = Cfg::span / kBlock;
    volatile float totals[kBlocks ? kSums : 1];
    float scales[2] = {1, 1};  // that the totals have not had yet

    TM_DEVICE void take(float (&sums)[kSums], u32 done) {
      if constexpr (kBlocks > 0) {
        if (done % kBlocks) return;
        give_back(sums, done);
#pragma unroll
        for (int i = 0; i < kSums; ++i) totals[i] = sums[i], sums[i] = 0;
        scales[0] = scales[1] = 1;
      }
    }

    TM_DEVICE void rescale(const Weights& weights) { scales[0] *= weights.rescale(0), scales[1] *= weights.rescale(1); }

    TM_DEVICE void give_back(float (&sums)[kSums], u32 done) const {
      if constexpr (kBlocks > 0) {
        if (done <= kBlocks) return;
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums[i] += totals[i] * scales[i / 2 % 2], ptx::pin_register(sums[i]);
      }
    }
  };

  // It runs once for all the keys, so its stores go straight from the registers.
  static TM_DEVICE void finish(const float (&sums)[kSums], const Params& p, Tile corner) {
    using Fragments = FragmentEpilogue<Epilogue, 1, kGroupRows, Cfg::width>;
    Fragments fragments(p.epilogue, p.sizes, corner);
    for_each_index<Fragments::panels>([&](auto panel) {
      typename Fragments::Panel values;
      fragments.compute(values, sums, 0, panel.value);
      fragments.for_each_result(values, 0, panel.value, [&](auto which, const auto& results) {
        fragments.store_direct(p.epilogue.result(which), results, 0, panel.value);
      });
      fragments.reduce(values, 0, panel.value);
    });
  }
};

}  // namespace tilemm
