// The TileEpilogue of a trimmed tile, whose results have 16 bits and run down its columns.
//
// A warp's 16 rows would be only a quarter of a line there. So the four warps of a group fill one panel together,
// transposed, and one thread has TMA store it. The last panel has its own tensor map, which ends with the tile.
#pragma once
#include "common/swizzle.cuh"
#include "epilogue/fragments.cuh"
#include "sm90/parts.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
class TransposingEpilogue {
  using Fragments = FragmentEpilogue<Epilogue, Cfg::strips, kGroupRows, Cfg::tile_n>;
  using Layout = SwizzledTile<u16, kPanelColumns, kGroupRows>;
  static_assert(!Epilogue::reductions && !Epilogue::fetched && Cfg::store_slots == 2);

 public:
  using Function = Epilogue;
  struct Barriers {
    TM_DEVICE void initialise() {}
  };
  static constexpr bool uses_tma = true;
  static constexpr int maps = 2 * Epilogue::results, shared_bytes = Cfg::store_slots * Layout::bytes / kGroupWarps;

  TM_DEVICE TransposingEpilogue(const Epilogue& epilogue, const Sizes& sizes, const TensorMap* first_map, Barriers&,
                                PanelMemory panels)
      : epilogue_(epilogue), sizes_(sizes), maps_(first_map), warp_(ptx::warp_index()),
        memory_(panels.start - warp_ % kGroupWarps * panels.bytes),
        second_slot_(kGroupWarps * panels.bytes - Layout::bytes) {}

  TM_DEVICE Fragments prefetch(Tile origin) const { return Fragments(epilogue_, sizes_, origin); }

  TM_DEVICE void finish(Fragments& fragments, TileAccumulators<Cfg>& acc) {
    for_each_index<Cfg::strips * Fragments::panels>([&](auto number) {
      constexpr int strip = number.value % Cfg::strips, panel = number.value / Cfg::strips;
      typename Fragments::Panel values;
      fragments.compute(values, acc[strip], strip, panel);
      fragments.for_each_result(values, strip, panel, [&](auto which, const auto& results) {
        write(maps_[2 * which.value + (panel == Fragments::panels - 1)], results, fragments.corner(strip, panel));
      });
    });
  }

  // Shared memory must outlive the copies that read it.
  TM_DEVICE void drain() const { ptx::wait_tma_stores_read<0>(); }

 private:
  // With two slots, one meeting tells both that this one is full and that the other is free.
  template <class T>
  TM_DEVICE void write(const TensorMap& map, const PanelResults<T>& results, Tile corner) {
    const u32 lane = ptx::lane_index(), row = warp_ % kGroupWarps * kWarpRows + lane / 8 % 2 * 8;
    u8* const panel = memory_ + slot_;
    slot_ ^= second_slot_;
    if (!second_slot_) meet_after_stores();
#pragma unroll
    for (int block = 0; block < kPanelBlocks; block += 2) {
      const u32 matrices[4] = {bit_cast<u32>(results[block][0]), bit_cast<u32>(results[block][1]),
                               bit_cast<u32>(results[block + 1][0]), bit_cast<u32>(results[block + 1][1])};
      ptx::store_matrices<true>(panel + Layout::offset(8 * block + lane / 16 * 8 + lane % 8, row), matrices);
    }
    ptx::fence_for_tma();
    meet_after_stores();
    if (warp_ % kGroupWarps == 0 && ptx::elect_one() && corner.row < sizes_.m && corner.column < sizes_.n) {
      ptx::tma_store(&map, {{corner.row, corner.column, corner.batch.inner, corner.batch.outer}}, panel);
      ptx::commit_tma_stores();
    }
  }

  TM_DEVICE void meet_after_stores() const {
    ptx::wait_tma_stores_read<0>();  // only the thread that issued them has any
    ptx::sync_warpgroup(warp_ / kGroupWarps);
  }

  const Epilogue& epilogue_;
  const Sizes& sizes_;
  const TensorMap* const maps_;
  const u32 warp_;
  u8* const memory_;       // of the whole group
  const u32 second_slot_;  // its offset, or 0 if there is none
  u32 slot_ = 0;
};

}  // namespace tilemm
