// A stable counting sort of ids, with no atomics. ir/primitives/routing.py says what it gives.
//
// Each block has a chunk of the ids, and each thread an expert. A thread walks through the whole chunk, and so meets
// its expert's ids in their order. A first launch only counts them. With one chunk, the second does that itself.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

template <class Cfg>
struct Sort {
  struct Params { TM_FIELDS(SortParams); };
  using Ids = Vector<u32, 4>;
  struct Shared {
    Ids ids[Cfg::threads / 4];  // the part of the chunk that is being walked
    u32 rows[Cfg::threads];     // where each of those goes
    u32 warp_totals[Cfg::threads / kWarpSize];
  };
  static_assert(sizeof(Shared) <= Cfg::shared_bytes);

  // Calls `meet(place in the part)` for each id of this expert, and `after(choice)` for the thread's own of each part.
  // Invalid ids belong to one more expert.
  template <class Meet, class After>
  static TM_DEVICE void walk(const Params& p, Shared& shared, u32 expert, Meet meet, After after) {
    const u32 start = ptx::block_index() * p.chunk, end = smaller(start + p.chunk, p.choices);
#pragma unroll 1
    for (u32 first = start; first < end; first += Cfg::threads) {
      const u32 choice = first + ptx::thread_index();
      u32 own = ~0u, column = choice;
      if (const u32 token = p.per_token.take_quotient(column); choice < end)
        own = u32(smaller<u64>(i64(p.ids.load({}, token, column)), p.experts));
      ptx::store_shared(reinterpret_cast<u32*>(shared.ids) + ptx::thread_index(), own);
      ptx::sync_block();
#pragma unroll 4
      for (u32 four = 0; expert <= p.experts && 4 * four < smaller<u32>(end - first, Cfg::threads); ++four) {
        const Ids ids = ptx::load_shared(shared.ids + four);
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
          if (ids.at[i] == expert) meet(4 * four + i);
      }
      ptx::sync_block();
      if (choice < end) after(choice, own);
    }
  }

  static TM_DEVICE u32 count(const Params& p, Shared& shared, u32 expert) {
    u32 found = 0;
    walk(p, shared, expert, [&](u32) { ++found; }, [](u32, u32) {});
    return found;
  }

  // The sum of the values of the threads before this one. `total` grows by the sum of all.
  static TM_DEVICE u32 sum_before(Shared& shared, u32 value, u32& total) {
    const u32 lane = ptx::lane_index(), warp = ptx::thread_index() / kWarpSize;
    u32 up_to_here = value;
#pragma unroll
    for (u32 step = 1; step < kWarpSize; step *= 2) {
      const u32 earlier = ptx::shuffle(up_to_here, (lane - step) % kWarpSize);
      up_to_here += lane >= step ? earlier : 0;
    }
    if (lane == kWarpSize - 1) ptx::store_shared(shared.warp_totals + warp, up_to_here);
    ptx::sync_block();
    u32 before = total + up_to_here - value;
#pragma unroll
    for (u32 other = 0; other < Cfg::threads / kWarpSize; ++other) {
      const u32 sum = ptx::load_shared(shared.warp_totals + other);
      before += other < warp ? sum : 0;
      total += sum;
    }
    return before;
  }

  static TM_DEVICE void store_links(const Params& p, u32 choice, u32 expert, u32 row) {
    const bool is_valid = expert < p.experts;
    u32 own = is_valid ? choice : p.choices;
    ptx::store_global(p.row_of_choice + choice, is_valid ? row : p.choices);
    ptx::store_global(p.choice_of_row + row, own);
    ptx::store_global(p.token_of_row + row, p.per_token.take_quotient(own));
    ptx::store_global(p.expert_of_row + row, expert);
  }

  static TM_DEVICE void place(const Params& p, Shared& shared, u32 expert, u32& rows_so_far) {
    u32 size = p.chunks == 1 ? count(p, shared, expert) : 0, in_earlier_chunks = 0;
    if (p.chunks > 1 && expert <= p.experts) {
#pragma unroll 16
      for (u32 chunk = 0; chunk < p.chunks; ++chunk) {
        const u32 found = ptx::load_global(p.counts + u64(chunk) * (p.experts + 1) + expert);
        size += found;
        in_earlier_chunks += chunk < ptx::block_index() ? found : 0;
      }
    }
    if (ptx::block_index() == 0 && expert < p.experts) ptx::store_global(p.sizes + expert, size);
    u32 next = sum_before(shared, size, rows_so_far) + in_earlier_chunks;
    const u32 first_expert = expert - ptx::thread_index();
    const auto give_next_row = [&](u32 place) { ptx::store_shared(shared.rows + place, next++); };
    walk(p, shared, expert, give_next_row, [&](u32 choice, u32 id) {
      if (id - first_expert < Cfg::threads)
        store_links(p, choice, id, ptx::load_shared(shared.rows + ptx::thread_index()));
    });
  }

  static TM_DEVICE void run(const Params& p) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    u32 rows_so_far = 0;
#pragma unroll 1
    for (u32 first = 0; first <= p.experts; first += Cfg::threads) {
      const u32 expert = first + ptx::thread_index();
      if (!p.only_counts) {
        place(p, shared, expert, rows_so_far);
      } else if (const u32 found = count(p, shared, expert); expert <= p.experts) {
        ptx::store_global(p.counts + u64(ptx::block_index()) * (p.experts + 1) + expert, found);
      }
    }
  }
};

}  // namespace tilemm
