// Rung 5, for Hopper. A block stays on its SM and works through many tiles, with two roles:
//
//   the producers fill a pipeline of stages with the operands' k-blocks, and run ahead into the next tile;
//   the consumers, up to three warpgroups, multiply out of that pipeline, and run the epilogue.
//
// The consumers either split each tile between them (cooperative), or two take tiles in turn (ping-pong), so that
// one's epilogue runs under the other's main loop.
//
// This file has only the roles. The work is done by four parts, which config.py chooses, and which know nothing of
// each other. parts.cuh says what each must do.
#pragma once
#include "common/methods.cuh"
#include "sm90/cluster_split_k.cuh"
#include "sm90/pipeline.cuh"

namespace tilemm {

template <class Cfg, class Scheduler, class LoaderA, class LoaderB, class MainLoop, class TileEpilogue>
struct WgmmaGemm {
  struct Params {
    TM_FIELDS(WgmmaParams);

    TM_DEVICE void await_inputs() const {
      if (overlaps_previous) ptx::overlap_previous_kernel();
      else ptx::wait_for_previous_kernel();
    }
  };

  static constexpr int kConsumerWarps = Cfg::consumers * kGroupWarps;

  // Shared memory holds the barriers, each consumer warp's panels, any table of the main loop's, and then as many
  // stages as were launched. Where a block has only one tile, the stages can begin over the panels. A trimmed
  // tile's can take half of the panels for good.
  struct Barriers {
    PipelineBarriers<Cfg::max_stages> pipeline;
    Turns turns;
    typename TileEpilogue::Barriers epilogues[kConsumerWarps];
  };
  static constexpr int kPanelsAt = 1024, kTableAt = kPanelsAt + kConsumerWarps * TileEpilogue::shared_bytes;
  static constexpr int kStagesAt = kTableAt + Cfg::table_bytes, kHalfOfPanels = (kPanelsAt + kTableAt) / 2;
  static_assert(sizeof(Barriers) <= kPanelsAt && kStagesAt == Cfg::fixed_bytes &&
                ceil_div(LoaderA::stage_bytes + LoaderB::stage_bytes, 1024) * 1024 == Cfg::stage_bytes);

  static TM_DEVICE void run(const Params& p) {
    u8* shared = ptx::shared_memory();
    Barriers& barriers = *reinterpret_cast<Barriers*>(shared);
    const u32 stages_at = Cfg::suits_one_wave || Cfg::is_trimmed ? p.stages_at : kStagesAt;
    Pipeline<Cfg> pipeline(barriers.pipeline, shared + stages_at, p.stages, p.multicast.ranks,
                           Cfg::is_trimmed ? p.stage_bytes : Cfg::stage_bytes);
    const u32 warp = ptx::warp_index();

    if (warp < kConsumerWarps && ptx::elect_one()) {
      pipeline.initialise(warp, LoaderA::arrivals + LoaderB::arrivals);
      if (Cfg::ping_pong && warp == kConsumerWarps - 1) barriers.turns.initialise();
      barriers.epilogues[warp].initialise();
      ptx::fence_mbarrier_init();
    } else if (warp == kConsumerWarps && ptx::elect_one()) {
      if constexpr (LoaderA::uses_tma)
        for (const TensorMap& map : p.a_maps) ptx::prefetch_map(&map);
      if constexpr (LoaderB::uses_tma)
        for (const TensorMap& map : p.b_maps) ptx::prefetch_map(&map);
      if constexpr (TileEpilogue::uses_tma)
        for (const TensorMap& map : p.epilogue_maps) ptx::prefetch_map(&map);
    }
    // Nobody may signal a barrier that does not exist yet, here or in the cluster's other blocks.
    if (p.multicast.ranks) ptx::sync_cluster<true>();
    else ptx::sync_block();

    if (warp >= kConsumerWarps) {
      if constexpr (Cfg::consumer_registers) ptx::shrink_registers<Cfg::producer_registers>();
      const u32 operand = (warp - kConsumerWarps) % 2, loaders_warp = (warp - kConsumerWarps) / 2;
      // Each election guards its own branch. Only then does the compiler keep a loader in uniform registers, and with
      // small tiles the loader's latency sets the pace.
      if (operand == 0) {
        if (!LoaderA::takes_part(loaders_warp)) return;
        produce<LoaderA>(p, pipeline, p.a, p.a_maps, loaders_warp);
        // A block must outlive the others' last arrivals on its barriers.
        if (p.multicast.ranks) pipeline.drain();
      } else if (LoaderB::takes_part(loaders_warp)) {
        produce<LoaderB>(p, pipeline, p.b, p.b_maps, loaders_warp);
        if (ptx::block_index() == 0) ptx::wait_for_previous_kernel();  // even where it overlapped that
      }
    } else {
      if constexpr (Cfg::consumer_registers) ptx::grow_registers<Cfg::consumer_registers>();
      if constexpr (Cfg::table_bytes > 0) MainLoop::prepare(shared + kTableAt);
      const bool has_half = Cfg::is_trimmed && stages_at == kHalfOfPanels;
      const u32 panel_bytes = TileEpilogue::shared_bytes >> has_half;
      consume(p, pipeline, barriers, {shared + kPanelsAt + warp * panel_bytes, panel_bytes}, warp);
    }
  }

