// The parameters of every kernel that reads its operands through pointers.
#pragma once
#include "common/tile_order.cuh"

namespace tilemm {

template <class Cfg>
struct Operands {
  TM_FIELDS(Operands);

  TM_DEVICE u32 depth(Batch batch) const {
    return split_length ? smaller(split_length, k - batch.outer * split_length) : k;
  }
};

template <class Cfg, class Epilogue, int MainLoops = Epilogue::products>
struct PointerParams { TM_FIELDS(PointerParams); };

}  // namespace tilemm
