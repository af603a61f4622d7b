// A warp's panels of shared memory. They stand between the tensor cores' layout, in which a lane has two
// neighbours of a row, and global memory, which wants whole lines.
#pragma once
#include "epilogue/fragments.cuh"
#include "common/swizzle.cuh"

namespace tilemm {

// A slab is one box of a tensor map, and so lies in one head.
template <class T, u32 HeadColumns>
struct PanelLayout : SwizzledTile<T, kStripRows, kPanelColumns, HeadColumns % kPanelColumns ? 32 : kPanelColumns> {
  // Where this lane's pair of one block of 8 columns lies.
  static TM_DEVICE Pair<T>* lane_pair(u8* panel, int block, int half) {
    const u32 lane = ptx::lane_index();
    return reinterpret_cast<Pair<T>*>(panel + PanelLayout::offset(8 * half + lane / 4, 8 * block + lane % 4 * 2));
  }

  // Calls `visit(place, offset in the panel)` for each slab that starts inside the matrix.
  template <class Visit>
  static TM_DEVICE void for_each_slab(const Sizes& sizes, Tile corner, Visit visit) {
#pragma unroll
    for (u32 slab = 0; slab < PanelLayout::slabs; ++slab)
      if (const u32 column = corner.column + slab * PanelLayout::slab_length; corner.row < sizes.m && column < sizes.n)
        visit(in_its_head<HeadColumns>({corner.batch, corner.row, column}), slab * PanelLayout::slab_bytes);
  }
};

// All the results that go through panels share its slots, which are sized for elements of `ElementBytes`.
template <bool UsesTma, int Slots, int ElementBytes, u32 HeadColumns>
class PanelWriter {
  template <class T> using Layout = PanelLayout<T, HeadColumns>;
  static constexpr int kSlotBytes = kStripRows * kPanelColumns * ElementBytes;

 public:
  static constexpr int shared_bytes = Slots * kSlotBytes;

  TM_DEVICE PanelWriter(const Sizes& sizes, u8* memory) : sizes_(sizes), memory_(memory) {}

  // For aligned rows: the copy engine takes the panel, and the warp moves on. It clips only at the matrix's end, so
  // with `RaggedRows` the warp itself copies the one panel in which a group ends.
  template <bool RaggedRows, class T>
  TM_DEVICE void write_by_tma(const Matrix<T>& result, const TensorMap& map, const PanelResults<T>& results,
                              Tile corner) {
    u8* panel = free_slot();
    slot_ = slot_ + 1 == Slots ? 0 : slot_ + 1;
    fill<T>(panel, results);
    ptx::fence_for_tma();
    ptx::sync_warp();
    if constexpr (RaggedRows) {
      corner.batch.inner = 0;  // the group, which the result has no axis for
      if (corner.row < sizes_.m && corner.row + kStripRows > sizes_.m) {
        copy_rows(result, panel, corner);
        corner.row = sizes_.m;  // so nothing is sent, but the slots are still counted
      }
    }
    if (ptx::elect_one()) send<T>(map, panel, corner);
  }

  // For contiguous rows at any address: the warp walks along each. The slot is free again at once.
  template <class T>
  TM_DEVICE void write_by_rows(const Matrix<T>& result, const PanelResults<T>& results, Tile corner) const {
    static_assert(sizeof(T) && HeadColumns == 0);
    u8* panel = free_slot();
    fill<T>(panel, results);
    ptx::sync_warp();
    copy_rows(result, panel, corner);
  }

  // Shared memory must outlive the copies that read it.
  TM_DEVICE void drain() const {
    if constexpr (UsesTma) ptx::wait_tma_stores_read<0>();
  }

 private:
  TM_DEVICE u8* free_slot() const {
    if constexpr (UsesTma) ptx::wait_tma_stores_read<Slots - 1>();  // only the lane that issued them has any
    ptx::sync_warp();
    return memory_ + slot_ * kSlotBytes;
  }

  template <class T>
  static TM_DEVICE void fill(u8* panel, const PanelResults<T>& results) {
    const u32 lane = ptx::lane_index();
#pragma unroll
    for (int block = 0; block < kPanelBlocks; block += 2) {
      if constexpr (sizeof(T) == 2) {
        const u32 matrices[4] = {bit_cast<u32>(results[block][0]), bit_cast<u32>(results[block][1]),
                                 bit_cast<u32>(results[block + 1][0]), bit_cast<u32>(results[block + 1][1])};
        ptx::store_matrices<false>(panel + Layout<T>::offset(lane % 16, 8 * block + lane / 16 * 8), matrices);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          ptx::store_shared(Layout<T>::lane_pair(panel, block + i / 2, i % 2), results[block + i / 2][i % 2]);
      }
    }
  }

  template <class T>
  TM_DEVICE void send(const TensorMap& map, const u8* panel, Tile corner) const {
    Layout<T>::for_each_slab(sizes_, corner, [&](Tile at, u32 offset) {
      ptx::tma_store(&map, {{at.column, at.row, at.batch.inner, at.batch.outer}}, panel + offset);
    });
    ptx::commit_tma_stores();
  }

  template <class T>
  TM_DEVICE void copy_rows(const Matrix<T>& result, const u8* panel, Tile corner) const {
    constexpr int kAtOnce = 4;
    const u32 lane = ptx::lane_index();
    T* to = result.at(corner.batch, corner.row, 0) + corner.column + lane;
#pragma unroll 1
    for (u32 first = 0; first < kStripRows; first += kAtOnce) {
      T values[kAtOnce][2];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i)
        values[i / 2][i % 2] = ptx::load_shared(
            reinterpret_cast<const T*>(panel + Layout<T>::offset(first + i / 2, lane + i % 2 * kWarpSize)));
#pragma unroll
      for (int row = 0; row < kAtOnce; ++row, to += result.strides.row)
#pragma unroll
        for (int i = 0; i < 2; ++i)
          if (corner.row + first + row < sizes_.m && corner.column + lane + i * kWarpSize < sizes_.n)
            ptx::store_global(to + i * kWarpSize, values[row][i]);
    }
  }

  const Sizes& sizes_;
  u8* const memory_;
  u32 slot_ = 0;
};

}  // namespace tilemm
