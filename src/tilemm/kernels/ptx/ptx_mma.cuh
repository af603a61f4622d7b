// Warp-wide matrix instructions. Every lane of the warp must call them together.
//
// In an 8x8 matrix of 16-bit values, lane l holds row l / 4, columns 2 (l % 4) and the next.
#pragma once

namespace tilemm::ptx {

// Loads four 8x8 matrices, one a register. Lane l points at row l % 8 of matrix l / 8.
template <bool Transpose>
TM_DEVICE void load_matrices(u32 (&r)[4], const void* row) {
  if constexpr (Transpose)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
}

// The reverse of load_matrices<false>. From sm_90.
TM_DEVICE void store_matrices(void* row, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// d[16x8] += a[16x8] b[8x8] in f16: Turing's shape.
TM_DEVICE void mma_k8(float* d, u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(b));
}

// d[16x8] += a[16x16] b[16x8]. From sm_80.
template <class T>
TM_DEVICE void mma_k16(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define TM_MMA(type)                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, f16>) TM_MMA("f16");
  else TM_MMA("bf16");
#undef TM_MMA
}

}  // namespace tilemm::ptx
