// Reduces the values that one warp holds in registers, and stores one partial for each row, each column, or all.
// Warps never wait for each other here: the finishing kernel merges their partials.
//
// A thread's values come in patches: first down and then across, or, with no reduction down columns, in either order.
// A `Layout` tells where they lie:
//
//   patch_rows, patch_columns         of one thread's patch
//   patches_down, patches_across
//   thread_columns                    how many columns a thread has: its last patch can be narrower
//   row(i), column(j)                 the thread's i-th row and j-th column, counted from the warp's origin
//   row_lanes, column_lanes           the bits of the lane's index that choose among rows, and among columns
//   rows, columns                     the extent of the warp's part
//   interleaved, row_gap              how many warps share those rows, and how far apart their origins are
#pragma once
#include "epilogue/epilogue.cuh"

namespace tilemm {

// Merges each of a thread's states with those of the lanes that differ from it in `Lanes`, and has one of them
// call `store(number, state)`. While it can, a lane hands half of its states to its partner and keeps the other
// half, so that the shuffles halve at each step.
template <class Kind, u32 Lanes, int Count, class Store>
TM_DEVICE void merge_over_lanes(const typename Kind::State (&states)[Count], Store store, u32 first = 0,
                                bool mine = true) {
  if constexpr (Lanes == 0) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      if (mine) store(first + i, states[i]);
  } else {
    constexpr u32 bit = Lanes & (0 - Lanes);
    constexpr int given = Count % 2 ? 0 : Count / 2, kept = Count - given;
    const bool upper = ptx::lane_index() & bit;
    typename Kind::State merged[kept];
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const auto low = states[i], high = states[given + i];
      merged[i] = Kind::merge(upper ? high : low, shuffle_words(upper ? low : high, ptx::lane_index() ^ bit));
    }
    merge_over_lanes<Kind, Lanes - bit>(merged, store, first + upper * given, mine && (given || !upper));
  }
}

template <class Epilogue, class Layout>
using Patch = typename Epilogue::Values[Layout::patch_rows][Layout::patch_columns];

// Holds the states of reduction number `Which`, and of those after it.
template <class Epilogue, class Layout, int Which = 0, bool Exists = (Which < Epilogue::reductions)>
class WarpReductions {
 public:
  TM_DEVICE void add(const Epilogue&, const Sizes&, Tile, const Patch<Epilogue, Layout>&, int, int) {}
};

template <class Epilogue, class Layout, int Which>
class WarpReductions<Epilogue, Layout, Which, true> {
  using Plan = decltype(static_cast<Epilogue*>(nullptr)->reduction(Index<Which>{}));
  using Kind = typename Plan::Kind;
  using State = typename Kind::State;
  using T = decltype(Kind::padding());
  static constexpr int R = Layout::patch_rows, C = Layout::patch_columns, kRows = Layout::patches_down * R;

 public:
  // Takes the patch that is number `down` and `across`. The last one of a row or column of patches stores.
  TM_DEVICE void add(const Epilogue& epilogue, const Sizes& sizes, Tile origin, const Patch<Epilogue, Layout>& patch,
                     int down, int across) {
    const Part part{epilogue.reduction(Index<Which>{}), sizes, origin};
    T values[R][C];
#pragma unroll
    for (int i = 0; i < R * C; ++i) {
      const bool exists = across * C + i % C < Layout::thread_columns;
      values[i / C][i % C] = exists ? patch[i / C][i % C].reduction(Index<Which>{}) : Kind::padding();
    }
    if (part.is_ragged()) {
#pragma unroll
      for (int i = 0; i < R * C; ++i)
        if ((Plan::down && !part.has_row(down * R + i / C)) || (Plan::across && !part.has_column(across * C + i % C)))
          values[i / C][i % C] = Kind::padding();
    }

    if constexpr (Plan::across) add_to_rows(part, values, down, across);
    else if constexpr (Plan::down) add_to_columns(part, values, down, across);
    else store_each(part, values, down, across);
    rest_.add(epilogue, sizes, origin, patch, down, across);
  }

