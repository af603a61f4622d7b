// Has TMA bring the epilogue's full-matrix inputs into a warp's panels, `Slots` panels ahead of their use.
#pragma once
#include "sm90/panels.cuh"

namespace tilemm {

template <class Epilogue, int Slots, u32 HeadColumns>
class PanelFetcher {
  template <class T> using Layout = PanelLayout<T, HeadColumns>;
  static constexpr int kPanelElements = kStripRows * kPanelColumns;
  static constexpr int kSlotBytes = Epilogue::fetched_bytes * kPanelElements;

 public:
  static constexpr int shared_bytes = Slots * kSlotBytes;

  struct Barriers {
    Mbarrier full[larger(Slots, 1)];

    TM_DEVICE void initialise() {
      for (int slot = 0; slot < Slots; ++slot) ptx::mbarrier_init(&full[slot], 1);
    }
  };

  struct Slot {
    u8* memory;

    template <class T, int Number, int Before>
    TM_DEVICE Pair<T> pair(const Fetched<T, Number, Before>&, int block, int half) const {
      return ptx::load_shared(Layout<T>::lane_pair(memory + Before * kPanelElements, block, half));
    }
  };

  TM_DEVICE PanelFetcher(const Epilogue& epilogue, const Sizes& sizes, const TensorMap* maps, Barriers& barriers,
                         u8* memory)
      : epilogue_(epilogue), sizes_(sizes), maps_(maps), barriers_(barriers), memory_(memory) {}

  // Starts to fill the slot of a tile's fetch number `i`.
  TM_DEVICE void start(int i, Tile corner) const {
    ptx::sync_warp();  // every lane has read what the slot held
    if (!ptx::elect_one()) return;
    Mbarrier* const full = &barriers_.full[slot_of(i)];
    u32 bytes = 0;
    for_each_box(corner, [&](const TensorMap*, ptx::Coordinates, u32, u32 size) { bytes += size; });
    ptx::mbarrier_arrive_expect(full, bytes);
    for_each_box(corner, [&](const TensorMap* map, ptx::Coordinates at, u32 offset, u32) {
      ptx::tma_load(slot(i).memory + offset, map, at, full, ptx::kEvictNormally);
    });
  }

  // For a panel that has no slot yet, so that its wait will be short.
  TM_DEVICE void bring_to_l2(Tile corner) const {
    if (ptx::elect_one())
      for_each_box(corner, [](const TensorMap* map, ptx::Coordinates at, u32, u32) { ptx::tma_prefetch(map, at); });
  }

  TM_DEVICE void await(int i) {
    ptx::mbarrier_wait(&barriers_.full[slot_of(i)], phases_ >> slot_of(i) & 1);
    phases_ ^= 1 << slot_of(i);
  }

  TM_DEVICE Slot slot(int i) const { return {memory_ + slot_of(i) * kSlotBytes}; }

 private:
  static constexpr int slot_of(int i) { return i % larger(Slots, 1); }

  // Calls `visit(map, coordinates, offset in a slot, bytes)` for each box of a panel, in all the inputs.
  template <class Visit>
  TM_DEVICE void for_each_box(Tile corner, Visit visit) const {
    epilogue_.for_each_fetched([&](const auto& input) { for_each_box_of(input, corner, visit); });
  }

  template <class T, int Number, int Before, class Visit>
  TM_DEVICE void for_each_box_of(const Fetched<T, Number, Before>& input, Tile corner, Visit visit) const {
    Layout<T>::for_each_slab(sizes_, corner, [&](Tile at, u32 offset) {
      const u32 inner = input.strides.inner ? at.batch.inner : 0, outer = input.strides.outer ? at.batch.outer : 0;
      visit(&maps_[Number], {{at.column, at.row, inner, outer}}, Before * kPanelElements + offset,
            Layout<T>::slab_bytes);
    });
  }

  const Epilogue& epilogue_;
  const Sizes& sizes_;
  const TensorMap* const maps_;
  Barriers& barriers_;
  u8* const memory_;
  u32 phases_ = 0;  // a bit for each slot
};

}  // namespace tilemm
