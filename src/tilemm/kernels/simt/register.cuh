// Rung 3: each thread keeps 8x8 accumulators in registers, so 16 values from shared memory feed 64 multiplications.
// Where the epilogue leaves room it keeps 8x16.
// While one k-block is multiplied, the next is on its way from global memory, through registers, into the
// other of two buffers.
#pragma once
#include "common/operands.cuh"
#include "simt/register_loader.cuh"
#include "epilogue/runs.cuh"

namespace tilemm {

// The inner step of a product. pairwise.cuh has others.
template <class T>
struct Multiplying {
  static constexpr bool ignores_zeros = true;  // with which a short k-block is filled up

  static TM_DEVICE T step(T a, T b, T sum) { return multiply_add(a, b, sum); }
};

template <class Cfg, class Epilogue, class Inner = Multiplying<typename Epilogue::Accumulator>>
struct RegisterGemm {
  using Params = PointerParams<Cfg, Epilogue>;
  using Accumulator = typename Epilogue::Accumulator;
  using LoaderA = RegisterLoader<Cfg, typename Cfg::A, Accumulator, Cfg::block_m, Cfg::a_k_major, Cfg::a_wide>;
  using LoaderB = RegisterLoader<Cfg, typename Cfg::B, Accumulator, Cfg::block_n, Cfg::b_k_major, Cfg::b_wide>;

  struct Buffer {
    typename LoaderA::SharedTile a;
    typename LoaderB::SharedTile b;
  };
  static_assert(2 * sizeof(Buffer) == Cfg::shared_bytes);

  // A warp is 4x8 lanes. A thread's rows and columns come in runs of 4, with the other lanes' runs between them:
  // each wide shared load of the warp then reads neighbours, and no bank twice.
  static constexpr int kRowGap = 16, kColumnGap = 32, kColumns = Cfg::thread_columns;

  struct WarpLayout {
    static constexpr int patch_rows = Epilogue::reductions ? 4 : 1, patches_down = 8 / patch_rows;
    static constexpr int patch_columns = 4, patches_across = kColumns / 4, thread_columns = kColumns;
    static constexpr u32 row_lanes = 0b10001, column_lanes = 0b01110;
    static constexpr u32 rows = 32, columns = 8 * kColumns, interleaved = 1, row_gap = rows;

    static TM_DEVICE u32 row(u32 i) {
      return (ptx::lane_index() / 16 * 2 + ptx::lane_index() % 2) * 4 + i / 4 * kRowGap + i % 4;
    }
    static TM_DEVICE u32 column(u32 j) { return ptx::lane_index() / 2 % 8 * 4 + j / 4 * kColumnGap + j % 4; }
  };

  // Wide threads go down and up their columns. Each step then has an operand of the last, in the reuse cache.
  static constexpr bool kZigzags = kColumns > 8;

  struct Fragments {
    Vector<Accumulator, 4> a[2], b[kColumns / 4];

    TM_DEVICE void load(const Buffer& from, int k, u32 row, u32 column) {
#pragma unroll
      for (int run = 0; run < 2; ++run)
        a[run] = ptx::load_shared(reinterpret_cast<const Vector<Accumulator, 4>*>(&from.a[k][row + run * kRowGap]));
#pragma unroll
      for (int run = 0; run < kColumns / 4; ++run)
        b[run] =
            ptx::load_shared(reinterpret_cast<const Vector<Accumulator, 4>*>(&from.b[k][column + run * kColumnGap]));
    }

    TM_DEVICE void multiply_into(Accumulator (&acc)[8][kColumns]) const {
#pragma unroll
      for (int step = 0; step < 8 * kColumns; ++step) {
        const int run = step / 8, along = kZigzags && run % 2 ? 7 - step % 8 : step % 8;
        const int i = kZigzags ? along : run, j = kZigzags ? run : along;
        acc[i][j] = Inner::step(a[i / 4].at[i % 4], b[j / 4].at[j % 4], acc[i][j]);
      }
    }
  };

  // `row` and `column` are the thread's first in the tile.
  static TM_DEVICE void multiply(Accumulator (&acc)[8][kColumns], const Operands<Cfg>& operands, Sizes sizes, Tile tile,
                                 u32 row, u32 column, Buffer* buffers) {
    // The short k-block comes first, so that the loop needs no bounds checks.
    const u32 depth = operands.depth(tile.batch), k_blocks = (depth + Cfg::block_k - 1) / Cfg::block_k;
    const int first_k = int(depth - k_blocks * Cfg::block_k);
    LoaderA a(operands.a, tile.batch, tile.row, sizes.m, first_k);
    LoaderB b(operands.b, tile.batch, tile.column, sizes.n, first_k);
    a.store(buffers[0].a);
    b.store(buffers[0].b);
    ptx::sync_block();

    Fragments fragments[2];
    fragments[0].load(buffers[0], 0, row, column);
    u32 current = 0;
    int padding = -first_k;  // steps
    const auto all_but_last_step = [&] {
#pragma unroll
      for (int k = 0; k < Cfg::block_k - 1; ++k) {
        fragments[(k + 1) % 2].load(buffers[current], k + 1, row, column);
        if (Inner::ignores_zeros || k >= padding) fragments[k % 2].multiply_into(acc);
      }
      padding = 0;
    };
#pragma unroll 1
    for (u32 block = 1; block < k_blocks; ++block) {
      a.load_next(operands.a);
      b.load_next(operands.b);
      all_but_last_step();
      // The last step's fragments are in registers already, so it can cover the change of buffers.
      current ^= 1;
      a.store(buffers[current].a);
      b.store(buffers[current].b);
      ptx::sync_block();
      fragments[0].load(buffers[current], 0, row, column);
      fragments[1].multiply_into(acc);
    }
    all_but_last_step();
    fragments[1].multiply_into(acc);
  }

  static TM_DEVICE void run(const Params& p) {
    Buffer* buffers = reinterpret_cast<Buffer*>(ptx::shared_memory());
    const auto own = begin_share(p);
    if (!own.exists) return;
    const Tile tile = own.tile;
    constexpr int warps_across = Cfg::block_n / WarpLayout::columns;
    const u32 warp = ptx::thread_index() / kWarpSize;
    const u32 row = warp / warps_across * WarpLayout::rows, column = warp % warps_across * WarpLayout::columns;

    Accumulator acc[Epilogue::products][8][kColumns] = {};
    if constexpr (!Inner::ignores_zeros) {
#pragma unroll
      for (int i = 0; i < Epilogue::products * 64; ++i) acc[i / 64][i / 8 % 8][i % 8] = Inner::start();
    }
#pragma unroll
    for (int i = 0; i < Epilogue::products && own.has_terms(); ++i) {
      if (i > 0) ptx::sync_block();  // the first product's buffers are free
      multiply(acc[i], own.operands[i], own.sizes, tile, row + WarpLayout::row(0), column + WarpLayout::column(0),
               buffers);
    }

    const Tile origin{tile.batch, tile.row + row, tile.column + column};
    finish_runs<WarpLayout>(p.epilogue, own.sizes, origin, [&](int i, int j) {
      return typename Epilogue::Accumulators{{acc[0][i][j], acc[Epilogue::products - 1][i][j]}};
    });
  }
};

}  // namespace tilemm
