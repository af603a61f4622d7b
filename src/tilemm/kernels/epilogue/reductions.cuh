// The kinds of reduction. ir/reductions.py gives their meaning on the host.
//
// A kernel reduces its own part of the matrix to a State, and stores that as a partial. finish.cuh merges the
// partials. Every merge gives the same bits for both orders of its arguments, and none depends on timing.
#pragma once
#include "common/arrays.cuh"

namespace tilemm {

// Merges states in a tree, which keeps the chains of dependent instructions, and of rounding errors, short.
template <int Count, class State, class Merge>
TM_DEVICE State merge_tree(const State* states, Merge merge) {
  if constexpr (Count == 1) return states[0];
  else return merge(merge_tree<Count / 2>(states, merge), merge_tree<Count - Count / 2>(states + Count / 2, merge));
}

// A kind whose state is just a value. `Op` gives the padding, which changes nothing, and `combine`.
template <class T, class Op>
struct Folding {
  struct alignas(larger<int>(4, sizeof(T))) State { T value; };

  static TM_DEVICE State merge(State a, State b) { return {Op::combine(a.value, b.value)}; }
  static TM_DEVICE T finish(State state) { return state.value; }

  // `position(i)` is the place of values[i] along the reduced axis. It grows with i.
  template <int N, class Position>
  static TM_DEVICE State of(const T (&values)[N], Position) {
    return {merge_tree<N>(values, [](T a, T b) { return Op::combine(a, b); })};
  }
};

template <class T>
struct Sum : Folding<T, Sum<T>> {
  static TM_DEVICE T padding() { return 0; }
  static TM_DEVICE T combine(T a, T b) { return add_wrapping(a, b); }
};

template <class T>
struct Max : Folding<T, Max<T>> {
  static TM_DEVICE T padding() { return lowest<T>(); }
  static TM_DEVICE T combine(T a, T b) { return max_or_nan(a, b); }
};

template <class T>
struct Min : Folding<T, Min<T>> {
  static TM_DEVICE T padding() { return highest<T>(); }
  static TM_DEVICE T combine(T a, T b) { return min_or_nan(a, b); }
};

// The position of the first extreme value. NaN beats every number. Padding comes last, and so loses its ties.
template <class T, bool Highest>
struct ArgExtreme {
  struct alignas(sizeof(T) == 8 ? 16 : 8) State {
    T value;
    u32 position;
  };

  static TM_DEVICE T padding() { return Highest ? lowest<T>() : highest<T>(); }
  static TM_DEVICE bool beats(T a, T b) { return !(Highest ? a <= b : a >= b) & (b == b); }
  static TM_DEVICE State choose(bool second, State a, State b) {
    return {second ? b.value : a.value, second ? b.position : a.position};
  }
  static TM_DEVICE State merge(State a, State b) {
    return choose(beats(b.value, a.value) | (!beats(a.value, b.value) & (b.position < a.position)), a, b);
  }
  static TM_DEVICE i64 finish(State state) { return state.position; }

  template <int N, class Position>
  static TM_DEVICE State of(const T (&values)[N], Position position) {
    if constexpr (is_same<T, float> && N >= 8) {
      const float best = Choose<Highest, Max<T>, Min<T>>::of(values, position).value;
      return {best, position(first_equal(values, best))};
    } else {
      State states[N];
#pragma unroll
      for (int i = 0; i < N; ++i) states[i] = {values[i], position(i) - position(0)};
      const State best = merge_tree<N>(states, [](State a, State b) { return choose(beats(b.value, a.value), a, b); });
      return {best.value, best.position + position(0)};
    }
  }

  // A tournament stalls on its few predicate registers. Here each match adds a power of two to a float, the first
  // the largest, so the exponent names it. One comparison, with the float next to the best, serves NaN too.
  template <int N>
  static TM_DEVICE u32 first_equal(const float (&values)[N], float best) {
    static_assert(N <= 24);
    const i32 bits = bit_cast<i32>((Highest ? -best : best) + 0.0f);
    const float limit = best != best ? lowest<float>() : bit_cast<float>(bits + (bits >> 31 | 1));
    float matches[2] = {};
#pragma unroll
    for (int i = 0; i < N; ++i)
      matches[i % 2] = fma(float(!((Highest ? -values[i] : values[i]) >= limit)), 1.0f / (1 << i), matches[i % 2]);
    return 127 - (bit_cast<u32>(matches[0] + matches[1]) >> 23);
  }
};

template <class T> using Argmax = ArgExtreme<T, true>;
template <class T> using Argmin = ArgExtreme<T, false>;

// The sum of exp(x - max x), in one pass: a state's sum is scaled down whenever its maximum grows.
template <class T>
struct SumExp {
  struct alignas(2 * sizeof(T)) State { T largest, sum; };

