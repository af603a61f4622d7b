// The epilogue for accumulators that are laid out as the tensor cores leave them, in mma and wgmma alike.
//
// A warp holds strips of 16 rows. In each block of 8 columns, lane l has columns 2 (l % 4) and the next,
// of rows l / 4 and l / 4 + 8: four accumulators, in that order. A second product's blocks follow the first's.
// A strip is finished in panels of 64 columns.
#pragma once
#include "epilogue/warp_reductions.cuh"

namespace tilemm {

constexpr int kStripRows = 16, kPanelColumns = 64, kPanelBlocks = kPanelColumns / 8;

// A lane's part of one panel, ready to store: [block of 8 columns][upper or lower row].
template <class T> using PanelResults = Pair<T>[kPanelBlocks][2];

// Turns one product's accumulators into those of two: its even columns, and then its odd ones. A lane has column l % 4
// of either half from each block, and needs two neighbours from the same block, so a quad's lanes trade in two rounds.
template <class Accumulator, int Count>
TM_DEVICE void separate_columns(Accumulator (&acc)[Count]) {
  const u32 lane = ptx::lane_index(), source = lane / 4 * 4 + lane % 2 * 2;
  const bool odd = lane & 1, later = lane & 2;
  Accumulator separate[Count];
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) {
    const int block = i / 4, half = i / 2 % 2, product = i % 2;
    const Accumulator first = acc[8 * block + i % 4], second = acc[8 * block + 4 + i % 4];
    const Accumulator x = shuffle_words(odd ? second : first, source + later),
              y = shuffle_words(odd ? first : second, source + !later);
    separate[product * Count / 2 + 4 * block + 2 * half] = later ? y : x;
    separate[product * Count / 2 + 4 * block + 2 * half + 1] = later ? x : y;
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) acc[i] = separate[i];
}

// A warp's part of a tile: `Strips` strips, `StripGap` rows apart, of `Columns` columns. tile_order.cuh explains heads.
template <class Epilogue, int Strips, int StripGap, int Columns, u32 HeadColumns = 0>
class FragmentEpilogue {
 public:
  static constexpr int panels = ceil_div(Columns, kPanelColumns);
  static constexpr int blocks_in(int panel) { return smaller(kPanelBlocks, Columns / 8 - panel * kPanelBlocks); }

  // A patch is a lane's part of one panel: see warp_reductions.cuh.
  struct Layout {
    static constexpr int patch_rows = 2, patches_down = Strips;
    static constexpr int patch_columns = 2 * smaller(kPanelBlocks, Columns / 8), patches_across = panels;
    static constexpr int thread_columns = Columns / 4;
    static constexpr u32 row_lanes = 0b11100, column_lanes = 0b00011;
    static constexpr u32 rows = Strips * StripGap, columns = Columns, interleaved = StripGap / kStripRows,
                         row_gap = kStripRows;

    static TM_DEVICE u32 row(u32 i) { return i / 2 * StripGap + i % 2 * 8 + ptx::lane_index() / 4; }
    static TM_DEVICE u32 column(u32 j) { return j / 2 * 8 + j % 2 + ptx::lane_index() % 4 * 2; }
  };
  using Panel = Patch<Epilogue, Layout>;

