// Merges the partials of some reductions, and runs the maths that follows them, as an epilogue with no product.
//
// A block takes `width` neighbouring elements of the reduced result. Each element has threads / width helpers,
// which take its parts in turn, and then merge their states in a tree through shared memory.
#pragma once
#include "epilogue/epilogue.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct Finish {
  struct Params { TM_FIELDS(FinishParams); };

  struct Place {
    u64 element;
    Batch batch;
    u32 row, column;
    u8* shared;
  };

  template <class Input>
  static TM_DEVICE auto read(const Input& input, const Params&, const Place& place) {
    return input.load(place.batch, place.row, place.column);
  }

  // Only an element's first helper gets its true value. The planner gives each helper at least one part.
  template <class Kind>
  static TM_DEVICE auto read(const Partials<Kind>& partials, const Params& p, const Place& place) {
    constexpr u32 kGroup = 8;  // all of a group's loads are under way before the first merge has to wait
    const u32 helper = ptx::thread_index() / p.width, helpers = Cfg::threads / p.width;
    const auto load = [&](u64 part) {
      return ptx::load_global(partials.states + smaller(part, p.parts - 1) * p.elements + place.element);
    };
    auto state = load(helper);
#pragma unroll 1
    for (u64 first = helper + helpers; first < p.parts; first += kGroup * helpers) {
      decltype(state) group[kGroup];
#pragma unroll
      for (u32 i = 0; i < kGroup; ++i) group[i] = load(first + i * helpers);
#pragma unroll
      for (u32 i = 0; i < kGroup; ++i)
        if (first + i * helpers < p.parts) state = Kind::merge(state, group[i]);
    }

    auto* const own = reinterpret_cast<decltype(state)*>(place.shared) + ptx::thread_index();
    for (u32 half = helpers / 2; half > 0; half /= 2) {
      if (helper / half == 1) ptx::store_shared(own, state);
      ptx::sync_block();
      if (helper < half) state = Kind::merge(state, ptx::load_shared(own + half * p.width));
    }
    ptx::sync_block();  // the next reduction uses the same memory
    return Kind::finish(state);
  }

  static TM_DEVICE void run(const Params& p) {
    const u64 wanted = u64(ptx::block_index()) * p.width + ptx::thread_index() % p.width;
    const u64 element = smaller(wanted, p.elements - 1), line = element / p.sizes.n, batch = line / p.sizes.m;
    const Place place{element, {u32(batch / p.inner_batches), u32(batch % p.inner_batches)},
                      u32(line % p.sizes.m), u32(element % p.sizes.n), ptx::shared_memory()};
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();

    const Epilogue& epilogue = p.epilogue;
    const auto row = epilogue.load_row(place.batch, place.row);
    const auto column = epilogue.load_column(place.batch, place.column);
    const auto reduced = epilogue.load_element([&](const auto& input) { return read(input, p, place); });
    if (wanted >= p.elements || ptx::thread_index() >= p.width) return;
    const typename Epilogue::Values values[1] = {epilogue.apply({}, row, column, reduced)};
    store_results(epilogue, p.sizes, place.batch, place.row, place.column, values);
  }
};

}  // namespace tilemm