 private:
  struct Part {
    Plan plan;
    const Sizes& sizes;
    Tile origin;

    TM_DEVICE u32 row(u32 i) const { return origin.row + Layout::row(i); }
    TM_DEVICE u32 column(u32 j) const { return origin.column + Layout::column(j); }
    TM_DEVICE bool has_row(u32 i) const { return row(i) < sizes.m; }
    TM_DEVICE bool has_column(u32 j) const { return j < Layout::thread_columns && column(j) < sizes.n; }
    TM_DEVICE bool is_ragged() const {
      return (Plan::down && origin.row + Layout::rows > sizes.m) ||
             (Plan::across && origin.column + Layout::columns > sizes.n);
    }

    // A reduced axis takes the number of the warp's part in place of `i` or `j`.
    TM_DEVICE void store(u32 i, u32 j, State state) const {
      const u32 group = origin.row / Layout::rows;
      const u32 part_down = group * Layout::interleaved + origin.row % Layout::rows / Layout::row_gap;
      if ((Plan::down ? group * Layout::rows < sizes.m : has_row(i)) &&
          (Plan::across ? origin.column < sizes.n : has_column(j)))
        plan.store(origin.batch, Plan::down ? part_down : row(i),
                   Plan::across ? origin.column / Layout::columns : column(j), state);
    }
  };

  template <u32 N, class Exists>
  static TM_DEVICE u32 count_of(Exists exists) {
    u32 count = 0;
#pragma unroll
    for (u32 i = 0; i < N; ++i) count += exists(i);
    return count;
  }

  TM_DEVICE void add_to_rows(const Part& part, const T (&values)[R][C], int down, int across) {
#pragma unroll
    for (int i = 0; i < R; ++i) {
      const auto count = [&] {
        const bool is_left_out = Plan::down && !part.has_row(down * R + i);
        return is_left_out ? 0 : count_of<C>([&](u32 j) { return part.has_column(across * C + j); });
      };
      const State run = state_of<Kind>(values[i], [&](u32 j) { return part.column(across * C + j); }, count);
      states_[down * R + i] = across ? Kind::merge(states_[down * R + i], run) : run;
    }
    if (down < Layout::patches_down - 1 || across < Layout::patches_across - 1) return;
    const auto store = [&](u32 i, State state) { part.store(i, 0, state); };
    if constexpr (Plan::down) {
      const State all[1] = {merge_tree<kRows>(states_, [](State a, State b) { return Kind::merge(a, b); })};
      merge_over_lanes<Kind, kWarpSize - 1>(all, store);
    } else {
      merge_over_lanes<Kind, Layout::column_lanes>(states_, store);
    }
  }

  TM_DEVICE void add_to_columns(const Part& part, const T (&values)[R][C], int down, int across) {
#pragma unroll
    for (int j = 0; j < C; ++j) {
      T column[R];
#pragma unroll
      for (int i = 0; i < R; ++i) column[i] = values[i][j];
      const auto count = [&] { return count_of<R>([&](u32 i) { return part.has_row(down * R + i); }); };
      const State run = state_of<Kind>(column, [&](u32 i) { return part.row(down * R + i); }, count);
      states_[j] = down ? Kind::merge(states_[j], run) : run;
    }
    if (down == Layout::patches_down - 1)
      merge_over_lanes<Kind, Layout::row_lanes>(states_,
                                                [&](u32 j, State state) { part.store(0, across * C + j, state); });
  }

  static TM_DEVICE void store_each(const Part& part, const T (&values)[R][C], int down, int across) {
#pragma unroll
    for (int i = 0; i < R * C; ++i) {
      const T value[1] = {values[i / C][i % C]};
      const auto position = [&](int) { return part.plan.position(part.origin.batch, 0, 0); };
      part.store(down * R + i / C, across * C + i % C, state_of<Kind>(value, position, [] { return 1; }));
    }
  }

  State states_[Plan::across ? kRows : C];
  WarpReductions<Epilogue, Layout, Which + 1> rest_;
};

}  // namespace tilemm
