// A warp's list of the best elements that it has seen, in order, in shared memory.
#pragma once
#include "common/numbers.cuh"

namespace tilemm {

// Turns an element and its index into a pair of unsigned numbers, of which the larger comes first, and back.
template <class T, bool IsFloat, bool IsSigned>
class Ordering {
  using Key = Unsigned<T>;
  using Bits = Choose<sizeof(T) == 1, u8, Choose<sizeof(T) == 2, u16, Key>>;
  static constexpr Key kSign = Key(1) << (8 * sizeof(T) - 1), kNan = ~Key(0);

 public:
  // No two are equal, and each beats one of zeros.
  struct alignas(2 * sizeof(Key)) Candidate {
    Key key, tie;

    TM_DEVICE bool beats(const Candidate& other) const { return key != other.key ? key > other.key : tie > other.tie; }
  };

  TM_DEVICE Ordering(bool descends, bool last_wins)
      : key_mask_(descends ? 0 : ~Key(0)), tie_mask_(last_wins ? 0 : ~0u) {}

  // Both zeros have one key, and every NaN has the largest.
  TM_DEVICE Key key_of(T element) const {
    const Key bits = bit_cast<Bits>(element), size = bits & (kSign - 1);
    if constexpr (!IsFloat) return bits ^ (IsSigned ? kSign : 0) ^ key_mask_;
    else return (widen(element) != widen(element) ? kNan : bits & kSign ? kSign - size : kSign + size) ^ key_mask_;
  }

  // The tie's last bit, which decides nothing, keeps the sign of a zero.
  TM_DEVICE Candidate candidate(T element, u32 index) const {
    return {key_of(element), (2 * index + 2 + (IsFloat && bit_cast<Bits>(element) == kSign)) ^ tie_mask_};
  }

  TM_DEVICE u32 index_of(Candidate one) const { return (u32(one.tie) ^ tie_mask_) / 2 - 1; }

  TM_DEVICE T value_of(Candidate one) const {
    const Key key = one.key ^ key_mask_;
    if constexpr (!IsFloat) return bit_cast<T>(Bits(key ^ (IsSigned ? kSign : 0)));
    const bool is_negative = key < kSign || (u32(one.tie) ^ tie_mask_) % 2;
    return bit_cast<T>(Bits(key == kNan ? kSign - 1 : is_negative ? kSign | (kSign - key) : key - kSign));
  }

 private:
  Key key_mask_;
  u32 tie_mask_;
};

// Appends the values of the lanes that are joining to a list, and returns how many those are.
template <class Value>
TM_DEVICE u32 append(Value* end, Value own, bool is_joining) {
  const u32 joining = ptx::ballot(is_joining);
  if (is_joining) ptx::store_shared(end + ptx::count_bits(joining & ((1u << ptx::lane_index()) - 1)), own);
  return ptx::count_bits(joining);
}

// Merges up to 32 newcomers, in any order, with the `held` best. Those that would come after `room` are dropped.
template <class Candidate>
TM_OUTLINED void merge_newcomers(Candidate* best, u32 held, u32 room, const Candidate* newcomers, u32 count) {
  const u32 lane = ptx::lane_index();
  ptx::sync_warp();
  const Candidate own = ptx::load_shared(newcomers + smaller(lane, count - 1));
  u32 ahead = 0;  // of the best, by bisection
  for (u32 end = held; ahead < end;) {
    const u32 middle = (ahead + end) / 2;
    if (ptx::load_shared(best + middle).beats(own)) ahead = middle + 1;
    else end = middle;
  }
  u32 rank = ahead;
#pragma unroll 4
  for (u32 other = 0; other < count; ++other) rank += ptx::load_shared(newcomers + other).beats(own);

  // From the last up, each of the best moves down by the newcomers that beat it.
  for (u32 step = (held + kWarpSize - 1) / kWarpSize; step-- > 0;) {
    const u32 first = step * kWarpSize, at = first + lane;
    u32 shift = ptx::count_bits(ptx::ballot(lane < count && ahead <= first));
    u32 among = ptx::ballot(lane < count && ahead > first && ahead < first + kWarpSize);
    if (!shift && !among) break;
    for (; among; among &= among - 1) shift += shuffle_words(ahead, ptx::lowest_bit(among)) <= at;
    const Candidate moving = ptx::load_shared(best + smaller(at, held - 1));
    ptx::sync_warp();
    if (at < held && at + shift < room) ptx::store_shared(best + at + shift, moving);
  }
  ptx::sync_warp();
  if (lane < count && rank < room) ptx::store_shared(best + rank, own);
  ptx::sync_warp();
}

template <class Candidate>
class Ranking {
 public:
  TM_DEVICE Ranking(Candidate* memory, u32 room) : best_(memory), room_(room) {}

  // Of its memory, if so many are offered between two merges.
  TM_DEVICE Candidate* end(u32 offered) const { return best_ + room_ + kWarpSize + offered; }
  TM_DEVICE Candidate at(u32 rank) const { return ptx::load_shared(best_ + rank); }
  TM_DEVICE Candidate bar() const { return bar_; }

  // With a full list, in order.
  template <class Read>
  TM_DEVICE void start_with(Read read) {
#pragma unroll 4
    for (u32 rank = ptx::lane_index(); rank < room_; rank += kWarpSize) ptx::store_shared(best_ + rank, read(rank));
    ptx::sync_warp();
    held_ = room_, bar_ = at(room_ - 1);
  }

  TM_DEVICE void offer(Candidate own, bool exists) {
    waiting_ += append(best_ + room_ + waiting_, own, exists && own.beats(bar_));
  }

  TM_DEVICE void merge_whole_warps() {
    while (waiting_ >= kWarpSize) merge(kWarpSize);
  }

  TM_DEVICE void merge_all() {
    if (waiting_) merge(waiting_);
  }

 private:
  TM_DEVICE void merge(u32 count) {
    waiting_ -= count;
    merge_newcomers(best_, held_, room_, best_ + room_ + waiting_, count);
    held_ = smaller(held_ + count, room_);
    if (held_ == room_) bar_ = at(room_ - 1);
  }

  Candidate* const best_;
  const u32 room_;
  u32 held_ = 0, waiting_ = 0;
  Candidate bar_{0, 0};  // that a newcomer must beat
};

}  // namespace tilemm
