// Rung 2: a block copies a tile of each operand into shared memory, and all its threads use it. That divides
// the global loads by the tile's width, but every multiplication still costs two shared loads.
#pragma once
#include "common/operands.cuh"
#include "epilogue/elements.cuh"

namespace tilemm {

template <class Cfg, class Epilogue>
struct SharedGemm {
  using Params = PointerParams<Cfg, Epilogue>;
  using Accumulator = typename Epilogue::Accumulator;

  // The odd pitch puts the elements of a column in different banks.
  template <int Rows> using SharedTile = Accumulator[Rows][Cfg::block_k + 1];
  struct Shared {
    SharedTile<Cfg::block_m> a;
    SharedTile<Cfg::block_n> b;
  };
  static_assert(sizeof(Shared) <= Cfg::shared_bytes);

  // Neighbouring threads take neighbours in global memory. What lies outside the operand becomes zero.
  template <bool KMajor, int Rows, class T>
  static TM_DEVICE void copy_tile(SharedTile<Rows>& to, const Matrix<T>& from, Batch batch, u32 first_row, u32 rows,
                                  u32 first_k, u32 depth) {
    for (u32 i = ptx::thread_index(); i < Rows * Cfg::block_k; i += Cfg::threads) {
      const u32 row = KMajor ? i / Cfg::block_k : i % Rows;
      const u32 k = KMajor ? i % Cfg::block_k : i / Rows;
      const bool inside = first_row + row < rows && first_k + k < depth;
      ptx::store_shared(&to[row][k],
                        inside ? Accumulator(widen(from.load(batch, first_row + row, first_k + k))) : Accumulator(0));
    }
  }

  static TM_DEVICE Accumulator multiply(const Operands<Cfg>& operands, Sizes sizes, Tile tile, Shared& shared) {
    const u32 row = ptx::thread_index() / Cfg::block_n, column = ptx::thread_index() % Cfg::block_n;
    Accumulator sum = 0;
    for (u32 first_k = 0; first_k < operands.k; first_k += Cfg::block_k) {
      copy_tile<Cfg::a_k_major, Cfg::block_m>(shared.a, operands.a, tile.batch, tile.row, sizes.m, first_k, operands.k);
      copy_tile<Cfg::b_k_major, Cfg::block_n>(shared.b, operands.b, tile.batch, tile.column, sizes.n, first_k,
                                              operands.k);
      ptx::sync_block();  // the tiles are complete
#pragma unroll 16
      for (int k = 0; k < Cfg::block_k; ++k)
        sum = multiply_add(ptx::load_shared(&shared.a[row][k]), ptx::load_shared(&shared.b[column][k]), sum);
      ptx::sync_block();  // and nobody needs them any more
    }
    return sum;
  }

  static TM_DEVICE void run(const Params& p) {
    u8* const shared = ptx::shared_memory();
    const auto own = begin_share(p);
    if (!own.exists) return;
    const Tile tile = own.tile;
    typename Epilogue::Accumulators acc;
#pragma unroll
    for (int i = 0; i < Epilogue::products; ++i)
      acc.at[i] = multiply(own.operands[i], own.sizes, tile, *reinterpret_cast<Shared*>(shared));
    finish_element<Cfg::block_m, Cfg::block_n>(p.epilogue, own.sizes, tile, acc, shared);
  }
};

}  // namespace tilemm
