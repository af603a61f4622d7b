// Rung 5, for Hopper. A block stays on its SM and works through many tiles, with two roles:
//
//   the producers, one thread for each operand, have TMA fill a ring of stages, and run ahead into the next tile;
//   the consumers, one or two warpgroups, multiply out of that ring with wgmma, and run the epilogue.
//
// Two consumers either split each tile between them (cooperative), or take tiles in turn (ping-pong), so that
// one's epilogue runs under the other's main loop.
#pragma once
#include "sm90/epilogue.cuh"
#include "sm90/mainloop.cuh"
#include "sm90/cluster_split_k.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct WgmmaGemm {
  struct Params {
    TensorMap a_maps[Cfg::a_arrays], b_maps[Cfg::b_arrays], result_maps[larger(Epilogue::results, 1)];
    Schedule schedule;
    Sizes sizes;
    TileOrder order;
    Epilogue epilogue;
  };

  using Loop = Mainloop<Cfg>;
  using Finisher = WarpEpilogue<Cfg, Epilogue>;
  static constexpr int kConsumerWarps = Cfg::consumers * kGroupWarps;

  // Shared memory holds the barriers, each consumer warp's panels, and then as many stages as were launched.
  struct Barriers {
    RingBarriers<Cfg::max_stages> ring;
    Turns turns;
  };
  static constexpr int kPanelsAt = 1024, kStagesAt = kPanelsAt + kConsumerWarps * Finisher::shared_bytes;
  static_assert(sizeof(Barriers) <= kPanelsAt && kStagesAt == Cfg::fixed_bytes &&
                Loop::stage_bytes == Cfg::stage_bytes);

  static TM_DEVICE void run(const Params& p) {
    u8* shared = ptx::shared_memory();
    Barriers& barriers = *reinterpret_cast<Barriers*>(shared);
    Ring<Cfg> ring(barriers.ring, shared + kStagesAt, p.schedule);
    const u32 warp = ptx::warp_index();

    if (warp < kConsumerWarps && ptx::elect_one()) {
      ring.initialise(warp);
      if (Cfg::ping_pong && warp == kConsumerWarps - 1) barriers.turns.initialise();
      ptx::fence_mbarrier_init();
    } else if (warp == kConsumerWarps && ptx::elect_one()) {
      for (const TensorMap& map : p.a_maps) ptx::prefetch_map(&map);
      for (const TensorMap& map : p.b_maps) ptx::prefetch_map(&map);
      if constexpr (Cfg::store == Store::tma)
        for (const TensorMap& map : p.result_maps) ptx::prefetch_map(&map);
    }
    // Nobody may signal a barrier that does not exist yet, here or in the other block of a pair.
    if (p.schedule.paired()) ptx::sync_cluster<true>();
    else ptx::sync_block();

    if (warp >= kConsumerWarps) {
      if constexpr (Cfg::consumer_registers) ptx::shrink_registers<Cfg::producer_registers>();
      if (warp == kConsumerWarps && ptx::elect_one()) produce<true>(p, ring);
      else if (warp == kConsumerWarps + 1 && ptx::elect_one()) produce<false>(p, ring);
    } else {
      if constexpr (Cfg::consumer_registers) ptx::grow_registers<Cfg::consumer_registers>();
      consume(p, ring, barriers.turns, shared + kPanelsAt + warp * Finisher::shared_bytes, warp);
    }
  }

  template <bool IsA>
  static TM_DEVICE void produce(const Params& p, Ring<Cfg>& ring) {
    using Operand = Choose<IsA, typename Loop::A, typename Loop::B>;
    constexpr u32 spread = Cfg::products == Products::interleaved ? 2 : 1;
    const TensorMap* maps = IsA ? p.a_maps : p.b_maps;
    const OperandPlan& plan = IsA ? p.schedule.a : p.schedule.b;
    const u32 rows = IsA ? p.sizes.m : spread * p.sizes.n, k_step = p.schedule.slices * Cfg::block_k;
    WorkList<Cfg> list(p.order, p.schedule);
    Work work = list.current();
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    for (; !list.done(); list.advance(), work = list.current()) {
      const u32 first_row = IsA ? work.tile.row : spread * work.tile.column;
#pragma unroll
      for (int loop = 0; loop < Loop::loops; ++loop, work.k_blocks = work.plane_blocks = p.schedule.second_blocks) {
        if (plan.shared) Operand::template load<true>(ring, maps, plan, loop, work, first_row, rows, k_step);
        else Operand::template load<false>(ring, maps, plan, loop, work, first_row, rows, k_step);
      }
    }
    // A block must outlive its partner's last arrivals on its barriers.
    if (IsA && p.schedule.paired()) ring.drain();
  }

  static TM_DEVICE void consume(const Params& p, Ring<Cfg>& ring, Turns& turns, u8* panels, u32 warp) {
    const u32 group = warp / kGroupWarps;
    const u32 group_row = Cfg::ping_pong ? 0 : group * Cfg::strips * 64;
    Finisher finisher(p.epilogue, p.sizes, p.result_maps, panels);
    ptx::wait_for_previous_kernel();

    u32 visited = 0;
    for (WorkList<Cfg> list(p.order, p.schedule); !list.done(); list.advance(), ++visited) {
      const Work work = list.current();
      const u32 k_blocks[2] = {work.k_blocks, Loop::loops > 1 ? p.schedule.second_blocks : 0};
      if (Cfg::ping_pong && visited % 2 != group) {
        ring.skip(k_blocks[0] + k_blocks[1]);
        continue;
      }
      const Tile origin{work.tile.batch, work.tile.row + group_row + warp % kGroupWarps * kStripRows, work.tile.column};
      auto inputs = finisher.prefetch(origin);

      typename Loop::Accumulators sums;
      if constexpr (Cfg::ping_pong) turns.wait(group, visited / 2);
      Loop::multiply(sums, ring, k_blocks, group_row, [&] {
        if constexpr (Cfg::ping_pong) turns.pass(group);
      });

      if constexpr (Cfg::sums_in_cluster)
        if (p.schedule.cluster_slices.value > 1 &&
            !gather_partials(sums, ring.memory(), p.schedule.cluster_slices, warp))
          break;
      finisher.finish(inputs, sums);
    }
    finisher.drain();
  }
};

}  // namespace tilemm
