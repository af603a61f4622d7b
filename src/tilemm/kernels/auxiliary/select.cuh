// The first elements of each row in the order of their values: a top-k, or a sort. A block is one warp, with one row.
//
// The warp reads its row once. An element that beats the k-th best so far joins the candidates in shared memory. When
// those grow too many they are sorted, and all but k are dropped. No two compare equal, since the index breaks ties.
// In a search it starts from the winners so far, and reads only the flagged groups: see epilogue/sieve.cuh.
#pragma once
#include "epilogue/sieve.cuh"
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

  // Appends the values of the lanes that are `joining` to a list, and returns how many those are.
  template <class Value>
  static TM_DEVICE u32 append(Value* end, Value own, bool is_joining) {
    const u32 lane = ptx::lane_index(), joining = ptx::ballot(is_joining);
    if (!joining) return 0;
    if (is_joining) ptx::store_shared(end + count_bits(joining & ((1u << lane) - 1)), own);
    return count_bits(joining);
  }

  // Lists the groups whose flags are raised, and lowers those. A search's first chunk has all its groups.
  static TM_DEVICE u32 list_groups(u32* groups, const Params& p, Tile tile) {
    u32* const flags = reinterpret_cast<u32*>(p.flags.at(tile.batch, tile.row, 0));
    const u32 count = (p.length + kSieveColumns - 1) / kSieveColumns;
    u32 listed = 0;
    for (u32 first = 0; first < count; first += 4 * kWarpSize) {
      const u32 own = first + 4 * ptx::lane_index();
      const u32 four = own >= count ? 0 : p.first ? ptx::load_global(flags + own / 4) : ~0u;
      if (four) ptx::store_global(flags + own / 4, 0u);
#pragma unroll
      for (u32 i = 0; i < 4; ++i) listed += append(groups + listed, own + i, four >> 8 * i & 1);
    }
    ptx::sync_warp();
    return listed;
  }

  // A candidate's place counts the winners so far, in the order of their indices among equals, and then the columns.
  static TM_DEVICE u32 earlier(const Params& p) { return p.first ? p.count : 0; }
  static TM_DEVICE u32 place_of_rank(const Params& p, u32 rank) { return p.last_wins ? p.count - 1 - rank : rank; }
  static TM_DEVICE u32 tie_mask(const Params& p) { return p.last_wins ? 0x80000000 : 0xffffffff; }
  static TM_DEVICE Key key_in_order(const Params& p, T element) { return key_of(element) ^ (p.descends ? 0 : ~Key(0)); }

  static TM_DEVICE void run(const Params& p) {
    Candidate* const candidates = reinterpret_cast<Candidate*>(ptx::shared_memory());
    u32* const groups = reinterpret_cast<u32*>(candidates + p.capacity);
    const Tile tile = begin_block(p.order);
    const u32 lane = ptx::lane_index(), length = p.flags.data ? list_groups(groups, p, tile) * kSieveColumns : p.length;
    if (!length) return;

    u32 held = earlier(p);
    for (u32 rank = lane; rank < held; rank += kWarpSize) {
      const Key key = key_in_order(p, p.values.load(tile.batch, tile.row, rank));
      ptx::store_shared(candidates + rank, Candidate{key, place_of_rank(p, rank) ^ tie_mask(p)});
    }
    ptx::sync_warp();
    // That a new one must beat. A place is under 2^31, so no tie is 0.
    Candidate bar = held ? ptx::load_shared(candidates + held - 1) : Candidate{0, 0};

#pragma unroll 1
    for (u32 first = 0; first < length; first += kLoads * kWarpSize * kWidth) {
      u32 columns[kLoads];
      Vector<T, kWidth> runs[kLoads];
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const u32 at = first + (load * kWarpSize + lane) * kWidth;
        columns[load] = at < length ? at : p.length;
        if (p.flags.data && at < length)
          columns[load] = ptx::load_shared(groups + at / kSieveColumns) * kSieveColumns + at % kSieveColumns;
        const T* run = p.rows.at(tile.batch, tile.row, smaller(columns[load], p.length - kWidth));
        runs[load] = ptx::load_global(reinterpret_cast<const Vector<T, kWidth>*>(run));
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const bool exists = columns[load] < p.length;
        Key keys[kWidth], best = 0;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) best = larger(best, keys[i] = key_in_order(p, runs[load].at[i]));
        if (!ptx::ballot(exists && best >= bar.key)) continue;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const Candidate own{keys[i], (earlier(p) + columns[load] + i) ^ tie_mask(p)};
          held += append(candidates + held, own, exists && own.beats(bar));
        }
        if (held > p.most_held) {
          sort(candidates, held);
          held = p.count;
          bar = ptx::load_shared(candidates + held - 1);
        }
      }
    }
    sort(candidates, held);
    store_winners(candidates, p, tile);
  }

  // From the last rank up, since an earlier winner can only move down.
  static TM_DEVICE void store_winners(const Candidate* candidates, const Params& p, Tile tile) {
    for (u32 step = (p.count + kWarpSize - 1) / kWarpSize; step-- > 0;) {
      const u32 rank = step * kWarpSize + ptx::lane_index();
      const u32 place = u32(ptx::load_shared(candidates + smaller(rank, p.count - 1)).tie) ^ tie_mask(p);
      const bool is_new = place >= earlier(p);
      const u32 at = is_new ? place - earlier(p) : place_of_rank(p, place);
      const T value = is_new ? p.rows.load(tile.batch, tile.row, at) : p.values.load(tile.batch, tile.row, at);
      const i64 index = is_new ? i64(p.first + at) : p.indices.load(tile.batch, tile.row, at);
      ptx::sync_warp();
      if (rank < p.count && p.values.data) ptx::store_global(p.values.at(tile.batch, tile.row, rank), value);
      if (rank < p.count && p.indices.data) ptx::store_global(p.indices.at(tile.batch, tile.row, rank), index);
    }
  }
};

}  // namespace tilemm
