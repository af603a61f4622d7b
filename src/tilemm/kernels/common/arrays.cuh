// Arrays in global memory, as a kernel's parameters describe them. params.py declares the fields.
#pragma once
#include "common/numbers.cuh"

namespace tilemm {

struct Batch { TM_FIELDS(Batch); };
struct Sizes { TM_FIELDS(Sizes); };

struct Strides {
  TM_FIELDS(Strides);

  TM_DEVICE i64 offset(Batch batch, u32 r, u32 c) const {
    return batch.outer * outer + batch.inner * inner + r * row + c * column;
  }
};

template <class T>
struct Matrix {
  using Element = T;
  TM_FIELDS(Matrix);

  TM_DEVICE T* at(Batch batch, u32 row, u32 column) const { return data + strides.offset(batch, row, column); }
  TM_DEVICE T load(Batch batch, u32 row, u32 column) const { return ptx::load_global(at(batch, row, column)); }
};

// A row or column index. It is read like a matrix, but its value is its own offset.
template <class T>
struct Position {
  TM_FIELDS(Position);

  TM_DEVICE T load(Batch batch, u32 row, u32 column) const { return T(start + strides.offset(batch, row, column)); }
};

// A negative index counts from the end. One that is out of range comes out as `size` or more.
TM_DEVICE u64 from_the_start(i64 index, i64 size) { return u64(index < 0 ? index + size : index); }

// What a gather reads. It is loaded like a matrix, but gives a place, from which the maths then takes an element.
template <class T>
struct Table {
  TM_FIELDS(Table);

  TM_DEVICE const T* load(Batch batch, u32 row, u32 column) const { return firsts.at(batch, row, column); }

  template <class Wide>
  TM_DEVICE Wide take(const T* first, i64 index, Wide missing) const {
    const u64 position = from_the_start(index, size);
    return position < u64(size) ? widen(ptx::load_global(first + i64(position) * stride)) : missing;
  }
};

// An aligned row-major input that a kernel may fetch into shared memory ahead of its use. `Number` counts the
// fetched inputs before it, and `Before` adds up their elements' sizes.
template <class T, int Number, int Before>
struct Fetched : Matrix<T> {};

// An input that can be read in aligned runs of 4, even where a row ends inside one.
template <class T>
struct InRuns : Matrix<T> {};

template <class T>
struct PlaceInRun {
  const T* run;
  int number;
};

// A table that has such runs wherever an index leads. If a run has one index, the compiler makes one load of it.
template <class T>
struct TableInRuns : Table<T> {
  template <class Wide>
  TM_DEVICE Wide take(PlaceInRun<T> first, i64 index, Wide missing) const {
    const u64 position = from_the_start(index, this->size);
    const bool exists = position < u64(this->size);
    const T* run = first.run + i64(exists ? position : 0) * this->stride;
    const Wide found = widen(ptx::load_global(reinterpret_cast<const Vector<T, 4>*>(run)).at[first.number]);
    return exists ? found : missing;
  }
};

// A result. One store can hold `Width` neighbours of a row. With 0, a row has one value.
template <class T, int Width>
struct Result : Matrix<T> {
  static constexpr bool runs_along_rows = Width > 1, one_for_a_row = Width == 0;
};

// The transpose of a symmetric product's result. The squares on the diagonal are computed whole, and skip it.
template <class T>
struct Mirror {
  using Element = T;
  static constexpr bool one_for_a_row = false;
  TM_FIELDS(Mirror);
};

template <class T>
struct Scalar { TM_FIELDS(Scalar); };

}  // namespace tilemm
