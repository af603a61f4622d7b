// The two ways in which the mma kernel gets A: as it is, or decoded in registers.
//
// Each has its `Source` among the parameters, the `stage_bytes` and `fixed_bytes` of shared memory that it needs,
// `prepare` for the latter, and makes a Loader and a Reader of fragments for each main loop.
#pragma once
#include "mma/fragments.cuh"
#include "mma/loader.cuh"

namespace tilemm {

// What a main loop reads of an operand.
struct Window {
  Batch batch;
  u32 first_row, rows, first_k, depth;
  u32 split_start;  // the k at which the operand's own 0 lies, under split-K
};

template <class Cfg>
struct PlainA {
  using Source = Matrix<typename Cfg::A>;
  using Tiles = MmaLoader<Cfg, typename Cfg::A, Cfg::block_m, Cfg::a_k_major>;
  static constexpr int stage_bytes = Tiles::Layout::bytes, fixed_bytes = 0;

  static TM_DEVICE void prepare(u8*) {}

  struct Loader : Tiles {
    TM_DEVICE Loader(const Source& from, Window w) : Tiles(from, w.batch, w.first_row, w.rows, w.first_k, w.depth) {}
  };

  struct Reader {
    u32 row;

    TM_DEVICE Reader(const Source&, Window, u32 row, const u8*) : row(row) {}

    TM_DEVICE void read(MmaFragments<Cfg>& to, const u8* stage, int step) const { to.load_a(stage, step, row); }
  };
};

}  // namespace tilemm
