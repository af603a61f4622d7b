// ldmatrix and stmatrix, mma and wgmma.
//
// float8 accumulators lose their low bits as on Hopper. Other float accumulators are rounded properly, which the
// hardware does not do, so the two agree bit for bit only where the accumulators are exact.
#include "state.h"

namespace tilemm::emu {

void load_matrices(u32* registers, const void* row, bool transpose, Site site) {
  check_shared(row, sizeof(Vector128), sizeof(Vector128), site);
  struct { u32* registers; const u16* row; } offer{registers, static_cast<const u16*>(row)};
  as_warp(offer, site, [&](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int i) -> u32 {
          const int r = lane / 4, c = lane % 4 * 2 + i;
          return transpose ? of(8 * matrix + c).row[r] : of(8 * matrix + r).row[c];
        };
        of(lane).registers[matrix] = element(0) | element(1) << 16;
      }
  });
}

void store_matrices(void* row, const u32* registers, bool transpose, Site site) {
  struct { const u32* registers; Vector<u16, 8> row; } offer{registers, {}};
  as_warp(offer, site, [&](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      for (int i = 0; i < 8; ++i) {
        const int matrix = i / 2, r = lane / 4, c = lane % 4 * 2 + i % 2;
        const u16 element = u16(of(lane).registers[matrix] >> 16 * (i % 2));
        of(8 * matrix + (transpose ? c : r)).row.at[transpose ? r : c] = element;
      }
  });
  store_shared(row, &offer.row, sizeof(Vector128), sizeof(Vector128), site);
}

using Row = double[32];  // one step's k

static float add_float8_products(float sum, const Row& a, const Row& b, int depth) {
  double largest = std::fabs(sum), exact = sum;
  for (int k = 0; k < depth; ++k) largest = std::max(largest, std::fabs(a[k] * b[k])), exact += a[k] * b[k];
  if (!largest || !std::isfinite(exact)) return exact;
  const double scale = power_of_2(13 - std::ilogb(largest));
  i64 units = sum * scale;
  for (int k = 0; k < depth; ++k) units += i64(a[k] * b[k] * scale);
  return units / scale;
}

// Adds a b to `count` of a lane's accumulators, whose layout mma and wgmma share.
static void accumulate(void* d, Type type, int lane, int count, const Row* a, const Row* b, int depth) {
  for (int i = 0; i < count; ++i) {
    const Row &row = a[lane / 4 + 8 * (i >> 1 & 1)], &column = b[8 * (i >> 2) + lane % 4 * 2 + (i & 1)];
    if (float* sum = static_cast<float*>(d) + i; type == Type::e4m3 || type == Type::e5m2) {
      *sum = add_float8_products(*sum, row, column, depth);
      continue;
    }
    double sum = 0;
    for (int k = 0; k < depth; ++k) sum += row[k] * column[k];
    if (type == Type::f64) static_cast<double*>(d)[i] += sum;
    else if (type == Type::i8 || type == Type::u8) static_cast<u32*>(d)[i] += u32(i32(sum));
    else static_cast<float*>(d)[i] += sum;
  }
}

void mma(Mma instruction, Site site) {
  as_warp(instruction, site, [&](auto of) {
    const int size = size_of(instruction.a_type), depth = instruction.bytes / size, halves = instruction.rows / 8;
    const int held = std::max(1, 4 / size);  // elements of a register
    Row a[16], b[8];
    for (int lane = 0; lane < kWarpSize; ++lane)
      for (int part = 0; part < depth / (4 * held); ++part)
        for (int e = 0; e < held; ++e) {
          const int k = (4 * part + lane % 4) * held + e, shift = 8 * size * e;
          for (int half = 0; half < halves; ++half)
            a[lane / 4 + 8 * half][k] = decode(of(lane).a[part * halves + half] >> shift, instruction.a_type);
          b[lane / 4][k] = decode(of(lane).b[part] >> shift, instruction.b_type);
        }
    for (int lane = 0; lane < kWarpSize; ++lane)
      accumulate(of(lane).d, instruction.a_type, lane, 2 * halves, a, b, depth);
  });
}

// Reads one step of `count` rows as the hardware does: through the fields of the descriptor alone.
static void read_operand(Row* to, u64 descriptor, bool k_major, int first, int count, Type type, Site site) {
  const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) * 16; };
  const u32 start = field(0) - kSharedBase, leading = field(16), stride = field(32), mode = descriptor >> 62;
  if (!mode || descriptor & 0x3fffc000c000c000)
    fault(site, "a wgmma descriptor has no swizzle, or has reserved bits set");
  const u32 size = size_of(type), width = 256 >> mode, run = width / size;
  if (!k_major && size != 2) fault(site, "only 16-bit operands of wgmma can be transposed");
  for (int row = first; row < first + count; ++row)
    for (int k = 0; k < 32 / size; ++k) {
      const u32 offset = k_major ? row / 8 * stride + row % 8 * width + size * k
                                 : row / run * leading + row % run * size + k / 8 * stride + k % 8 * width;
      const u32 place = swizzled(start + offset, width);
      if (place >= running.shared_bytes) check_shared(me().shared + place, size, size, site);
      const u32 word = *reinterpret_cast<const u32*>(me().shared + place / 4 * 4);
      to[row - first][k] = decode(word >> place % 4 * 8, type);
    }
}

// As late as shared memory is read, so a fragment that is overwritten too soon gives a wrong result.
static void read_registers(Row* to, const std::vector<const u32*>& registers, Type type) {
  for (int lane = 0; lane < kWarpSize; ++lane)
    for (int i = 0; i < 8; ++i)
      to[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] =
          decode(registers[lane][i / 2] >> i % 2 * 16, type);
}

void wgmma_fence(Site site) {
  shuffle(0, 0, site);
  me().wgmma_fenced = true;
}

// Lane 0 queues the work for its whole warp.
void wgmma(Wgmma instruction, Site site) {
  if (!me().wgmma_fenced) fault(site, "a wgmma comes with no wgmma_fence before it");
  as_warp(instruction, site, [&](auto of) {
    std::vector<void*> acc;
    std::vector<const u32*> registers;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      if (of(lane).a != instruction.a || of(lane).b != instruction.b)
        fault(site, "its warp's lanes have different descriptors");
      acc.push_back(of(lane).d);
      registers.push_back(of(lane).a_registers);
    }
    Thread& first_lane = *(&me() - me().thread % kWarpSize);
    first_lane.queues[int(Queue::wgmma)].open.push_back([=, w = instruction] {
      static Row a[16], b[256];
      if (w.a_registers) read_registers(a, registers, w.a_type);
      else read_operand(a, w.a, w.a_k_major, me().thread / kWarpSize % kGroupWarps * 16, 16, w.a_type, site);
      read_operand(b, w.b, w.b_k_major, 0, w.n, w.b_type, site);
      for (int lane = 0; lane < kWarpSize; ++lane) {
        if (!w.accumulate) memset(acc[lane], 0, w.n / 2 * sizeof(u32));
        accumulate(acc[lane], w.a_type, lane, w.n / 2, a, b, 32 / size_of(w.a_type));
      }
    });
  });
}

void wgmma_wait(u32 pending, Site site) {
  shuffle(0, 0, site);
  wait_groups(Queue::wgmma, pending);
  sync_warpgroup(me().thread / kWarpSize / kGroupWarps, site);  // a wgmma ends for all four warps at once
  if (!pending) me().wgmma_fenced = false;
}

}  // namespace tilemm::emu
