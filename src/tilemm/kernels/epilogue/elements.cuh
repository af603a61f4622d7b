// The epilogue of a block that has one thread for each element of its tile, row by row.
#pragma once
#include "epilogue/epilogue.cuh"

namespace tilemm {

// Every thread puts its state in shared memory, and the first of each row, column or tile merges them in order.
template <int Rows, int Columns, class Plan, class T>
TM_DEVICE void reduce_in_block(const Plan& plan, Sizes sizes, Tile tile, T value, u8* shared) {
  using Kind = typename Plan::Kind;
  auto* const states = reinterpret_cast<typename Kind::State*>(shared) + ptx::thread_index();
  const u32 row = tile.row + ptx::thread_index() / Columns, column = tile.column + ptx::thread_index() % Columns;
  const T own[1] = {value};
  auto state = state_of<Kind>(own, [&](int) { return plan.position(tile.batch, row, column); }, [] { return 1; });
  ptx::store_shared(states, state);
  ptx::sync_block();
  if (row < sizes.m && column < sizes.n && (!Plan::down || row == tile.row) &&
      (!Plan::across || column == tile.column)) {
    const u32 rows = Plan::down ? smaller<u32>(Rows, sizes.m - row) : 1;
    const u32 columns = Plan::across ? smaller<u32>(Columns, sizes.n - column) : 1;
    for (u32 i = 0; i < rows; ++i)
      for (u32 j = i == 0; j < columns; ++j) state = Kind::merge(state, ptx::load_shared(states + i * Columns + j));
    plan.store(tile.batch, Plan::down ? row / Rows : row, Plan::across ? column / Columns : column, state);
  }
  ptx::sync_block();
}

// All the block's threads call this. `shared` has room for a state of each, if there are reductions.
template <int Rows, int Columns, class Epilogue>
TM_DEVICE void finish_element(const Epilogue& epilogue, Sizes sizes, Tile tile, typename Epilogue::Accumulators acc,
                              u8* shared) {
  const u32 row = tile.row + ptx::thread_index() / Columns, column = tile.column + ptx::thread_index() % Columns;
  typename Epilogue::Values values[1] = {};
  if (row < sizes.m && column < sizes.n) {
    const auto element = epilogue.load_element([&](const auto& input) { return input.load(tile.batch, row, column); });
    values[0] =
        epilogue.apply(acc, epilogue.load_row(tile.batch, row), epilogue.load_column(tile.batch, column), element);
    store_results(epilogue, sizes, tile.batch, row, column, values);
  }
  for_each_index<Epilogue::reductions>([&](auto which) {
    reduce_in_block<Rows, Columns>(epilogue.reduction(which), sizes, tile, values[0].reduction(which), shared);
  });
}

}  // namespace tilemm
