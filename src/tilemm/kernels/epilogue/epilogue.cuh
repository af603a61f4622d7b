// How a kernel uses the Epilogue that generator.py generates from the user's function. An Epilogue has:
//
//   Accumulator, Accumulators          the type of a product, and one value of each product
//   load_row           the inputs that are the same along a row, as a Row
//   load_column        the inputs that are the same down a column, as a Column
//   load_element       the other inputs, as an Element, each through a function that the kernel supplies
//   apply              the maths, from those three and the Accumulators to the Values
//   result(i)          where Values::result(i) is stored
//   reduction(i)       how Values::reduction(i) is reduced, and where its partials go
//
// Where a tile spans whole rows, `for_each_row_reduction` tells how Values::reduction(i) becomes a member of the Row,
// and `finish_row` does the maths that follows from those alone.
//
// So the user's function sees values and positions, and never which thread holds what.
#pragma once
#include "epilogue/reductions.cuh"
#include "epilogue/sieve.cuh"
#include "common/tile_order.cuh"

namespace tilemm {

template <class Epilogue, int Which>
using ResultElement = typename decltype(static_cast<Epilogue*>(nullptr)->result(Index<Which>{}))::Element;

// Stores N neighbours of a row that exists, as far as they lie inside it.
template <class T, int Width, int N>
TM_DEVICE void store_run(Result<T, Width> result, Sizes sizes, Batch batch, u32 row, u32 column, Vector<T, N> run) {
  if constexpr (Width == 0) {
    if (column == 0) ptx::store_global(result.at(batch, row, 0), run.at[0]);
  } else if constexpr (N > 1 && Width >= N) {
    result.strides.column = 1;  // known already, but this way the compiler knows too
    if (column < sizes.n) ptx::store_global(reinterpret_cast<Vector<T, N>*>(result.at(batch, row, column)), run);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (column + i < sizes.n) ptx::store_global(result.at(batch, row, column + i), run.at[i]);
  }
}

template <class T, int N>
TM_DEVICE void store_run(const Mirror<T>& mirror, Sizes sizes, Batch batch, u32 row, u32 column, Vector<T, N> run) {
  if ((row ^ column) >= mirror.square) store_run(mirror.result, sizes, batch, row, column, run);
}

// Rounds and stores each result of N neighbours.
template <class Epilogue, int N>
TM_DEVICE void store_results(const Epilogue& epilogue, Sizes sizes, Batch batch, u32 row, u32 column,
                             const typename Epilogue::Values (&values)[N]) {
  if constexpr (Epilogue::sieves) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (values[i].result1 && column + i < sizes.n)
        raise_flag(epilogue, epilogue.result0.strides.offset(batch, row, column + i));
  }
  for_each_index<Epilogue::results - Epilogue::sieves>([&](auto which) {
    using T = ResultElement<Epilogue, decltype(which)::value>;
    Vector<T, N> run;
#pragma unroll
    for (int i = 0; i < N; ++i) run.at[i] = convert<T>(values[i].result(which));
    store_run(epilogue.result(which), sizes, batch, row, column, run);
  });
}

}  // namespace tilemm
