// The TileEpilogue. Each warp works alone, with its own panels of shared memory, so no warp ever waits for another.
#pragma once
#include "epilogue/fragments.cuh"
#include "sm90/panel_fetcher.cuh"
#include "sm90/parts.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
class WarpEpilogue {
  using Fragments = FragmentEpilogue<Epilogue, Cfg::strips, kGroupRows, Cfg::tile_n>;
  using Writer = PanelWriter<Cfg::store, Cfg::store_slots, Cfg::result_bytes>;
  using Fetcher = PanelFetcher<Epilogue, Cfg::fetch_slots, Cfg::held_panels>;
  static constexpr int kPanels = Cfg::strips * Fragments::panels;

 public:
  using Function = Epilogue;
  static constexpr bool stores_by_tma = Cfg::store == Store::tma;
  static constexpr int shared_bytes = Writer::shared_bytes + Fetcher::shared_bytes;

  TM_DEVICE WarpEpilogue(const Epilogue& epilogue, const Sizes& sizes, const TensorMap* result_maps, u8* memory)
      : epilogue_(epilogue), result_maps_(result_maps), writer_(sizes, memory),
        fetcher_(epilogue, sizes, memory + Writer::shared_bytes), sizes_(sizes) {}

  struct Inputs {
    Fragments fragments;
    typename Fetcher::Registers held;
  };

  // Starts the loads of a tile's inputs, which then arrive during its main loop.
  TM_DEVICE Inputs prefetch(Tile origin) {
    Inputs inputs{{epilogue_, sizes_, origin}, {}};
#pragma unroll
    for (int i = 0; i < Cfg::fetch_slots; ++i) fetch(inputs, i);
#pragma unroll
    for (int i = Cfg::fetch_slots; i < Cfg::fetch_slots + Cfg::held_panels; ++i)
      fetcher_.hold(inputs.held, i, inputs.fragments.corner(strip_of(i), panel_of(i)), columns_of(i));
    return inputs;
  }

  TM_DEVICE void finish(Inputs& inputs, TileAccumulators<Cfg>& acc) {
    Fragments& fragments = inputs.fragments;
    for_each_index<kPanels>([&](auto number) {
      constexpr int strip = strip_of(number.value), panel = panel_of(number.value);
      if constexpr (Cfg::products == Products::interleaved && panel == 0) separate_columns(acc[strip]);
      typename Fragments::Panel values;
      fragments.compute(values, acc[strip], strip, panel, fetcher_.await(number.value));
      fragments.for_each_result(values, panel, [&](auto which, const auto& results) {
        // A last, narrower panel does not fill the tensor map's box.
        if constexpr (Cfg::panelled_results >> which.value & 1 && Fragments::blocks_in(panel) == kPanelBlocks)
          writer_.write(epilogue_.result(which), result_maps_[which.value], results, fragments.corner(strip, panel));
        else
          fragments.store_direct(epilogue_.result(which), results, strip, panel);
      });
      // Only now, when the results have left their registers, is there room for its addresses.
      fetch(inputs, number.value + Cfg::fetch_slots);
      fragments.reduce(values, strip, panel);
    });
  }

  TM_DEVICE void drain() const { writer_.drain(); }

 private:
  // From left to right, so that neighbouring stores follow each other. A reduction down columns needs the other order.
  static constexpr int strip_of(int i) { return Epilogue::reduces_down ? i % Cfg::strips : i / Fragments::panels; }
  static constexpr int panel_of(int i) { return Epilogue::reduces_down ? i / Cfg::strips : i % Fragments::panels; }
  static constexpr int columns_of(int i) { return i < kPanels ? 8 * Fragments::blocks_in(panel_of(i)) : 0; }

  TM_DEVICE void fetch(const Inputs& inputs, int i) {
    fetcher_.start(inputs.held, i, inputs.fragments.corner(strip_of(i), panel_of(i)), columns_of(i));
  }

  const Epilogue& epilogue_;
  const TensorMap* const result_maps_;
  Writer writer_;
  Fetcher fetcher_;
  const Sizes& sizes_;
};

}  // namespace tilemm
