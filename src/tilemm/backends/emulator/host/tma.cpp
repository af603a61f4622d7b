// Transaction barriers, and the copy engine that signals them.
#include "state.h"

namespace tilemm::emu {

static BarrierState& state_of(Block& block, const Mbarrier* bar, Site site) {
  const auto found = block.barriers.find(bar);
  if (found == block.barriers.end()) fault(site, "it uses a barrier that has not been initialised");
  return found->second;
}

static void end_phase_if_complete(BarrierState& state) {
  if (!state.pending && !state.bytes) state = {state.arrivals, state.arrivals, state.phase ^ 1, 0};
}

void mbarrier_init(Mbarrier* bar, u32 arrivals, Site site) {
  check_shared(bar, sizeof(Mbarrier), alignof(Mbarrier), site);
  me().home->barriers[bar] = {arrivals, arrivals, 0, 0};
}

void mbarrier_arrive(Mbarrier* bar, u32 rank, u32 bytes, Site site) {
  Block& block = live_peer(rank, site);
  BarrierState& state = state_of(block, in_peer(bar, block), site);
  if (!state.pending)
    fault(site, "it arrives on a barrier whose phase has all its arrivals, and lacks %lld bytes", state.bytes);
  state.bytes += bytes;
  --state.pending;
  end_phase_if_complete(state);
  // Whoever this wakes runs at once, so that a stage released too early is overwritten before it is read.
  sleep_while(state.phase, 2, site);
}

void mbarrier_arrive_after_copies(Mbarrier* bar, Site site) {
  Block& block = *me().home;
  BarrierState& state = state_of(block, bar, site);
  std::vector<Work> copies;
  copies.swap(me().queues[int(Queue::copies)].open);
  ++block.loads_in_flight;
  cluster.loads.push_back([=, &block, &state, issuer = self] {
    self = issuer;
    for (const Work& copy : copies) copy();
    if (!state.pending) fault(site, "its copies arrive on a barrier whose phase has all its arrivals");
    --block.loads_in_flight;
    --state.pending;
    end_phase_if_complete(state);
  });
}

void mbarrier_wait(Mbarrier* bar, u32 parity, Site site) {
  const BarrierState& state = state_of(*me().home, bar, site);
  if (state.phase != parity) return;
  me().awaited = &state;
  sleep_while(state.phase, parity, site);
  me().awaited = nullptr;
}

void fence_for_tma() { ++me().fences; }

// One copy: the fields that backend.py packs, and the box's corner.
struct Box {
  u64 base, element, sizes[4], strides[3], length, lines, rounds_to_tf32;
  i32 at[4];

  Box(const TensorMap* map, Vector<u32, 4> corner, const void* shared, Site site) {
    memcpy(this, map, offsetof(Box, at));
    memcpy(at, &corner, sizeof at);
    check_after_previous_kernel(site);
    if (base % 16 || strides[0] % 16 || strides[1] % 16 || strides[2] % 16)
      fault(site, "a tensor map's base or stride is misaligned");
    if (lines > 256 || (width() != 32 && width() != 64 && width() != 128))
      fault(site, "a tensor map's box is not legal");
    if (at[0] * element % 16) fault(site, "a TMA box's start is misaligned along the contiguous axis");
    check_shared(shared, bytes(), 8 * width(), site);
  }

  u32 width() const { return length * element; }
  u32 bytes() const { return lines * width(); }

  // Calls `move(shared offset, global address, bytes that exist)` for each vector.
  template <class Move>
  void for_each_chunk(Move move) const {
    for (u32 line = 0; line < lines; ++line) {
      const i64 row = i64(at[1]) + line;
      const bool exists = u64(row) < sizes[1] && u64(at[2]) < sizes[2] && u64(at[3]) < sizes[3];
      for (u32 byte = 0; byte < width(); byte += sizeof(Vector128)) {
        const i64 along = at[0] * i64(element) + byte;
        const i64 left = exists && along >= 0 ? std::clamp<i64>(sizes[0] * element - along, 0, sizeof(Vector128)) : 0;
        const u64 address = base + along + row * strides[0] + at[2] * strides[1] + at[3] * strides[2];
        move(swizzled(line * width() + byte, width()), reinterpret_cast<u8*>(address), left);
      }
    }
  }
};

void tma_load(void* to, const TensorMap* map, Vector<u32, 4> at, Mbarrier* bar, u32 ranks, Site site) {
  const Box box(map, at, to, site);
  for (u32 rank = 0; ranks >> rank; ++rank) {
    if (!(ranks >> rank & 1)) continue;
    Block& block = live_peer(rank, site);
    BarrierState& state = state_of(block, in_peer(bar, block), site);
    u8* const target = in_peer(static_cast<u8*>(to), block);
    memset(target, kPoison, box.bytes());
    ++block.loads_in_flight;
    cluster.loads.push_back([=, &block, &state, issuer = self] {
      self = issuer;
      memset(target, 0, box.bytes());
      box.for_each_chunk([&](u32 offset, const u8* from, u32 bytes) {
        if (bytes) check_in_an_array(from, bytes, false, site), memcpy(target + offset, from, bytes);
      });
      for (u32 offset = 0; box.rounds_to_tf32 && offset < box.bytes(); offset += sizeof(float))
        *reinterpret_cast<u32*>(target + offset) = encode(*reinterpret_cast<float*>(target + offset), Type::tf32);
      --block.loads_in_flight;
      state.bytes -= box.bytes();
      end_phase_if_complete(state);
    });
  }
}

void tma_store(const TensorMap* map, Vector<u32, 4> at, const void* from, Site site) {
  const Box box(map, at, from, site);
  if (box.at[0] < 0 || box.at[1] < 0) fault(site, "a TMA store starts at a negative coordinate");
  const u8* const source = static_cast<const u8*>(from);
  const Thread* const block_threads = &me() - me().thread;
  for (u32 offset = 0; offset < box.bytes(); offset += sizeof(Vector128)) {
    const Block::Writer writer = me().home->writers[(source + offset - me().shared) / sizeof(Vector128)];
    if (writer.thread != ~0u && block_threads[writer.thread].fences == writer.fences)
      fault(site, "TMA reads what thread %u stored without a fence_for_tma after it", writer.thread);
  }
  defer(Queue::tma_stores, [=] {
    // The hardware clips whole vectors only: where part of one exists, all of it is written.
    box.for_each_chunk([&](u32 offset, u8* to, u32 bytes) {
      if (bytes) check_in_an_array(to, sizeof(Vector128), true, site), memcpy(to, source + offset, sizeof(Vector128));
    });
  });
}

}  // namespace tilemm::emu
