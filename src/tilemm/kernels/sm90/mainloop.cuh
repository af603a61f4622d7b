// The consumers' main loop: wgmma multiplies the k-blocks where they lie in the ring.
#pragma once
#include "sm90/tma_loader.cuh"

namespace tilemm {

template <class Cfg>
struct Mainloop {
  static constexpr int loops = Cfg::products == Products::in_turn ? 2 : 1;
  static constexpr int kColumns = Cfg::block_n / loops, kLoopSums = kColumns / 2;
  using A = StagedOperand<Cfg, Cfg::block_m, Cfg::a_k_major, 0>;
  using B = StagedOperand<Cfg, kColumns, Cfg::b_k_major, A::Layout::bytes, Cfg::products == Products::stacked ? 2 : 1>;
  using Accumulators = typename Cfg::Accumulator[Cfg::strips][loops * kLoopSums];
  using OwnTypes = Types<typename Cfg::A, typename Cfg::B>;
  using Step = Steps<Cfg>;
  static constexpr int stage_bytes = A::Layout::bytes + B::Layout::bytes;
  static_assert(Cfg::summing == Summing::whole || !Cfg::ping_pong);

  // Computes this warpgroup's rows of the tile. `all_issued` runs when the tensor cores have their last work.
  template <class Callback>
  static TM_DEVICE void multiply(Accumulators& sums, Ring<Cfg>& ring, const u32 (&k_blocks)[2], u32 first_row,
                                 Callback all_issued) {
    for_each_index<loops>([&](auto loop) {
      constexpr int first_sum = loop.value * kLoopSums;
      const u32 depth = k_blocks[loop.value];
      if constexpr (Step::promoted) {
        multiply_and_promote<first_sum>(sums, ring, depth, first_row);
      } else if constexpr (Cfg::summing == Summing::bytes) {
        sum_byte_products<Cfg, first_sum, kLoopSums>(sums, depth, [&](auto& partial, Term term, auto types) {
          multiply_span<0, decltype(types)>(partial, ring, term.count, first_row, [] {});
        });
      } else {
        sum_in_spans<Cfg::span / Cfg::block_k, first_sum, kLoopSums>(sums, depth, [&](u32 first, u32 count) {
          multiply_span<first_sum, OwnTypes>(sums, ring, count, first_row, [&] {
            if (loop.value == loops - 1 && first + count == depth) all_issued();
          });
        });
      }
    });
  }

  // One k-block stays in flight while the next is issued, so each stage is released one turn late.
  template <int First, class Operands, class Held, class Callback>
  static TM_DEVICE void multiply_span(Held& sums, Ring<Cfg>& ring, u32 k_blocks, u32 first_row, Callback all_issued) {
    const auto next_block = [&](bool accumulate) {
      const u32 stage = ring.index();
      const Starts starts = await_block(ring, first_row);
      issue<Operands, First, Cfg::strips>(sums, starts, 0, accumulate);
      ring.advance();
      return stage;
    };
    u32 in_flight = next_block(false);
#pragma unroll 1
    for (u32 block = 1; block < k_blocks; ++block) {
      const u32 issued = next_block(true);
      ptx::wgmma_wait<1>();
      ring.release(in_flight);
      in_flight = issued;
    }
    all_issued();
    ptx::wgmma_wait<0>();
    ring.release(in_flight);
    pin<First>(sums);
  }

  // The strips take turns at one set of partial sums. While this warpgroup adds them, the other has the tensor cores.
  template <int First>
  static TM_DEVICE void multiply_and_promote(Accumulators& sums, Ring<Cfg>& ring, u32 k_blocks, u32 first_row) {
    clear_sums<First, kLoopSums>(sums);
    float partial[1][kLoopSums];
#pragma unroll 1
    for (u32 block = 0; block < k_blocks; ++block, ring.advance()) {
      const Starts starts = await_block(ring, first_row);
#pragma unroll
      for (int strip = 0; strip < Cfg::strips; ++strip) {
        issue<OwnTypes, 0, 1>(partial, starts, strip, false);
        ptx::wgmma_wait<0>();
        if (strip == Cfg::strips - 1) ring.release(ring.index());
        pin<0>(partial);
#pragma unroll
        for (int i = 0; i < kLoopSums; ++i) sums[strip][First + i] += partial[0][i];
      }
    }
  }

  struct Starts { u32 a, b; };

  static TM_DEVICE Starts await_block(const Ring<Cfg>& ring, u32 first_row) {
    const Starts starts{A::descriptor_start(ring.stage(), first_row), B::descriptor_start(ring.stage(), 0)};
    ring.wait_filled();
    return starts;
  }

  template <class Operands, int First, int Strips, class Held>
  static TM_DEVICE void issue(Held& sums, Starts starts, int first_strip, bool accumulate) {
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Step::count; ++step)
#pragma unroll
      for (int strip = 0; strip < Strips; ++strip)
        ptx::wgmma<typename Operands::A, typename Operands::B, kColumns, Cfg::a_k_major, Cfg::b_k_major>(
            &sums[strip][First], A::descriptor(starts.a, 64 * (first_strip + strip), Step::a_k(step)),
            B::descriptor(starts.b, 0, Step::b_k(step)), accumulate || step > 0);
    ptx::wgmma_commit();
  }

  // The compiler does not know that a wait defines the sums.
  template <int First, class Accumulator, int Strips, int All>
  static TM_DEVICE void pin(Accumulator (&sums)[Strips][All]) {
#pragma unroll
    for (int i = 0; i < Strips * kLoopSums; ++i) ptx::pin_register(sums[i / kLoopSums][First + i % kLoopSums]);
  }
};

}  // namespace tilemm