  // Starts to load the row and column inputs. Made before the main loop, it never waits for them.
  // Positions outside the matrix read its edge, and their values go nowhere.
  TM_DEVICE FragmentEpilogue(const Epilogue& epilogue, const Sizes& sizes, Tile origin)
      : epilogue_(epilogue), sizes_(sizes), origin_(origin) {
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        rows_[strip][half] = epilogue.load_row(origin.batch, smaller(row_of(strip, half), sizes.m - 1));
    // Each lane keeps two columns of a panel, and hands them out by shuffle.
#pragma unroll
    for (int panel = 0; panel < panels; ++panel)
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Tile at = nearest(0, corner(0, panel).column + 2 * ptx::lane_index() + i);
        columns_[panel][i] = epilogue.load_column(at.batch, at.column);
      }
  }

  TM_DEVICE Tile corner(int strip, int panel) const {
    return {origin_.batch, origin_.row + strip * StripGap, origin_.column + panel * kPanelColumns};
  }

  // `fetched` has the panel's part of each Fetched input: see PanelFetcher. Others come from global memory.
  template <class FetchedPanel = int>
  TM_DEVICE void compute(Panel& values, const typename Epilogue::Accumulator (&acc)[Epilogue::products * Columns / 2],
                         int strip, int panel, FetchedPanel fetched = {}) const {
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      if (block >= blocks_in(panel)) break;
      typename Epilogue::Column columns[2];
      columns_of(columns, panel, block);
#pragma unroll
      for (int sum = 0; sum < 4; ++sum) {
        const int half = sum / 2, i = sum % 2, first = (panel * kPanelBlocks + block) * 4 + sum;
        const Place place{nearest(row_of(strip, half), column_of(panel, block) + i), block, half, i};
        const auto element = epilogue_.load_element([&](const auto& input) { return read(input, place, fetched); });
        const typename Epilogue::Accumulators products{
            {acc[first], acc[first + (Epilogue::products - 1) * Columns / 2]}};
        values[half][2 * block + i] = epilogue_.apply(products, rows_[strip][half], columns[i], element);
      }
    }
  }

  // Where the tile spans whole rows: a first pass over a strip, which gives its rows their reductions.
  TM_DEVICE void reduce_rows(const typename Epilogue::Accumulator (&acc)[Epilogue::products * Columns / 2], int strip) {
    Epilogue::for_each_row_reduction([&](auto kind, auto which, auto member) {
      using Kind = decltype(kind);
      typename Kind::State states[2];
      for_each_index<panels>([&](auto panel) {
        Panel values;
        compute(values, acc, strip, panel.value);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto own = state_of_run<Kind, panel.value>(values[half], which);
          states[half] = panel.value ? Kind::merge(states[half], own) : own;
        }
      });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (u32 gap = 1; gap < 4; gap *= 2)
          states[half] = Kind::merge(states[half], shuffle_words(states[half], ptx::lane_index() ^ gap));
        rows_[strip][half].*member = Kind::finish(states[half]);
      }
    });
    epilogue_.finish_row(rows_[strip][0]), epilogue_.finish_row(rows_[strip][1]);
  }

  // Rounds each result, and calls `store(which, results)`.
  template <class Store>
  TM_DEVICE void for_each_result(const Panel& values, int strip, int panel, Store store) const {
    if constexpr (Epilogue::sieves) {
      if constexpr (Columns % kSieveColumns == 0 && !HeadColumns && decltype(Epilogue::result0)::runs_along_rows)
        return store_passing_groups(values, strip, panel);
      else raise_flags(values, strip, panel);
    }
    for_each_index<Epilogue::results - Epilogue::sieves>([&](auto which) {
      using T = ResultElement<Epilogue, decltype(which)::value>;
      PanelResults<T> results;
#pragma unroll
      for (int i = 0; i < Layout::patch_columns; ++i)
        if (const int block = i / 2, half = i % 2; block < blocks_in(panel))
          results[block][half] =
              convert_pair<T>(values[half][2 * block].result(which), values[half][2 * block + 1].result(which));
      store(which, results);
    });
  }

  // Straight from registers: right for any layout, but a warp's store touches 8 rows.
  template <class To, class T>
  TM_DEVICE void store_direct(const To& to, const PanelResults<T>& results, int strip, int panel) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_of(strip, half) >= sizes_.m) continue;
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block) {
        if (To::one_for_a_row && (panel || block)) break;
        if (block >= blocks_in(panel) || (HeadColumns && column_of(panel, block) >= sizes_.n)) continue;
        const Tile at = in_its_head<HeadColumns>({origin_.batch, row_of(strip, half), column_of(panel, block)});
        store_run(to, sizes_, at.batch, at.row, at.column, results[block][half]);
      }
    }
  }

  // Panels must come from the top down, and from left to right: see warp_reductions.cuh.
  TM_DEVICE void reduce(const Panel& values, int strip, int panel) {
    reductions_.add(epilogue_, sizes_, origin_, values, strip, panel);
  }

 private:
  struct Place {
    Tile at;
    int block, half, neighbour;
  };

  // Of a lane's part of one row of a panel.
  template <class Kind, int PanelNumber, class Which>
  TM_DEVICE auto state_of_run(const typename Epilogue::Values (&values)[Layout::patch_columns], Which which) const {
    constexpr int kCount = 2 * blocks_in(PanelNumber);
    const auto column = [&](int j) { return column_of(PanelNumber, j / 2) + j % 2; };
    decltype(Kind::padding()) own[kCount];
    u32 count = kCount;
#pragma unroll
    for (int j = 0; j < kCount; ++j) own[j] = values[j].reduction(which);
    if (sizes_.n < PanelNumber * kPanelColumns + 4 * kCount) {
#pragma unroll
      for (int j = 0; j < kCount; ++j)
        if (column(j) >= sizes_.n) own[j] = Kind::padding(), --count;
    }
    return state_of<Kind>(own, column, [&] { return count; });
  }

  // For a panel whose rows are each a group of sieve.cuh. The chunk has room for whole groups.
  TM_DEVICE void store_passing_groups(const Panel& values, int strip, int panel) const {
    using T = ResultElement<Epilogue, 0>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bool passes = false;
#pragma unroll
      for (int j = 0; j < Layout::patch_columns; ++j) passes |= values[half][j].result1;
      const u32 in_quad = ptx::ballot(passes) >> ptx::lane_index() / 4 * 4 & 0xf, row = row_of(strip, half);
      if (!in_quad || row >= sizes_.m || corner(strip, panel).column >= sizes_.n) continue;
      const i64 offset = epilogue_.result0.strides.offset(origin_.batch, row, 0) + column_of(panel, 0);
      raise_flag(epilogue_, offset);
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block)
        ptx::store_global(reinterpret_cast<Pair<T>*>(epilogue_.result0.data + offset + 8 * block),
                          convert_pair<T>(values[half][2 * block].result0, values[half][2 * block + 1].result0));
    }
  }

  TM_DEVICE void raise_flags(const Panel& values, int strip, int panel) const {
#pragma unroll
    for (int i = 0; i < 4 * blocks_in(panel); ++i) {
      const u32 half = i % 2, j = i / 2, row = row_of(strip, half), column = column_of(panel, j / 2) + j % 2;
      if (const Tile at = nearest(row, column); values[half][j].result1 && row < sizes_.m && column < sizes_.n)
        raise_flag(epilogue_, epilogue_.result0.strides.offset(at.batch, at.row, at.column));
    }
  }

  template <class Input, class FetchedPanel>
  static TM_DEVICE auto read(const Input& input, Place place, FetchedPanel) {
    return input.load(place.at.batch, place.at.row, place.at.column);
  }

  template <class T, int Number, int Before, class FetchedPanel>
  static TM_DEVICE T read(const Fetched<T, Number, Before>& input, Place place, FetchedPanel fetched) {
    return fetched.pair(input, place.block, place.half).at[place.neighbour];
  }

  TM_DEVICE Tile nearest(u32 row, u32 column) const {
    return in_its_head<HeadColumns>({origin_.batch, smaller(row, sizes_.m - 1), smaller(column, sizes_.n - 1)});
  }

  TM_DEVICE u32 row_of(int strip, int half) const { return origin_.row + Layout::row(2 * strip + half); }
  TM_DEVICE u32 column_of(int panel, int block) const {
    return origin_.column + Layout::column(2 * (panel * kPanelBlocks + block));
  }

  TM_DEVICE void columns_of(typename Epilogue::Column (&columns)[2], int panel, int block) const {
    if constexpr (Epilogue::has_columns) {
      using Column = typename Epilogue::Column;
      struct alignas(larger<int>(alignof(Column), 4)) Both { Column at[2]; };
      const Both both =
          shuffle_words(Both{{columns_[panel][0], columns_[panel][1]}}, 4 * block + ptx::lane_index() % 4);
      columns[0] = both.at[0];
      columns[1] = both.at[1];
    }
  }

  const Epilogue& epilogue_;
  const Sizes& sizes_;
  const Tile origin_;
  typename Epilogue::Row rows_[Strips][2];
  typename Epilogue::Column columns_[panels][2];
  WarpReductions<Epilogue, Layout> reductions_;
};

}  // namespace tilemm
