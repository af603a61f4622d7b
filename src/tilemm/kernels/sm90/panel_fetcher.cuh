// Brings the epilogue's full-matrix inputs into a warp's panels, ahead of their use. Their rows are whole vectors.
//
// A tile's first `Slots` panels arrive in shared memory during its main loop. The next `Held` arrive in registers, and
// move on when a slot is free. Any others are only asked for then.
#pragma once
#include "sm90/panels.cuh"

namespace tilemm {

template <class Epilogue, int Slots, int Held>
class PanelFetcher {
  static constexpr int kPanelElements = kStripRows * kPanelColumns;
  static constexpr int kSlotBytes = Epilogue::fetched_bytes * kPanelElements;
  static constexpr int kVectorsPerByte = kPanelElements / sizeof(Vector128) / kWarpSize;  // a lane's, of an element

 public:
  static constexpr int shared_bytes = Slots * kSlotBytes;

  struct Slot {
    u8* memory;

    template <class T, int Before>
    TM_DEVICE Pair<T> pair(const Fetched<T, Before>&, int block, int half) const {
      return ptx::load_shared(lane_pair<T>(memory + Before * kPanelElements, block, half));
    }
  };

  struct Registers {
    Vector128 vectors[larger(Held, 1)][larger(Epilogue::fetched_bytes * kVectorsPerByte, 1)];
  };

  TM_DEVICE PanelFetcher(const Epilogue& epilogue, const Sizes& sizes, u8* memory)
      : epilogue_(epilogue), sizes_(sizes), memory_(memory) {}

  // For the tile's panel number `i`, which is one of the held ones.
  TM_DEVICE void hold(Registers& held, int i, Tile corner, int columns) const {
    for_each_vector(corner, columns, [&](int number, const Vector128* from, u32, bool exists) {
      held.vectors[i - Slots][number] = exists ? ptx::load_global(from) : Vector128{};
    });
  }

  // Starts to fill the slot of panel `i`. With no columns it only keeps the count of groups.
  TM_DEVICE void start(const Registers& held, int i, Tile corner, int columns) const {
    if constexpr (Slots > 0) {
      if (columns > 0) {
        ptx::sync_warp();  // every lane has read what the slot held
        for_each_vector(corner, columns, [&](int number, const Vector128* from, u32 offset, bool exists) {
          auto* const to = reinterpret_cast<Vector128*>(slot(i).memory + offset);
          if (Slots <= i && i < Slots + Held) ptx::store_shared(to, held.vectors[i - Slots][number]);
          else if (exists) ptx::copy_async(to, from);
        });
      }
      ptx::commit_copies();
    }
  }

  TM_DEVICE Slot await(int i) const {
    if constexpr (Slots > 0) {
      ptx::wait_copies<Slots - 1>();
      ptx::sync_warp();
    }
    return slot(i);
  }

 private:
  TM_DEVICE Slot slot(int i) const { return {memory_ + i % (Slots > 0 ? Slots : 1) * kSlotBytes}; }

  // Visits this lane's vectors of a panel, each with its number, its address, and its offset in a slot.
  template <class Visit>
  TM_DEVICE void for_each_vector(Tile corner, int columns, Visit visit) const {
    epilogue_.for_each_fetched([&](const auto& input) { for_each_vector_of(input, corner, columns, visit); });
  }

  template <class T, int Before, class Visit>
  TM_DEVICE void for_each_vector_of(const Fetched<T, Before>& input, Tile corner, int columns, Visit visit) const {
    constexpr u32 kVectorLength = sizeof(Vector128) / sizeof(T), kVectorsPerRow = kPanelColumns / kVectorLength;
    constexpr u32 kRowsPerRound = kWarpSize / kVectorsPerRow;
    const u32 position = ptx::lane_index() % kVectorsPerRow * kVectorLength,
              first_row = ptx::lane_index() / kVectorsPerRow;
    const u32 column = corner.column + position;
    const bool column_exists = position < u32(columns) && column < sizes_.n;
    const T* from = input.at(corner.batch, corner.row + first_row, 0) + column;
#pragma unroll
    for (u32 row = 0; row < kStripRows; row += kRowsPerRound, from += kRowsPerRound * input.strides.row)
      visit(Before * kVectorsPerByte + row / kRowsPerRound, reinterpret_cast<const Vector128*>(from),
            Before * kPanelElements + PanelLayout<T>::offset(first_row + row, position),
            column_exists && corner.row + first_row + row < sizes_.m);
  }

  const Epilogue& epilogue_;
  const Sizes& sizes_;
  u8* const memory_;
};

}  // namespace tilemm
