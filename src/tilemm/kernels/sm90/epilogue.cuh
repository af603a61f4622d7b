// The TileEpilogue. Each warp works alone, with its own panels of shared memory, so no warp ever waits for another.
#pragma once
#include "epilogue/fragments.cuh"
#include "sm90/panel_fetcher.cuh"
#include "sm90/parts.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
class WarpEpilogue {
  using Fragments = FragmentEpilogue<Epilogue, Cfg::strips, kGroupRows, Cfg::tile_n, Cfg::head_columns>;
  using Writer = PanelWriter<Cfg::tma_results != 0, Cfg::store_slots, Cfg::result_bytes, Cfg::head_columns>;
  using Fetcher = PanelFetcher<Epilogue, Cfg::fetch_slots, Cfg::head_columns>;
  static constexpr int kPanels = Cfg::strips * Fragments::panels;
  // Where all heads have the same inputs, as in a rotary embedding, one fetch serves a whole strip.
  static constexpr int kPanelsAFetch = Cfg::heads_share_fetches ? Fragments::panels : 1;
  static constexpr int kFetches = Cfg::fetch_slots ? kPanels / kPanelsAFetch : 0;

 public:
  using Function = Epilogue;
  using Barriers = typename Fetcher::Barriers;
  static constexpr bool uses_tma = Cfg::tma_results || kFetches > 0;
  static constexpr int maps = Epilogue::results + Epilogue::fetched;  // in this order
  static constexpr int shared_bytes = Writer::shared_bytes + Fetcher::shared_bytes;

  TM_DEVICE WarpEpilogue(const Epilogue& epilogue, const Sizes& sizes, const TensorMap* first_map, Barriers& barriers,
                         PanelMemory panels)
      : epilogue_(epilogue), result_maps_(first_map), writer_(sizes, panels.start),
        fetcher_(epilogue, sizes, first_map + Epilogue::results, barriers, panels.start + Writer::shared_bytes),
        sizes_(sizes) {}

  // Starts the loads of a tile's inputs, which then arrive during its main loop.
  TM_DEVICE Fragments prefetch(Tile origin) {
    const Fragments fragments(epilogue_, sizes_, origin);
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      if (i < Cfg::fetch_slots) fetcher_.start(i, corner_of_fetch(fragments, i));
      else fetcher_.bring_to_l2(corner_of_fetch(fragments, i));
    }
    return fragments;
  }

  // In place of `finish`. Shared memory must outlive the copies that write it.
  TM_DEVICE void abandon() {
    for (int i = 0; i < Cfg::fetch_slots; ++i) fetcher_.await(i);
  }

  TM_DEVICE void finish(Fragments& fragments, TileAccumulators<Cfg>& acc) {
    for_each_index<kPanels>([&](auto number) {
      constexpr int strip = strip_of(number.value), panel = panel_of(number.value);
      constexpr int fetch = number.value / kPanelsAFetch, next = fetch + Cfg::fetch_slots;
      if constexpr (Cfg::products == Products::interleaved && panel == 0) separate_columns(acc[strip]);
      if constexpr (Epilogue::reduces_rows && panel == 0) fragments.reduce_rows(acc[strip], strip);
      if constexpr (kFetches > 0 && number.value % kPanelsAFetch == 0) fetcher_.await(fetch);
      typename Fragments::Panel values;
      fragments.compute(values, acc[strip], strip, panel, fetcher_.slot(fetch));
      fragments.for_each_result(values, strip, panel, [&](auto which, const auto& results) {
        // A last, narrower panel does not fill the tensor map's box.
        constexpr int own = Fragments::blocks_in(panel) == kPanelBlocks ? 1 << which.value : 0;
        if constexpr (Cfg::tma_results & own)
          writer_.template write_by_tma<Cfg::ragged == Ragged::rows>(epilogue_.result(which), result_maps_[which.value],
                                                                     results, fragments.corner(strip, panel));
        else if constexpr (Cfg::row_results & own)
          writer_.write_by_rows(epilogue_.result(which), results, fragments.corner(strip, panel));
        else
          fragments.store_direct(epilogue_.result(which), results, strip, panel);
      });
      if constexpr (next < kFetches && (number.value + 1) % kPanelsAFetch == 0)
        fetcher_.start(next, corner_of_fetch(fragments, next));
      fragments.reduce(values, strip, panel);
    });
  }

  TM_DEVICE void drain() const { writer_.drain(); }

 private:
  // From left to right, so that neighbouring stores follow each other. A reduction down columns needs the other order.
  static constexpr int strip_of(int i) { return Epilogue::reduces_down ? i % Cfg::strips : i / Fragments::panels; }
  static constexpr int panel_of(int i) { return Epilogue::reduces_down ? i / Cfg::strips : i % Fragments::panels; }

  static TM_DEVICE Tile corner_of_fetch(const Fragments& fragments, int i) {
    return fragments.corner(strip_of(i * kPanelsAFetch), panel_of(i * kPanelsAFetch));
  }

  const Epilogue& epilogue_;
  const TensorMap* const result_maps_;
  Writer writer_;
  Fetcher fetcher_;
  const Sizes& sizes_;
};

}  // namespace tilemm
