// The model of the hardware, as the wrapper layer calls it. It has no standard header, so kernels build fast.
//
// Threads are fibres, and one cluster runs at a time. Asynchronous work lands as late as the rules allow, and
// memory that is not yet valid holds poison, so a missing wait gives a wrong result instead of a lucky one.
#pragma once
#include "common/basics.cuh"

namespace tilemm::emu {

struct Site {
  const char* file;
  int line;
  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

// The bytes that one array spans.
struct Region { u64 begin, end, writable; };

struct Launch {
  void (*body)(const void* params);
  const void* params;
  u32 blocks, threads, cluster, shared_bytes;
  const Region* regions;
  u32 region_count;
};

struct Identity {
  u32 thread, block;
  u8* shared;
  bool may_touch_global;
};

extern Launch running;
extern Identity* self;

// Returns what went wrong, or null.
const char* launch(const Launch& what);

// threads.cpp
void sync_block(Site site);
void sync_first_threads(u32 count, Site site);
void sync_warpgroup(u32 group, Site site);
void sync_cluster(Site site);
u32 shuffle(u32 value, u32 from_lane, Site site);
u32 ballot(bool vote, Site site);
void set_registers(int count, Site site);

// memory.cpp
enum class Queue { copies, tma_stores, wgmma };
void commit(Queue queue);
void wait_groups(Queue queue, u32 pending);
u32 shared_address(const void* pointer);
void check_global(const void* pointer, u64 bytes, u64 alignment, bool writing, Site site);
void check_shared(const void* pointer, u64 bytes, u64 alignment, Site site);
void store_shared(void* to, const void* value, u32 bytes, u32 alignment, Site site);
void store_peer(Vector128* to, u32 rank, const Vector128& value, Site site);
void copy_async(void* to, const void* from, u32 bytes, u32 existing, Site site);

// tma.cpp
void mbarrier_init(Mbarrier* bar, u32 arrivals, Site site);
void mbarrier_arrive(Mbarrier* bar, u32 rank, u32 bytes, Site site);
void mbarrier_arrive_after_copies(Mbarrier* bar, Site site);
void mbarrier_wait(Mbarrier* bar, u32 parity, Site site);
void fence_for_tma();
void tma_load(void* to, const TensorMap* map, Vector<u32, 4> at, Mbarrier* bar, u32 ranks, Site site);
void tma_store(const TensorMap* map, Vector<u32, 4> at, const void* from, Site site);

// numbers.cpp
enum class Type { f16, bf16, tf32, e4m3, e5m2, i8, u8, f64 };
double decode(u64 bits, Type type);
u32 encode(float value, Type type);  // to nearest even. float8 saturates.

// tensor_cores.cpp
struct Mma {
  void* d;
  u64 a[4], b[2];  // a register each
  Type a_type, b_type;
  int rows, bytes;  // of A
};
struct Wgmma {
  void* d;
  u64 a, b;
  Type a_type, b_type;
  int n;
  bool a_k_major, b_k_major, accumulate;
  const u32* a_registers;  // in place of its descriptor
};
void load_matrices(u32* registers, const void* row, bool transpose, Site site);
void store_matrices(void* row, const u32* registers, bool transpose, Site site);
void mma(Mma instruction, Site site);
void wgmma_fence(Site site);
void wgmma(Wgmma instruction, Site site);
void wgmma_wait(u32 pending, Site site);

}  // namespace tilemm::emu