  static TM_DEVICE T padding() { return lowest<T>(); }
  static TM_DEVICE T shift(T largest) { return fabs(largest) < highest<T>() ? largest : T(0); }  // inf - inf is NaN
  // The instruction's error is about that of adding the term to the sum.
  static TM_DEVICE float term(float x) { return ptx::exp2_approx(x * 1.44269504f); }
  static TM_DEVICE double term(double x) { return exp(x); }

  static TM_DEVICE State merge(State a, State b) {
    const T largest = max_or_nan(a.largest, b.largest), by = shift(largest);
    return {largest, a.sum * term(a.largest - by) + b.sum * term(b.largest - by)};
  }
  static TM_DEVICE T finish(State state) { return state.sum + (state.largest - state.largest); }

  template <int N, class Position>
  static TM_DEVICE State of(const T (&values)[N], Position position) {
    const T largest = Max<T>::of(values, position).value, by = shift(largest);
    T terms[N];
#pragma unroll
    for (int i = 0; i < N; ++i) terms[i] = term(values[i] - by);
    return {largest, Sum<T>::of(terms, position).value};
  }
};

template <class T>
struct LogSumExp : SumExp<T> {
  static TM_DEVICE T finish(typename SumExp<T>::State state) {
    return SumExp<T>::shift(state.largest) + log(state.sum);
  }
};

// The sum of (x - mean x)^2, in one pass. Parts are merged as Chan, Golub and LeVeque do it, so nothing cancels.
template <class T>
struct Spread {
  // The mean is origin + offset, where origin is one of the values. As one number it would be rounded at its own
  // size, which can be far above that of the gaps between the parts' means.
  struct alignas(16) State { T count, origin, offset, squares; };

  static TM_DEVICE T padding() { return 0; }  // no number could stand for a missing value: see `state_of`

  static TM_DEVICE bool leads(State a, State b) {
    return a.count != b.count ? a.count > b.count : a.origin != b.origin ? a.origin < b.origin : a.offset < b.offset;
  }
  static TM_DEVICE State merge(State a, State b) {
    const State kept = leads(a, b) ? a : b, added = leads(a, b) ? b : a;
    const T count = a.count + b.count;
    const T gap = added.count > 0 ? (added.origin - kept.origin) + (added.offset - kept.offset) : T(0);
    const T step = gap * (added.count / larger(count, T(1)));
    return {count, kept.origin, kept.offset + step, a.squares + b.squares + gap * step * kept.count};
  }
  static TM_DEVICE T finish(State state) { return state.squares; }

  // The first `count` values exist.
  template <int N>
  static TM_DEVICE State of_first(const T (&values)[N], u32 count) {
    T terms[N];
#pragma unroll
    for (u32 i = 0; i < N; ++i) terms[i] = i < count ? values[i] - values[0] : T(0);
    const T offset = count ? Sum<T>::of(terms, 0).value / T(count) : T(0);
#pragma unroll
    for (u32 i = 0; i < N; ++i) terms[i] = i < count ? (terms[i] - offset) * (terms[i] - offset) : T(0);
    return {T(count), values[0], offset, Sum<T>::of(terms, 0).value};
  }
};

// The state of some values, of which `count()` exist. The others are the kind's padding, and come last.
template <class Kind, class T, int N, class Position, class Count>
TM_DEVICE typename Kind::State state_of(const T (&values)[N], Position position, Count count) {
  if constexpr (is_same<Kind, Spread<T>>) return Kind::of_first(values, count());
  else return Kind::of(values, position);
}

// One reduction of a main kernel. It runs `Down` the columns, `Across` the rows, both, or along batch axes only.
// On each reduced axis, `partials` is indexed by the number of the part, and no longer by the element.
template <class Kind_, bool Down, bool Across>
struct Reduction {
  using Kind = Kind_;
  using State = typename Kind::State;
  static constexpr bool down = Down, across = Across;

  TM_FIELDS(Reduction);

  TM_DEVICE u32 position(Batch batch, u32 row, u32 column) const {
    return Across ? column : Down ? row : batch.outer * reduced.outer + batch.inner * reduced.inner;
  }
  TM_DEVICE void store(Batch batch, u32 row, u32 column, State state) const {
    ptx::store_global(partials.at(batch, row, column), state);
  }
};

// The same partials as an input of the finishing kernel: [part][element of the reduced result].
template <class Kind>
struct Partials { TM_FIELDS(Partials); };

}  // namespace tilemm
