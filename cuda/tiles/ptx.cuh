// All of the library's inline PTX. The emulator replaces this file, and only this one, with models;
// tests/cuda/primitives_test.cu compares the two on a GPU.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace linattn::cuda::ptx {

__device__ __forceinline__ std::byte* shared_memory() {
  extern __shared__ __align__(128) std::byte memory[];
  return memory;
}

__device__ __forceinline__ int thread_index() {
  const auto index = static_cast<int>(threadIdx.x);
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

// threadIdx.x and blockIdx.x, which the compiler must read anew each time; see warp.cuh.
__device__ __forceinline__ int reread_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

__device__ __forceinline__ unsigned reread_block_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Rounds two numbers to nearest even, into the low and the high half of a register.
__device__ __forceinline__ std::uint32_t pack_bf16(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ std::uint32_t pack_f16(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float widen_f16(std::uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// To 10 bits of mantissa, ties away from zero. The 13 bits below them are unspecified, and mma
// ignores them. PTX does not promise that layout, so the test of these primitives checks it.
__device__ __forceinline__ std::uint32_t round_tf32(float x) {
  std::uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// 2^x, to 2 ulp; subnormal results are 0.
__device__ __forceinline__ float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 1 / x, to 1 ulp; subnormal numbers are 0.
__device__ __forceinline__ float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// 1 / sqrt(x), to 2 ulp; subnormal numbers are 0.
__device__ __forceinline__ float reciprocal_sqrt(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// log2(x), to 2^-22, absolute between 0.5 and 2 and relative elsewhere; subnormal numbers are 0.
__device__ __forceinline__ float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Named barrier kId, which opens once kThreads threads, in whole warps, have waited or arrived at
// it, from any line of the kernel. What they all wrote before is then visible to those that waited.
// Barrier 0 belongs to __syncthreads().
template <int kId, int kThreads>
__device__ __forceinline__ void wait_at_barrier() {
  static_assert(kId > 0 && kId < 16 && kThreads > 0 && kThreads % 32 == 0);
  asm volatile("bar.sync %0, %1;" : : "n"(kId), "n"(kThreads) : "memory");
}

// Counts this warp at the barrier and goes on. The warp must not come to the barrier again before
// it has opened.
template <int kId, int kThreads>
__device__ __forceinline__ void arrive_at_barrier() {
  static_assert(kId > 0 && kId < 16 && kThreads > 32 && kThreads % 32 == 0);
  asm volatile("bar.arrive %0, %1;" : : "n"(kId), "n"(kThreads) : "memory");
}

// The same two for barrier kFirst + n, where n is the same in the whole warp.
template <int kFirst, int kThreads>
__device__ __forceinline__ void wait_at_nth_barrier(int n) {
  asm volatile("bar.sync %0, %1;" : : "r"(kFirst + n), "n"(kThreads) : "memory");
}
template <int kFirst, int kThreads>
__device__ __forceinline__ void arrive_at_nth_barrier(int n) {
  asm volatile("bar.arrive %0, %1;" : : "r"(kFirst + n), "n"(kThreads) : "memory");
}

// d[16 x 8] += a[16 x 16] b[16 x 8], across a warp. In tf32 the inner size is 8.
#define LINATTN_MMA(name, shape, type)                                                          \
  __device__ __forceinline__ void name(float* d, const std::uint32_t (&a)[4], std::uint32_t b0, \
                                       std::uint32_t b1) {                                      \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                        \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));               \
  }
LINATTN_MMA(mma_bf16, "m16n8k16", "bf16")
LINATTN_MMA(mma_f16, "m16n8k16", "f16")
LINATTN_MMA(mma_tf32, "m16n8k8", "tf32")
#undef LINATTN_MMA

// mma_bf16 with only the first eight inner indices, in half the time.
__device__ __forceinline__ void mma_bf16_k8(float* d, std::uint32_t a0, std::uint32_t a1,
                                            std::uint32_t b0) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(b0));
}

// Four 8 x 8 matrices of 16-bit numbers. Lane 8 m + r gives the address of row r of matrix m.
#define LINATTN_LDMATRIX(name, modifier)                                                        \
  __device__ __forceinline__ void name(std::uint32_t (&to)[4], const void* row) {               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                           \
                 : "r"(shared_address(row))                                                     \
                 : "memory");                                                                   \
  }
LINATTN_LDMATRIX(load_matrices, "")
LINATTN_LDMATRIX(load_matrices_transposed, ".trans")
#undef LINATTN_LDMATRIX

// An 8 x 8 matrix of 16-bit numbers, of which lane 4 r + c holds the columns 2 c and 2 c + 1 of row
// r.
__device__ __forceinline__ std::uint32_t transpose_matrix(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Starts to copy 16 bytes from global to shared memory, or to write zeros if not `present`. Then
// `from` is not read, and may lie outside any tensor.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(present ? 16 : 0)
               : "memory");
}

// Starts to bring what lies at an address in global memory into the L2 cache.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the last kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

}  // namespace linattn::cuda::ptx
