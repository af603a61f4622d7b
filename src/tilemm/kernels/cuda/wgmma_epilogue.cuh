// The wgmma kernel's epilogue. Each warp works alone, with its own panels of shared memory, so no warp ever
// waits for another.
#pragma once
#include "fragment_epilogue.cuh"
#include "wgmma_panels.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
class WarpEpilogue {
  using Result = typename Epilogue::Result;
  using Fragments = FragmentEpilogue<Epilogue, Cfg::strips, 64, Cfg::block_n>;
  using Writer = PanelWriter<Result, Cfg::store, Cfg::store_slots>;
  using Fetcher = PanelFetcher<Epilogue, Cfg::fetch_slots>;
  static constexpr int kPanels = Cfg::strips * Fragments::panels;

 public:
  static constexpr int shared_bytes = Writer::shared_bytes + Fetcher::shared_bytes;

  TM_DEVICE WarpEpilogue(const Epilogue& epilogue, const Sizes& sizes, const TensorMap& result_map, u8* memory)
      : epilogue_(epilogue), sizes_(sizes), writer_(epilogue.result, result_map, sizes, memory),
        fetcher_(epilogue, sizes, memory + Writer::shared_bytes) {}

  // Starts the loads of a tile's inputs, which then arrive during its main loop.
  TM_DEVICE Fragments prefetch(Tile origin) {
    const Fragments fragments(epilogue_, sizes_, origin);
#pragma unroll
    for (int i = 0; i < Cfg::fetch_slots; ++i) fetch(fragments, i);
    return fragments;
  }

  TM_DEVICE void finish(const Fragments& fragments, const float (&sums)[Cfg::strips][Cfg::block_n / 2]) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const int strip = i / Fragments::panels, panel = i % Fragments::panels;
      PanelResults<Result> results;
      fragments.compute(results, sums[strip], strip, panel, fetcher_.await(i));
      fetch(fragments, i + Cfg::fetch_slots);
      // A last, narrower panel does not fill the tensor map's box.
      if (Cfg::store == Store::direct || Fragments::blocks_in(panel) < kPanelBlocks) fragments.store_direct(results, strip, panel);
      else writer_.write(results, fragments.corner(strip, panel));
    }
  }

  TM_DEVICE void drain() const { writer_.drain(); }

 private:
  TM_DEVICE void fetch(const Fragments& fragments, int i) {
    const int panel = i % Fragments::panels;
    fetcher_.start(i, fragments.corner(i / Fragments::panels, panel), i < kPanels ? 8 * Fragments::blocks_in(panel) : 0);
  }

  const Epilogue& epilogue_;
  const Sizes& sizes_;
  Writer writer_;
  Fetcher fetcher_;
};

}  // namespace tilemm
