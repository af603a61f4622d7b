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

  // Of the tiles that need the same rows only the first asks for them, since L2 is slow to answer the others.
  TM_DEVICE void bring_to_l2(const Work& work) const {
    if (!params_.blocks_ahead || (Shared::is_a ? work.tile.column : work.tile.row)) return;
    const Boxes boxes = boxes_of(0, work);
#pragma unroll 1
    for (u32 block = 0; block < smaller(params_.blocks_ahead, work.k_blocks); ++block)
      for_each_box(boxes, work, work.split * Cfg::block_k + block * k_step_,
                   [&](u32 array, u32, ptx::Coordinates at) { ptx::tma_prefetch(&maps_[array], at); });
  }

  TM_DEVICE void load(Pipeline<Cfg>& pipeline, int product, const Work& work) const {
    if (params_.sharers) load_tile<true>(pipeline, product, work);
    else load_tile<false>(pipeline, product, work);
  }

  TM_DEVICE void finish() const {}

 private:
  // What all the k-blocks of a tile have in common.
  struct Boxes {
    u32 first_row, rows;
    Batch batches[Shared::arrays];
  };

  // TMA fills rows outside the matrix three times more slowly than it loads them. So boxes that are wholly
  // outside are left out, and those rows keep stale values, whose results are never stored.
  TM_DEVICE Boxes boxes_of(int product, const Work& work) const {
    Boxes boxes{Shared::is_a ? work.tile.row : kSpread * work.tile.column};
    const u32 inside = boxes.first_row < rows_ ? smaller(rows_ - boxes.first_row, params_.tile_rows) : 0;
    u32 covered = inside + params_.box_rows.value - 1;
    boxes.rows = params_.box_rows.take_quotient(covered) * params_.box_rows.value;
#pragma unroll
    for (int i = 0; i < Shared::arrays; ++i)
      boxes.batches[i] = {work.tile.batch.outer * params_.moves[product + i].outer,
                          work.tile.batch.inner * params_.moves[product + i].inner};
    return boxes;
  }

  // Calls `visit(array, offset in the stage, coordinates)` for one k-block.
  template <class Visit>
  TM_DEVICE void for_each_box(const Boxes& boxes, const Work& work, u32 k, Visit visit) const {
#pragma unroll
    for (u32 piece = 0; piece < Shared::arrays * kLines; ++piece)
#pragma unroll 1
      for (u32 row = 0; row < boxes.rows; row += params_.box_rows.value) {
        const u32 array = piece / kLines, own_k = k / Shared::packed + piece % kLines * Layout::slab_length;
        const Tile place = in_its_head<kHeadRows>({boxes.batches[array], 0, boxes.first_row + row});
        visit(array, Shared::offset + (piece * kArrayRows + row) * (kRowBytes / kLines),
              Depth::template coordinates<Shared::k_major>(work, place, own_k));
      }
  }

  // Under multicast the sharers take the boxes in turn, and each box goes to all of them. With small tiles this loop's
  // own latency sets the pace, so all else is done before it.
  template <bool Multicasts>
  TM_DEVICE void load_tile(Pipeline<Cfg>& pipeline, int product, const Work& work) const {
    const u64 policy = params_.evict_first ? ptx::kEvictFirst : ptx::kEvictNormally;
    Boxes boxes = boxes_of(product, work);
    const u32 rows_inside = boxes.rows;
    u32 stages_to_clear = pipeline.stages();
    const u32 sharers = params_.sharers, receivers = params_.receivers << (pipeline.rank() & ~sharers);
    u32 turns_to_wait = pipeline.rank() & sharers;
    const auto load_block = [&](u32 k) {
      if constexpr (Cfg::clears_edges) {  // zeros draw less power than stale values, so each stage gets them once
        boxes.rows = stages_to_clear ? larger(rows_inside, params_.cleared_rows) : rows_inside;
        stages_to_clear -= stages_to_clear > 0;
      }
      Mbarrier* full = pipeline.acquire(Shared::arrays * boxes.rows * kRowBytes);
      for_each_box(boxes, work, k, [&](u32 array, u32 offset, ptx::Coordinates at) {
        const TensorMap* const map = &maps_[product + array];
        if constexpr (Multicasts) {
          if (!turns_to_wait) ptx::tma_load_multicast(pipeline.stage() + offset, map, at, full, receivers, policy);
          turns_to_wait = (turns_to_wait - 1) & sharers;
        } else {
          ptx::tma_load(pipeline.stage() + offset, map, at, full, policy);
        }
      });
    };
    const u32 step = work.backwards ? -k_step_ : k_step_;
    for_each_term<Cfg>(work.k_blocks, [&](Term term) {
      const u32 plane = Shared::is_a ? term.a_plane : term.b_plane;
      const u32 first = work.backwards ? term.first + term.count - 1 : term.first;
      u32 k = (plane * work.plane_blocks + work.split) * Cfg::block_k + first * k_step_;
#pragma unroll 1
      for (u32 left = term.count; left > 0; --left, k += step, pipeline.advance()) load_block(k);
    });
  }

  const Params& params_;
  const TensorMap* const maps_;
  const u32 rows_, k_step_;
};

}  // namespace tilemm
