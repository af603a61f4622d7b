// The epilogue for sums that are laid out as the tensor cores leave them, in mma and wgmma alike.
//
// A warp holds strips of 16 rows. In each block of 8 columns, lane l has columns 2 (l % 4) and the next,
// of rows l / 4 and l / 4 + 8: four sums, in that order. A strip is finished in panels of 64 columns.
#pragma once
#include "epilogue.cuh"

namespace tilemm {

constexpr int kStripRows = 16, kPanelColumns = 64, kPanelBlocks = kPanelColumns / 8;

// A lane's part of one panel, ready to store: [block of 8 columns][upper or lower row].
template <class T> using PanelResults = Pair<T>[kPanelBlocks][2];

// A warp's part of a tile: `Strips` strips, `StripGap` rows apart, of `Columns` columns.
template <class Epilogue, int Strips, int StripGap, int Columns>
class FragmentEpilogue {
  using Result = typename Epilogue::Result;

 public:
  static constexpr int panels = ceil_div(Columns, kPanelColumns);
  static constexpr int blocks_in(int panel) { return smaller(kPanelBlocks, Columns / 8 - panel * kPanelBlocks); }

  // Starts to load the row and column inputs. Made before the main loop, it never waits for them.
  // Positions outside the matrix read its edge, and their results are never stored.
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
        const u32 column = corner(0, panel).column + 2 * ptx::lane_index() + i;
        columns_[panel][i] = epilogue.load_column(origin.batch, smaller(column, sizes.n - 1));
      }
  }

  TM_DEVICE Tile corner(int strip, int panel) const {
    return {origin_.batch, origin_.row + strip * StripGap, origin_.column + panel * kPanelColumns};
  }

  // `fetched` has the panel's part of each Fetched input: see PanelFetcher. Others come from global memory.
  template <class FetchedPanel = int>
  TM_DEVICE void compute(PanelResults<Result>& results, const typename Epilogue::Sum (&sums)[Columns / 2], int strip,
                         int panel, FetchedPanel fetched = {}) const {
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      if (block >= blocks_in(panel)) break;
      typename Epilogue::Column columns[2];
      columns_of(columns, panel, block);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto value = [&](int i) {
          const Place place{origin_.batch, smaller(row_of(strip, half), sizes_.m - 1),
                            smaller(column_of(panel, block) + i, sizes_.n - 1), block, half, i};
          const auto element = epilogue_.load_element([&](const auto& input) { return read(input, place, fetched); });
          return epilogue_.apply(sums[(panel * kPanelBlocks + block) * 4 + 2 * half + i], rows_[strip][half], columns[i], element);
        };
        results[block][half] = convert_pair<Result>(value(0), value(1));
      }
    }
  }

  // Straight from registers: right for any layout, but a warp's store touches 8 rows.
  TM_DEVICE void store_direct(const PanelResults<Result>& results, int strip, int panel) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_of(strip, half) >= sizes_.m) continue;
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block)
        if (block < blocks_in(panel))
          store_run(epilogue_, sizes_, origin_.batch, row_of(strip, half), column_of(panel, block), results[block][half]);
    }
  }

 private:
  struct Place {
    Batch batch;
    u32 row, column;
    int block, half, neighbour;
  };

  template <class Input, class FetchedPanel>
  static TM_DEVICE auto read(const Input& input, Place place, FetchedPanel) {
    return input.load(place.batch, place.row, place.column);
  }

  template <class T, int Before, class FetchedPanel>
  static TM_DEVICE T read(const Fetched<T, Before>& input, Place place, FetchedPanel fetched) {
    return fetched.pair(input, place.block, place.half).at[place.neighbour];
  }

  TM_DEVICE u32 row_of(int strip, int half) const { return corner(strip, 0).row + 8 * half + ptx::lane_index() / 4; }
  TM_DEVICE u32 column_of(int panel, int block) const { return corner(0, panel).column + 8 * block + ptx::lane_index() % 4 * 2; }

  TM_DEVICE void columns_of(typename Epilogue::Column (&columns)[2], int panel, int block) const {
    if constexpr (Epilogue::has_columns) {
      using Column = typename Epilogue::Column;
      struct alignas(alignof(Column) > 4 ? alignof(Column) : 4) Both { Column at[2]; };
      struct Words { u32 at[sizeof(Both) / 4]; };
      Words words = bit_cast<Words>(Both{{columns_[panel][0], columns_[panel][1]}});
#pragma unroll
      for (u32& word : words.at) word = ptx::shuffle(word, 4 * block + ptx::lane_index() % 4);
      const Both both = bit_cast<Both>(words);
      columns[0] = both.at[0];
      columns[1] = both.at[1];
    }
  }

  const Epilogue& epilogue_;
  const Sizes& sizes_;
  const Tile origin_;
  typename Epilogue::Row rows_[Strips][2];
  typename Epilogue::Column columns_[panels][2];
};

}  // namespace tilemm
