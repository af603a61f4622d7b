// The first elements of each row in the order of their values: a top-k, or a sort. A block is one warp, with one row.
//
// The warp reads its row once. An element that beats the k-th best so far joins the candidates in shared memory. When
// those grow too many they are sorted, and all but k are dropped. No two compare equal, since the index breaks ties.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

template <class Cfg>
struct Select {
  using T = typename Cfg::T;
  struct Params { TM_FIELDS(SelectParams); };
  using Key = Choose<sizeof(T) == 8, u64, u32>;
  static constexpr int kWidth = Cfg::width, kLoads = kWidth > 1 ? 4 : 8;  // that a lane has in flight

  // The larger comes first.
  struct alignas(2 * sizeof(Key)) Candidate {
    Key key, tie;

    TM_DEVICE bool beats(const Candidate& other) const { return key != other.key ? key > other.key : tie > other.tie; }
  };

  // Rises with the value. Both zeros have one key, and every NaN has the largest.
  static TM_DEVICE Key key_of(T element) {
    constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
    if constexpr (Cfg::is_float) {
      const auto value = widen(element);
      const Key bits = bit_cast<Key>(value);
      return value != value ? ~Key(0) : bits & kSign ? -bits : bits | kSign;
    } else {
      return Key(element) ^ (Cfg::is_signed ? kSign : 0);
    }
  }

  static TM_DEVICE u32 count_bits(u32 bits) {
    bits -= bits >> 1 & 0x55555555;
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
    return ((bits + (bits >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24;
  }

  // A bitonic sort in which every exchange sends the better one forwards, so places from `held` on need not exist.
  static TM_OUTLINED void sort(Candidate* candidates, u32 held) {
    ptx::sync_warp();
    for (u32 run = 1; run < held; run *= 2)
      for (u32 gap = run; gap > 0; gap /= 2) {
        for (u32 pair = ptx::lane_index();; pair += kWarpSize) {
          const u32 first = 2 * pair - (pair & (gap - 1)), second = first ^ (gap == run ? 2 * gap - 1 : gap);
          if (first >= held) break;
          if (second >= held) continue;
          const Candidate a = ptx::load_shared(candidates + first), b = ptx::load_shared(candidates + second);
          if (b.beats(a)) ptx::store_shared(candidates + first, b), ptx::store_shared(candidates + second, a);
        }
        ptx::sync_warp();
      }
  }

  static TM_DEVICE void run(const Params& p) {
    Candidate* const candidates = reinterpret_cast<Candidate*>(ptx::shared_memory());
    const Tile tile = begin_block(p.order);
    const u32 lane = ptx::lane_index(), tie_mask = p.last_wins ? 0x80000000 : 0xffffffff;
    const Key key_mask = p.descends ? 0 : ~Key(0);
    Candidate bar{0, 0};  // that a new one must beat. An index is under 2^31, so no tie is 0.
    u32 held = 0;

#pragma unroll 1
    for (u32 first = 0; first < p.length; first += kLoads * kWarpSize * kWidth) {
      const auto column_of = [&](int load) { return first + (load * kWarpSize + lane) * kWidth; };
      Vector<T, kWidth> runs[kLoads];
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const T* run = p.rows.at(tile.batch, tile.row, smaller(column_of(load), p.length - kWidth));
        runs[load] = ptx::load_global(reinterpret_cast<const Vector<T, kWidth>*>(run));
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const bool exists = column_of(load) < p.length;
        Key keys[kWidth], best = 0;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) best = larger(best, keys[i] = key_of(runs[load].at[i]) ^ key_mask);
        if (!ptx::ballot(exists && best >= bar.key)) continue;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const Candidate own{keys[i], (column_of(load) + i) ^ tie_mask};
          const u32 joining = ptx::ballot(exists && own.beats(bar));
          if (!joining) continue;
          if (joining >> lane & 1) ptx::store_shared(candidates + held + count_bits(joining & ((1u << lane) - 1)), own);
          held += count_bits(joining);
        }
        if (held > p.most_held) {
          sort(candidates, held);
          held = p.count;
          bar = ptx::load_shared(candidates + held - 1);
        }
      }
    }

    sort(candidates, held);
    for (u32 rank = lane; rank < p.count; rank += kWarpSize) {
      const u32 index = u32(ptx::load_shared(candidates + rank).tie) ^ tie_mask;
      const T value = p.rows.load(tile.batch, tile.row, index);
      if (p.values.data) ptx::store_global(p.values.at(tile.batch, tile.row, rank), value);
      if (p.indices.data) ptx::store_global(p.indices.at(tile.batch, tile.row, rank), i64(index));
    }
  }
};

}  // namespace tilemm
