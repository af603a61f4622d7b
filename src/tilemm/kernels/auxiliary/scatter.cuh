// Adds each of k terms to the row that its index names: a product whose A has a single 1 in each column.
//
// A block owns some rows of the result, and each of its warps some of their columns. The warps look through the indices
// together, and mark the terms for those rows. Then each adds the marked terms in their order, with no atomics.
#pragma once
#include "auxiliary/pointwise.cuh"

namespace tilemm {

// Walks through the set bits of `Words` words in shared memory, the lowest first. A warp's lanes do so together.
template <u32 Words>
class Marks {
 public:
  static constexpr u32 kEnd = Words * 32;

  TM_DEVICE explicit Marks(const u32* words) : words_(words) {}

  TM_DEVICE u32 next() {
    if (!bits_) {
      for (; !lanes_; read_ += kWarpSize) {
        if (read_ == Words) return kEnd;
        own_ = ptx::load_shared(words_ + read_ + ptx::lane_index());
        lanes_ = ptx::ballot(own_ != 0);
      }
      const u32 lane = take_lowest(lanes_);
      word_ = read_ - kWarpSize + lane;
      bits_ = ptx::shuffle(own_, lane);
    }
    return 32 * word_ + take_lowest(bits_);
  }

 private:
  static TM_DEVICE u32 take_lowest(u32& bits) {
    const u32 lowest = ptx::lowest_bit(bits);
    bits &= bits - 1;
    return lowest;
  }

  const u32* const words_;
  u32 read_ = 0, own_ = 0, lanes_ = 0;  // the words that were read, this lane's last, and the lanes that have more
  u32 word_ = 0, bits_ = 0;             // the current word, and what is left of it
};

template <class Cfg, class Epilogue>
struct Scatter {
  using Accumulator = typename Epilogue::Accumulator;
  using Layout = typename Pointwise<Cfg, Epilogue>::WarpLayout;
  using RoundMarks = Marks<Cfg::warps * kWarpSize>;  // a word from each thread
  static constexpr u32 kRows = Layout::rows, kRound = RoundMarks::kEnd;
  static constexpr u32 kIndicesAtOnce = 8, kTermsAtOnce = 4;  // loads that are under way before the first is needed

  struct Params { TM_FIELDS(ScatterParams); };

  // Counted from the block's first row. Another block's row gives kRows or more.
  static TM_DEVICE u64 row_of(const Params& p, Tile origin, u32 term) {
    return from_the_start(p.indices.load(origin.batch, 0, smaller(term, p.k - 1)), p.sizes.m) - origin.row;
  }

  // A warp looks at 32 x 32 terms from `first` on. Lane l returns the marks of the l-th 32.
  static TM_DEVICE u32 mark(const Params& p, Tile origin, u32 first) {
    u32 own = 0;
#pragma unroll 1
    for (u32 word = 0; word < kWarpSize && first + 32 * word < p.k; word += kIndicesAtOnce) {
      const u32 term = first + 32 * word + ptx::lane_index();
      u64 rows[kIndicesAtOnce];
#pragma unroll
      for (u32 i = 0; i < kIndicesAtOnce; ++i) rows[i] = row_of(p, origin, term + 32 * i);
#pragma unroll
      for (u32 i = 0; i < kIndicesAtOnce; ++i) {
        const u32 marks = ptx::ballot(rows[i] < kRows && term + 32 * i < p.k);
        if (word + i == ptx::lane_index()) own = marks;
      }
    }
    return own;
  }

  static TM_DEVICE void add_marked(Accumulator (&acc)[kRows][4], const Params& p, Tile origin, u32 first,
                                   RoundMarks marks) {
    for (u32 marked = marks.next(); marked != RoundMarks::kEnd;) {
      u32 rows[kTermsAtOnce];
      typename Cfg::Element runs[kTermsAtOnce][4] = {};
#pragma unroll
      for (u32 t = 0; t < kTermsAtOnce; ++t) {
        rows[t] = kRows;
        if (marked == RoundMarks::kEnd) continue;
        rows[t] = u32(row_of(p, origin, first + marked));
#pragma unroll
        for (u32 j = 0; j < 4; ++j)
          runs[t][j] =
              p.terms.load(origin.batch, smaller(origin.column + Layout::column(j), p.sizes.n - 1), first + marked);
        marked = marks.next();
      }
#pragma unroll
      for (u32 t = 0; t < kTermsAtOnce; ++t) {
        if (rows[t] == kRows) break;
#pragma unroll
        for (u32 i = 0; i < kRows * 4; ++i)
          if (i / 4 == rows[t]) acc[i / 4][i % 4] = add_wrapping(acc[i / 4][i % 4], Accumulator(widen(runs[t][i % 4])));
      }
    }
  }

  static TM_DEVICE void run(const Params& p) {
    Tile origin = begin_block(p.order);
    const u32 warp = ptx::warp_index();
    origin.column += warp * Layout::columns;
    const bool has_columns = origin.column < p.sizes.n;
    u32* const words = reinterpret_cast<u32*>(ptx::shared_memory());
    Accumulator acc[kRows][4] = {};
#pragma unroll 1
    for (u32 first = 0; first < p.k; first += kRound) {
      const u32 own = mark(p, origin, first + warp * 32 * kWarpSize);
      if (first) ptx::sync_block();  // the last round's marks have been read
      ptx::store_shared(words + ptx::thread_index(), own);
      ptx::sync_block();
      if (has_columns) add_marked(acc, p, origin, first, RoundMarks(words));
    }
    if (has_columns)
      finish_runs<Layout>(p.epilogue, p.sizes, origin,
                          [&](int i, int j) { return typename Epilogue::Accumulators{{acc[i][j]}}; });
  }
};

}  // namespace tilemm
