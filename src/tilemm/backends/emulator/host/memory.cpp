// Checked accesses to global and shared memory, commit groups, and cp.async.
#include "state.h"

namespace tilemm::emu {

void commit(Queue queue) {
  Groups& groups = me().queues[int(queue)];
  groups.committed.push_back(std::move(groups.open));
  groups.open.clear();
}

void wait_groups(Queue queue, u32 pending) {
  auto& committed = me().queues[int(queue)].committed;
  for (; committed.size() > pending; committed.pop_front())
    for (Work& work : committed.front()) work();
}

static void defer(Queue queue, Work work) { me().queues[int(queue)].open.push_back(std::move(work)); }

// As on the hardware, the address carries the block's rank in its cluster.
u32 shared_address(const void* pointer) {
  return me().block % running.cluster << 24 | kSharedBase + (static_cast<const u8*>(pointer) - me().shared);
}

static void check_after_previous_kernel(Site site) {
  if (!me().may_touch_global) fault(site, "it touches global memory before wait_for_previous_kernel");
}

static void check_in_an_array(const void* pointer, u64 bytes, bool writing, Site site) {
  const u64 address = reinterpret_cast<u64>(pointer);
  for (const Region* region = running.regions; region < running.regions + running.region_count; ++region)
    if (address >= region->begin && address + bytes <= region->end && (region->writable || !writing)) return;
  fault(site, "global %s of %llu bytes at %p is out of bounds", writing ? "write" : "read", bytes, pointer);
}

void check_global(const void* pointer, u64 bytes, u64 alignment, bool writing, Site site) {
  check_after_previous_kernel(site);
  if (reinterpret_cast<u64>(pointer) & (alignment - 1))
    fault(site, "global access at %p is misaligned: it needs %llu bytes", pointer, alignment);
  check_in_an_array(pointer, bytes, writing, site);
}

void check_shared(const void* pointer, u64 bytes, u64 alignment, Site site) {
  const i64 offset = static_cast<const u8*>(pointer) - me().shared;
  if (offset < 0 || offset + bytes > running.shared_bytes)
    fault(site, "shared access of %llu bytes at offset %lld is out of bounds: the block has %u", bytes, offset,
          running.shared_bytes);
  if (offset & (alignment - 1))
    fault(site, "shared access at offset %lld is misaligned: it needs %llu bytes", offset, alignment);
}

void store_shared(void* to, const void* value, u32 bytes, u32 alignment, Site site) {
  check_shared(to, bytes, alignment, site);
  memcpy(to, value, bytes);
  me().home->writers[(static_cast<u8*>(to) - me().shared) / sizeof(Vector128)] = {me().thread, me().fences};
}

static Block& live_peer(u32 rank, Site site) {
  if (rank >= running.cluster) fault(site, "its cluster has no block %u", rank);
  if (!cluster.blocks[rank].live) fault(site, "it reaches into block %u of its cluster, which has exited", rank);
  return cluster.blocks[rank];
}

template <class T>
static T* in_peer(T* pointer, Block& peer) {
  return reinterpret_cast<T*>(peer.shared + (reinterpret_cast<u8*>(pointer) - me().shared));
}

void store_peer(Vector128* to, u32 rank, const Vector128& value, Site site) {
  check_shared(to, sizeof(Vector128), sizeof(Vector128), site);
  *in_peer(to, live_peer(rank, site)) = value;
}

void copy_async(void* to, const void* from, u32 bytes, u32 existing, Site site) {
  check_shared(to, bytes, bytes, site);
  if (existing) check_global(from, existing, bytes, false, site);
  memset(to, kPoison, bytes);
  defer(Queue::copies, [=] {
    memset(to, 0, bytes);
    memcpy(to, from, existing);
  });
}

// Where the hardware puts the byte that would be at this shared offset, under a swizzle of this width.
static u32 swizzled(u32 offset, u32 width) { return offset ^ ((offset >> 7 & (width / 16 - 1)) << 4); }

}  // namespace tilemm::emu
