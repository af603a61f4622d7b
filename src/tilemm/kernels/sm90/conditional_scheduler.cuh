// The Scheduler for a launch that an earlier one may have made needless. It then has no tiles.
#pragma once
#include "sm90/parts.cuh"

namespace tilemm {

template <class Inner>
class ConditionalScheduler : public Inner {
 public:
  struct Params { TM_FIELDS(ConditionalParams); };

  TM_DEVICE ConditionalScheduler(const Params& params, const Sizes& sizes, const SplitK& split_k,
                                 const Multicast& multicast)
      : Inner(params.inner, sizes, split_k, multicast), wanted_(params.wanted) {}

  TM_DEVICE bool done() const { return Inner::done() || !ptx::load_global(wanted_); }

 private:
  const bool* const wanted_;
};

}  // namespace tilemm
