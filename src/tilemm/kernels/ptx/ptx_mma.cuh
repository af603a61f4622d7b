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

// The reverse of load_matrices. From sm_90.
template <bool Transpose>
TM_DEVICE void store_matrices(void* row, const u32 (&r)[4]) {
  if constexpr (Transpose)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(row)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// The operands that mma and wgmma share: A, B, the k of a step, their names, the accumulators' name, and their
// registers. A float is read as tf32.
#define TM_FOR_EACH_PAIR(X)                                                                                \
  X(f16, f16, "k16", ".f16.f16", ".f32", "+f")     X(bf16, bf16, "k16", ".bf16.bf16", ".f32", "+f")        \
  X(e4m3, e4m3, "k32", ".e4m3.e4m3", ".f32", "+f") X(e4m3, e5m2, "k32", ".e4m3.e5m2", ".f32", "+f")        \
  X(e5m2, e4m3, "k32", ".e5m2.e4m3", ".f32", "+f") X(e5m2, e5m2, "k32", ".e5m2.e5m2", ".f32", "+f")        \
  X(float, float, "k8", ".tf32.tf32", ".f32", "+f") TM_FOR_EACH_INTEGER_PAIR(X)
#define TM_FOR_EACH_INTEGER_PAIR(X)                                                                        \
  X(i8, i8, "k32", ".s8.s8", ".s32", "+r") X(i8, u8, "k32", ".s8.u8", ".s32", "+r")                        \
  X(u8, i8, "k32", ".u8.s8", ".s32", "+r") X(u8, u8, "k32", ".u8.u8", ".s32", "+r")

// d[16x8] += a b, over 32 bytes of k. From sm_80, and float8 from sm_89. Integer accumulators wrap.
template <class A, class B, class Accumulator>
TM_DEVICE void mma(Accumulator* d, const u32 (&a)[4], u32 b0, u32 b1) {
#define TM_MMA(First, Second, k, names, acc, kept)                                                        \
  if constexpr (is_same<A, First> && is_same<B, Second>)                                                   \
    asm("mma.sync.aligned.m16n8" k ".row.col" acc names acc                                              \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                 \
        : kept(d[0]), kept(d[1]), kept(d[2]), kept(d[3])                                                   \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  TM_FOR_EACH_PAIR(TM_MMA)
#undef TM_MMA
}

// Turing's shapes, over 16 bytes of k: d[16x8] += a b in f16, and d[8x8] += a b in bytes.
TM_DEVICE void mma_turing(float* d, u32 a0, u32 a1, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(b));
}

template <class A, class B>
TM_DEVICE void mma_turing(i32* d, u32 a, u32 b) {
#define TM_MMA(First, Second, k, names, acc, kept)                                                        \
  if constexpr (is_same<A, First> && is_same<B, Second>)                                                   \
    asm("mma.sync.aligned.m8n8k16.row.col" acc names acc " {%0, %1}, {%2}, {%3}, {%0, %1};"              \
        : kept(d[0]), kept(d[1]) : "r"(a), "r"(b));
  TM_FOR_EACH_INTEGER_PAIR(TM_MMA)
#undef TM_MMA
}

// d[8x8] += a[8x4] b[4x8]. From sm_80.
TM_DEVICE void mma_f64(double* d, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(d[0]), "+d"(d[1]) : "d"(a), "d"(b));
}

// d[16x8] += a[16x4] b[4x8]. From sm_90, where only this has the full rate.
TM_DEVICE void mma_f64(double* d, double a0, double a1, double b) {
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3]) : "d"(a0), "d"(a1), "d"(b));
}

}  // namespace tilemm::ptx
