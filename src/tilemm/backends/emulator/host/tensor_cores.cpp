// The 16-bit floats, ldmatrix and stmatrix, mma and wgmma.
//
// Sums are plain float additions. The hardware rounds them differently, so the two agree bit for bit only
// where the sums are exact.
#include "state.h"

namespace tilemm::emu {

template <class To, class From>
static To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

float f16_to_float(f16 value) {
  const u32 sign = u32(value.bits >> 15) << 31, magnitude = value.bits & 0x7fff;
  if (magnitude >= 0x7c00) return bits_as<float>(sign | 0x7f800000 | magnitude << 13);
  if (magnitude < 0x400) return bits_as<float>(sign | bits_as<u32>(magnitude * 0x1p-24f));
  return bits_as<float>(sign | (magnitude << 13) + (112 << 23));
}

static u32 round_to_even(u32 bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

f16 float_to_f16(float value) {
  const u32 sign = bits_as<u32>(value) >> 31 << 15;
  const float size = std::fabs(value);
  if (value != value) return {0x7fff};
  if (size >= 65520.0f) return {u16(sign | 0x7c00)};
  if (size < 0x1p-14f) return {u16(sign | u32(std::rint(size * 0x1p24f)))};
  return {u16(sign | round_to_even(bits_as<u32>(size), 13) - (112 << 10))};
}

bf16 float_to_bf16(float value) { return {u16(value != value ? 0x7fff : round_to_even(bits_as<u32>(value), 16))}; }

static float decode(u16 bits, bool is_bf16) { return is_bf16 ? bits_as<float>(u32(bits) << 16) : f16_to_float({bits}); }

void load_matrices(u32* registers, const void* row, bool transpose, Site site) {
  check_shared(row, sizeof(Chunk), sizeof(Chunk), site);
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

void store_matrices(void* row, const u32* registers, Site site) {
  struct { const u32* registers; Chunk row; } offer{registers, {}};
  as_warp(offer, site, [](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      for (int matrix = 0; matrix < 4; ++matrix)
        of(8 * matrix + lane / 4).row.at[lane % 4] = of(lane).registers[matrix];
  });
  store_shared(row, &offer.row, sizeof(Chunk), sizeof(Chunk), site);
}

// Adds a[16][depth] b[n][depth] to a lane's accumulators, whose layout mma and wgmma share.
static void accumulate(float* d, int lane, int n, const float (*a)[16], const float (*b)[16], int depth) {
  for (int i = 0; i < n / 2; ++i) {
    const int row = lane / 4 + 8 * (i >> 1 & 1), column = 8 * (i >> 2) + lane % 4 * 2 + (i & 1);
    float sum = 0;
    for (int k = 0; k < depth; ++k) sum += a[row][k] * b[column][k];
    d[i] += sum;
  }
}

void mma(MmaFragments fragments, int depth, bool is_bf16, Site site) {
  as_warp(fragments, site, [&](auto of) {
    float a[16][16], b[8][16];
    for (int lane = 0; lane < kWarpSize; ++lane)
      for (int k = lane % 4 * 2; k < depth; k += 8)
        for (int e = 0; e < 2; ++e) {
          for (int half = 0; half < 2; ++half)
            a[lane / 4 + 8 * half][k + e] = decode(of(lane).a[k / 8 * 2 + half] >> 16 * e, is_bf16);
          b[lane / 4][k + e] = decode(of(lane).b[k / 8] >> 16 * e, is_bf16);
        }
    for (int lane = 0; lane < kWarpSize; ++lane) accumulate(of(lane).d, lane, 8, a, b, depth);
  });
}

// Reads `count` rows of 16 k as the hardware does: through the fields of the descriptor alone.
static void read_operand(float (*to)[16], u64 descriptor, bool k_major, int first, int count, bool is_bf16, Site site) {
  const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) * 16; };
  const u32 start = field(0) - kSharedBase, leading = field(16), stride = field(32), mode = descriptor >> 62;
  if (!mode || descriptor & 0x3fffc000c000c000)
    fault(site, "a wgmma descriptor has no swizzle, or has reserved bits set");
  const u32 width = 256 >> mode, run = width / 2;
  for (int row = first; row < first + count; ++row)
    for (int k = 0; k < 16; ++k) {
      const u32 offset = k_major ? row / 8 * stride + row % 8 * width + 2 * k
                                 : row / run * leading + row % run * 2 + k / 8 * stride + k % 8 * width;
      const u32 place = swizzled(start + offset, width);
      if (place >= running.shared_bytes) check_shared(me().shared + place, 2, 2, site);
      to[row - first][k] = decode(*reinterpret_cast<const u16*>(me().shared + place), is_bf16);
    }
}

void wgmma_fence(Site site) {
  shuffle(0, 0, site);
  me().wgmma_fenced = true;
}

// Lane 0 queues the work for its whole warp.
void wgmma(Wgmma instruction, Site site) {
  if (!me().wgmma_fenced) fault(site, "a wgmma comes with no wgmma_fence before it");
  as_warp(instruction, site, [&](auto of) {
    std::vector<float*> sums;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      if (of(lane).a != instruction.a || of(lane).b != instruction.b)
        fault(site, "its warp's lanes have different descriptors");
      sums.push_back(of(lane).d);
    }
    Thread& first_lane = *(&me() - me().thread % kWarpSize);
    first_lane.queues[int(Queue::wgmma)].open.push_back([=, w = instruction] {
      float a[16][16], b[256][16];
      read_operand(a, w.a, w.a_k_major, me().thread / kWarpSize % kGroupWarps * 16, 16, w.is_bf16, site);
      read_operand(b, w.b, w.b_k_major, 0, w.n, w.is_bf16, site);
      for (int lane = 0; lane < kWarpSize; ++lane) {
        if (!w.accumulate) std::fill_n(sums[lane], w.n / 2, 0.0f);
        accumulate(sums[lane], lane, w.n, a, b, 16);
      }
    });
  });
}

void wgmma_wait(u32 pending, Site site) {
  shuffle(0, 0, site);
  wait_groups(Queue::wgmma, pending);
  shuffle(0, 0, site);
  if (!pending) me().wgmma_fenced = false;
}

}  // namespace tilemm::emu
