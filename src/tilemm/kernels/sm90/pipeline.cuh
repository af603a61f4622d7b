// The ring of stages between producers and consumers. Each thread has its own Ring: a position that it carries
// from tile to tile and never resets, because a barrier shows only the parity of its phase.
#pragma once
#include "sm90/dense_scheduler.cuh"

namespace tilemm {

constexpr int kProducers = 2;  // one for each operand

template <int Stages>
struct RingBarriers {
  Mbarrier filled[Stages];  // both producers have armed it, and all its bytes have landed
  Mbarrier freed[Stages];   // every warp that reads it is done, in both blocks of a pair
};

template <class Cfg>
class Ring {
 public:
  TM_DEVICE Ring(RingBarriers<Cfg::max_stages>& barriers, u8* memory, const Schedule& schedule)
      : barriers_(barriers), memory_(memory), schedule_(schedule), rank_(ptx::shuffle(ptx::rank_in_cluster(), 0)) {}

  // One thread of each consumer warp calls this. They share the work, since it delays the first load.
  TM_DEVICE void initialise(u32 warp) const {
    constexpr u32 readers = (Cfg::ping_pong ? 1 : Cfg::consumers) * kGroupWarps;
#pragma unroll 1
    for (u32 stage = warp; stage < schedule_.stages.value; stage += Cfg::consumers * kGroupWarps) {
      ptx::mbarrier_init(&barriers_.filled[stage], kProducers);
      ptx::mbarrier_init(&barriers_.freed[stage], schedule_.paired() ? 2 * readers : readers);
    }
  }

  TM_DEVICE u8* memory() const { return memory_; }
  TM_DEVICE u32 rank() const { return rank_; }
  TM_DEVICE u32 index() const { return index_; }
  TM_DEVICE u8* stage() const { return memory_ + index_ * Cfg::stage_bytes; }

  TM_DEVICE void advance() {
    if (++index_ == schedule_.stages.value) {
      index_ = 0;
      lap_ ^= 1;
    }
  }

  TM_DEVICE void skip(u32 count) {
    index_ += count;
    lap_ ^= schedule_.stages.take_quotient(index_) & 1;
  }

  // Producer: waits until the stage is free, and returns the barrier that its copies must signal.
  TM_DEVICE Mbarrier* claim(u32 bytes) const {
    wait_freed();
    ptx::mbarrier_arrive_expect(&barriers_.filled[index_], bytes);
    return &barriers_.filled[index_];
  }

  // Producer: waits until every stage is free.
  TM_DEVICE void drain() {
    for (u32 i = 0; i < schedule_.stages.value; ++i, advance()) wait_freed();
  }

  // Consumer.
  TM_DEVICE void wait_filled() const { ptx::mbarrier_wait(&barriers_.filled[index_], lap_); }

  // Consumer: one lane of the warp tells each block whose producers write this stage.
  TM_DEVICE void release(u32 index) const {
    const u32 lane = ptx::lane_index();
    if (lane <= u32(schedule_.paired())) ptx::mbarrier_arrive(&barriers_.freed[index], rank_ ^ lane);
  }

 private:
  TM_DEVICE void wait_freed() const { ptx::mbarrier_wait(&barriers_.freed[index_], lap_ ^ 1); }

  RingBarriers<Cfg::max_stages>& barriers_;
  u8* const memory_;
  const Schedule& schedule_;
  const u32 rank_;  // shuffled, or it would be read from its slow special register at every use
  u32 index_ = 0, lap_ = 0;
};

}  // namespace tilemm