  template <class Loader>
  static TM_DEVICE void produce(const Params& p, Pipeline<Cfg>& pipeline, const typename Loader::Params& own,
                                const TensorMap* maps, u32 warp) {
    if constexpr (Scheduler::is_ragged) p.await_inputs();
    Scheduler scheduler(p.scheduler, p.sizes, p.split_k, p.multicast);
    const Loader loader(own, maps, Loader::uses_tma ? p.sizes : scheduler.sizes(), p.split_k, warp);
    Work work = scheduler.current();
    if constexpr (!Scheduler::is_ragged) loader.bring_to_l2(work), p.await_inputs();
    if (!p.holds_next_back) ptx::allow_next_kernel();
    for (; !scheduler.done(); scheduler.advance(), work = scheduler.current()) {
      if (is_empty(work)) continue;
#pragma unroll
      for (int loop = 0; loop < Cfg::main_loops; ++loop, work = p.split_k.second_loop(work, p.second_k_blocks))
        loader.load(pipeline, loop, work);
    }
    if (p.holds_next_back) ptx::allow_next_kernel();
    loader.finish();
  }

  static TM_DEVICE bool is_empty(const Work& work) { return Scheduler::is_ragged && work.k_blocks == 0; }

  static TM_DEVICE void consume(const Params& p, Pipeline<Cfg>& pipeline, Barriers& barriers, PanelMemory panels,
                                u32 warp) {
    Turns& turns = barriers.turns;
    const u32 group = warp / kGroupWarps;
    const u32 group_row = Cfg::ping_pong ? 0 : group * Cfg::strips * kGroupRows;
    p.await_inputs();
    Scheduler scheduler(p.scheduler, p.sizes, p.split_k, p.multicast);
    TileEpilogue epilogue(p.epilogue, scheduler.sizes(), p.epilogue_maps, barriers.epilogues[warp], panels);

    for (u32 visited = 0; !scheduler.done(); scheduler.advance(), ++visited) {
      const Work work = scheduler.current();
      const Work works[2] = {work, p.split_k.second_loop(work, p.second_k_blocks)};
      if (Cfg::ping_pong && visited % 2 != group) {
        pipeline.skip(work.k_blocks + (Cfg::main_loops > 1 && !is_empty(work) ? works[1].k_blocks : 0));
        continue;
      }
      const u32 row = work.tile.row + group_row + warp % kGroupWarps * kWarpRows;
      auto inputs = epilogue.prefetch({work.tile.batch, row, work.tile.column});

      TileAccumulators<Cfg> acc;
      if constexpr (Cfg::ping_pong) turns.wait(group, visited / 2);
      for_each_index<Cfg::main_loops>([&](auto loop) {
        constexpr int first = loop.value * kLoopAccumulators<Cfg>;
        constexpr bool ends_turn = Cfg::ping_pong && loop.value == Cfg::main_loops - 1;
        const auto all_issued = [&] {
          if constexpr (ends_turn) turns.pass(group);
        };
        if (is_empty(work)) clear_accumulators<first, kLoopAccumulators<Cfg>>(acc), all_issued();
        else p.main_loop.template multiply<first>(acc, pipeline, works[loop.value], group_row, all_issued);
      });

      if constexpr (Cfg::splits_in_cluster)
        if (p.split_k.cluster_splits.value > 1 &&
            !add_splits_in_cluster(acc, pipeline.memory(), p.split_k.cluster_splits, warp)) {
          epilogue.abandon();
          break;
        }
      if constexpr (Cfg::shares_last_wave)
        if (!scheduler.complete(acc, warp)) {
          epilogue.abandon();
          continue;
        }
      if constexpr (Cfg::suits_one_wave)
        if (p.stages_at < kHalfOfPanels) ptx::sync_first_threads<kConsumerWarps * kWarpSize>();  // the panels are free
      epilogue.finish(inputs, acc);
    }
    epilogue.drain();
  }
};

}  // namespace tilemm
