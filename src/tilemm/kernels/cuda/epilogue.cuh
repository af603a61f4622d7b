// How a kernel uses the Epilogue that epilogue.py generates from the user's function. An Epilogue has:
//
//   Sum, Result        the types of the product and of what is stored
//   load_row           the inputs that are the same along a row, as a Row
//   load_column        the inputs that are the same down a column, as a Column
//   load_element       the other inputs, as an Element, each through a function that the kernel supplies
//   apply              the maths, from those three and the product
//   result             where the values go, and `store_width`: how many neighbours one store can hold
//
// So the user's function sees values and positions, and never which thread holds what.
#pragma once
#include "tile_order.cuh"

namespace tilemm {

// The parameters of every kernel that reads its operands through pointers.
template <class Cfg, class Epilogue>
struct PointerParams {
  Matrix<typename Cfg::A> a;  // m x k
  Matrix<typename Cfg::B> b;  // n x k: both operands have k along their rows, so one loader serves both
  Sizes sizes;
  TileOrder order;
  Epilogue epilogue;
};

// The opening of a kernel that gives each block one tile.
TM_DEVICE Tile begin_block(const TileOrder& order) {
  const Tile tile = order.locate(ptx::block_index());
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  return tile;
}

template <class Epilogue>
TM_DEVICE auto load_element(const Epilogue& epilogue, Batch batch, u32 row, u32 column) {
  return epilogue.load_element([&](const auto& input) { return input.load(batch, row, column); });
}

// Stores N neighbours of a row that exists, as far as they lie inside it.
template <class Epilogue, class T, int N>
TM_DEVICE void store_run(const Epilogue& epilogue, Sizes sizes, Batch batch, u32 row, u32 column, Vector<T, N> run) {
  if constexpr (Epilogue::store_width >= N) {
    Matrix<T> result = epilogue.result;
    result.strides.column = 1;  // known already, but this way the compiler knows too
    if (column < sizes.n) ptx::store_global(reinterpret_cast<Vector<T, N>*>(result.at(batch, row, column)), run);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (column + i < sizes.n) ptx::store_global(epilogue.result.at(batch, row, column + i), run.at[i]);
  }
}

// The whole epilogue for runs of 4 neighbours that start in the same column.
template <class Epilogue>
class RunEpilogue {
 public:
  TM_DEVICE RunEpilogue(const Epilogue& epilogue, const Sizes& sizes, Batch batch, u32 column)
      : epilogue_(epilogue), sizes_(sizes), batch_(batch), column_(column) {
#pragma unroll
    for (int i = 0; i < 4; ++i) columns_[i] = epilogue.load_column(batch, inside(i));
  }

  TM_DEVICE void finish(u32 row, const typename Epilogue::Sum* sums) const {
    if (row >= sizes_.m) return;
    const auto row_inputs = epilogue_.load_row(batch_, row);
    Vector<typename Epilogue::Result, 4> results;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      results.at[i] = convert<typename Epilogue::Result>(
          epilogue_.apply(sums[i], row_inputs, columns_[i], load_element(epilogue_, batch_, row, inside(i))));
    store_run(epilogue_, sizes_, batch_, row, column_, results);
  }

 private:
  // Columns past the end read the last one, and are not stored.
  TM_DEVICE u32 inside(int i) const { return smaller(column_ + i, sizes_.n - 1); }

  const Epilogue& epilogue_;
  const Sizes& sizes_;
  const Batch batch_;
  const u32 column_;
  typename Epilogue::Column columns_[4];
};

// The whole epilogue for one element that exists.
template <class Epilogue>
TM_DEVICE void finish_element(const Epilogue& epilogue, Batch batch, u32 row, u32 column, typename Epilogue::Sum sum) {
  const auto value = epilogue.apply(sum, epilogue.load_row(batch, row), epilogue.load_column(batch, column),
                                    load_element(epilogue, batch, row, column));
  ptx::store_global(epilogue.result.at(batch, row, column), convert<typename Epilogue::Result>(value));
}

}  // namespace tilemm
