// The state of the cluster that is running.
#pragma once
#define _XOPEN_SOURCE 700
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

namespace tilemm::emu {

constexpr u8 kPoison = 0xff;       // NaN in every float type
constexpr u32 kSharedBase = 1024;  // the shared address of a block's first byte, as on Hopper

using Work = std::function<void()>;

// Work that has been issued, in commit groups, and happens only when a wait forces it.
struct Groups {
  std::vector<Work> open;
  std::deque<std::vector<Work>> committed;

  bool idle() const {
    return open.empty() && std::all_of(committed.begin(), committed.end(), [](auto& group) { return group.empty(); });
  }
};

// A place where threads wait for each other. They sleep until `round` changes.
struct Meeting { u32 arrived = 0, round = 0; };

struct Warp {
  Meeting meeting;
  Site site;
  void* offered[kWarpSize];
};

struct BarrierState { u32 arrivals, pending, phase; i64 bytes; };

struct Block {
  u8* shared;
  u32 live;
  Meeting meeting, of_first_threads, of_warpgroups[8];
  std::vector<Warp> warps;
  std::map<const void*, BarrierState> barriers;
  int loads_in_flight = 0;
  u32 spare_registers = 0;
  // For each vector of shared memory: the thread that last stored to it, and how many fences it had done then.
  struct Writer { u32 thread = ~0u, fences = 0; };
  std::vector<Writer> writers;
};

struct Thread : Identity {
  Block* home;
  bool done;
  const u32* watched;  // it sleeps while this holds `seen`
  u32 seen;
  Site site;
  const BarrierState* awaited;
  Groups queues[3];
  u32 fences;
  bool wgmma_fenced;
  jmp_buf resume;
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<Thread> threads;
  u32 live;
  Meeting meeting;
  std::deque<Work> loads;  // they land only when no thread can run
};

extern Cluster cluster;
inline Thread& me() { return *static_cast<Thread*>(self); }

[[noreturn]] void fault(Site site, const char* format, ...);
void sleep_while(const u32& watched, u32 seen, Site site);
void leave_meetings();

}  // namespace tilemm::emu
