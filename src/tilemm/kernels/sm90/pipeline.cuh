// The ring of stages between producers and consumers. Each thread has its own Pipeline: a position that it carries
// from tile to tile and never resets, because a barrier shows only the parity of its phase.
#pragma once
#include "sm90/parts.cuh"

namespace tilemm {

template <int Stages>
struct PipelineBarriers {
  Mbarrier full[Stages];   // both loaders have arrived, and all its bytes have landed
  Mbarrier empty[Stages];  // every reader is done, under multicast in all the cluster
};

template <class Cfg>
class Pipeline {
 public:
  TM_DEVICE Pipeline(PipelineBarriers<Cfg::max_stages>& barriers, u8* memory, const Divisor& stages,
                     const u32& other_blocks, u32 stage_bytes = Cfg::stage_bytes)
      : barriers_(barriers), memory_(memory), stages_(stages), other_blocks_(other_blocks), stage_bytes_(stage_bytes),
        rank_(ptx::shuffle(ptx::rank_in_cluster(), 0)) {}

  // One thread of each consumer warp calls this. They share the work, since it delays the first load.
  TM_DEVICE void initialise(u32 warp, u32 loader_arrivals) const {
    constexpr u32 readers = (Cfg::ping_pong ? 1 : Cfg::consumers) * kGroupWarps / kReaderWarps;
#pragma unroll 1
    for (u32 stage = warp; stage < stages_.value; stage += Cfg::consumers * kGroupWarps) {
      ptx::mbarrier_init(&barriers_.full[stage], loader_arrivals);
      ptx::mbarrier_init(&barriers_.empty[stage], (other_blocks_ + 1) * readers);
    }
  }

  TM_DEVICE u8* memory() const { return memory_; }
  TM_DEVICE u32 stages() const { return stages_.value; }
  TM_DEVICE u32 rank() const { return rank_; }
  TM_DEVICE u32 index() const { return index_; }
  TM_DEVICE u8* stage() const { return memory_ + index_ * stage_bytes_; }

  TM_DEVICE void advance() {
    if (++index_ == stages_.value) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

  TM_DEVICE void skip(u32 count) {
    index_ += count;
    phase_ ^= stages_.take_quotient(index_) & 1;
  }

  // Producer: waits until the stage is empty, and returns the barrier that its copies must signal.
  TM_DEVICE Mbarrier* acquire() const {
    wait_empty();
    return &barriers_.full[index_];
  }

  // The same for TMA, whose barrier must know how many bytes will come.
  TM_DEVICE Mbarrier* acquire(u32 bytes) const {
    Mbarrier* const full = acquire();
    ptx::mbarrier_arrive_expect(full, bytes);
    return full;
  }

  // Producer: waits until every stage is empty.
  TM_DEVICE void drain() {
    for (u32 i = 0; i < stages_.value; ++i, advance()) wait_empty();
  }

  // Consumer.
  TM_DEVICE void wait_full() const { ptx::mbarrier_wait(&barriers_.full[index_], phase_); }

  // Consumer: one thread of each reader tells each block that takes part in the multicast.
  TM_DEVICE void release(u32 index, bool was_used = true) const {
    if constexpr (Cfg::threads_read_stages) ptx::sync_warp();  // every lane has read it
    // A warp's arrivals go one after another, so the reader's warps share them out.
    const u32 other = ptx::lane_index() * kReaderWarps + ptx::thread_index() / kWarpSize % kReaderWarps;
    if (was_used && other <= other_blocks_) ptx::mbarrier_arrive(barriers_.empty, index, rank_ ^ other);
  }

 private:
  // A wgmma ends for its whole warpgroup at once, so one warp can speak for all. That matters, since an arrival takes
  // its barrier about eight clocks. Where threads read a stage themselves, each warp must speak for itself.
  static constexpr u32 kReaderWarps = Cfg::threads_read_stages ? 1 : kGroupWarps;

  TM_DEVICE void wait_empty() const { ptx::mbarrier_wait(&barriers_.empty[index_], phase_ ^ 1); }

  PipelineBarriers<Cfg::max_stages>& barriers_;
  u8* const memory_;
  const Divisor& stages_;
  const u32& other_blocks_;  // one less than a power of two
  const u32 stage_bytes_;
  const u32 rank_;  // shuffled, or it would be read from its slow special register at every use
  u32 index_ = 0, phase_ = 0;
};

// Ping-pong: the two consumers take turns at the tensor cores. The order is needed for correctness too, since
// a consumer that ran a whole phase ahead would misread the barriers' parity.
struct Turns {
  Mbarrier may_start[2];

  TM_DEVICE void initialise() {
    for (Mbarrier& bar : may_start) ptx::mbarrier_init(&bar, kGroupWarps);
  }

  // Group 0 starts: parity 1 passes a new barrier.
  TM_DEVICE void wait(u32 group, u32 turn) { ptx::mbarrier_wait(&may_start[group], (turn ^ group ^ 1) & 1); }

  TM_DEVICE void pass(u32 group) {
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(may_start, group ^ 1, ptx::rank_in_cluster());
  }
};

}  // namespace tilemm
