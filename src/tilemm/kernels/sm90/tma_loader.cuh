// The Loader for an operand that a tensor map describes: one thread has TMA copy it, in boxes of whole rows.
#pragma once
#include "sm90/shared_operands.cuh"

namespace tilemm {

// How a box's place and its k become the tensor map's coordinates, where a tile takes all of K.
struct WholeDepth {
  template <bool KMajor>
  static TM_DEVICE ptx::Coordinates coordinates(const Work&, Tile place, u32 k) {
    return {{KMajor ? k : place.column, KMajor ? place.column : k, place.batch.inner, place.batch.outer}};
  }
};

template <class Cfg, class Shared, class Depth = WholeDepth>
class TmaLoader {
  using Layout = typename Shared::Layout;
  static constexpr u32 kRowBytes = Layout::bytes / Shared::rows, kArrayRows = Shared::rows / Shared::arrays;
  static constexpr u32 kLines = Shared::k_major ? Layout::slabs : 1;  // of a row, each of which takes a box
  static constexpr u32 kSpread = !Shared::is_a && Cfg::products == Products::interleaved ? 2 : 1;
  static constexpr u32 kHeadRows = Shared::is_a ? 0 : kSpread * Cfg::head_columns;  // no box crosses a head's end

 public:
  struct Params { TM_FIELDS(TmaLoaderParams); };
  static constexpr int stage_bytes = Layout::bytes, arrivals = 1;
  static constexpr bool uses_tma = true;

  TM_DEVICE TmaLoader(const Params& params, const TensorMap* maps, const Sizes& sizes, const SplitK& split_k, u32)
      : params_(params), maps_(maps), rows_(Shared::is_a ? sizes.m : kSpread * sizes.n),
        k_step_(split_k.splits * Cfg::block_k) {}

  static TM_DEVICE bool takes_part(u32 warp) { return warp == 0 && ptx::elect_one(); }
  static TM_DEVICE const u32& multicast(const Params& params) { return params.multicast; }

  TM_DEVICE void load(Pipeline<Cfg>& pipeline, int product, const Work& work) const {
    const u32 first_row = Shared::is_a ? work.tile.row : kSpread * work.tile.column;
    if (params_.multicast) load_tile<true>(pipeline, product, work, first_row);
    else load_tile<false>(pipeline, product, work, first_row);
  }

  TM_DEVICE void finish() const {}

 private:
  // TMA fills rows outside the matrix three times more slowly than it loads them. So boxes that are wholly
  // outside are left out, and those rows keep stale values, whose results are never stored.
  TM_DEVICE u32 rows_to_load(u32 first_row) const {
    u32 covered = (first_row < rows_ ? smaller<u32>(rows_ - first_row, kArrayRows) : 0) + params_.box_rows.value - 1;
    return params_.box_rows.take_quotient(covered) * params_.box_rows.value;
  }

  // Under multicast the two blocks take the boxes in turn, and each box goes to both. With small tiles this loop's
  // own latency sets the pace, so all else is done before it.
  template <bool Multicasts>
  TM_DEVICE void load_tile(Pipeline<Cfg>& pipeline, int product, const Work& work, u32 first_row) const {
    const u64 policy = params_.evict_first ? ptx::kEvictFirst : ptx::kEvictNormally;
    const u32 loaded = rows_to_load(first_row), box = params_.box_rows.value;
    Batch batches[Shared::arrays];
#pragma unroll
    for (int i = 0; i < Shared::arrays; ++i)
      batches[i] = {work.tile.batch.outer * params_.moves[product + i].outer,
                    work.tile.batch.inner * params_.moves[product + i].inner};
    const auto load_block = [&](u32 k) {
      Mbarrier* full = pipeline.acquire(Shared::arrays * loaded * kRowBytes);
#pragma unroll
      for (u32 piece = 0; piece < Shared::arrays * kLines; ++piece)
#pragma unroll 1
        for (u32 row = Multicasts ? (pipeline.rank() ^ piece % 2) * box : 0; row < loaded;
             row += Multicasts ? 2 * box : box) {
          const u32 i = piece / kLines, line = piece % kLines, own_k = k / Shared::packed + line * Layout::slab_length;
          u8* to = pipeline.stage() + Shared::offset + (piece * kArrayRows + row) * (kRowBytes / kLines);
          const Tile place = in_its_head<kHeadRows>({batches[i], 0, first_row + row});
          const ptx::Coordinates at = Depth::template coordinates<Shared::k_major>(work, place, own_k);
          if constexpr (Multicasts) ptx::tma_load_multicast(to, &maps_[product + i], at, full, 0b11, policy);
          else ptx::tma_load(to, &maps_[product + i], at, full, policy);
        }
    };
    for_each_term<Cfg>(work.k_blocks, [&](Term term) {
      const u32 plane = Shared::is_a ? term.a_plane : term.b_plane;
      u32 k = (plane * work.plane_blocks + work.split) * Cfg::block_k + term.first * k_step_;
#pragma unroll 1
      for (u32 left = term.count; left > 0; --left, k += k_step_, pipeline.advance()) load_block(k);
    });
  }

  const Params& params_;
  const TensorMap* const maps_;
  const u32 rows_, k_step_;
};

}  // namespace tilemm
