// Stands in for cuda/tiles/ptx.cuh, which documents these functions.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

namespace linattn::cuda::ptx {

inline constexpr std::size_t kAccessBytes = 16;

inline std::byte* shared_memory() { return emulator::shared.data(); }

inline int thread_index() { return static_cast<int>(emulator::thread->index); }
inline int reread_thread_index() { return thread_index(); }
inline unsigned reread_block_index() { return blockIdx.x; }

inline void check_aligned(const void* pointer) {
  if (reinterpret_cast<std::uintptr_t>(pointer) % kAccessBytes != 0)
    emulator::fail("a misaligned address");
}

inline void check_shared(const void* pointer) {
  check_aligned(pointer);
  const auto* byte = static_cast<const std::byte*>(pointer);
  if (byte < shared_memory() || byte + kAccessBytes > shared_memory() + emulator::shared.size()) {
    emulator::fail("an address outside shared memory");
  }
}

inline std::uint32_t pack_bf16(float low, float high) {
  return emulator::model_pack_bf16(low, high);
}
inline std::uint32_t pack_f16(float low, float high) { return emulator::model_pack_f16(low, high); }
inline float widen_f16(std::uint16_t bits) { return emulator::model_widen_f16(bits); }
inline std::uint32_t round_tf32(float x) { return emulator::model_round_tf32(x); }
// One ulp low, as a card's may be. So a kernel in which that error builds up fails here too.
inline float exp2(float x) {
  const float rounded = emulator::model_exp2(x);
  return x == std::trunc(x) || std::isinf(rounded) ? rounded : std::nextafter(rounded, 0.0F);
}
inline float reciprocal(float x) { return emulator::model_reciprocal(x); }
inline float reciprocal_sqrt(float x) { return emulator::model_reciprocal_sqrt(x); }
inline float log2(float x) { return emulator::model_log2(x); }

template <int kId, int kThreads, bool kWaits>
void reach_barrier(int line, int n = 0) {
  static_assert(kId > 0 && kId < emulator::kBarriers && kThreads % emulator::kLanes == 0);
  emulator::reach_barrier({kId + n, kThreads / emulator::kLanes, kWaits, line});
}
template <int kId, int kThreads>
void wait_at_barrier(int line = __builtin_LINE()) {
  reach_barrier<kId, kThreads, true>(line);
}
template <int kId, int kThreads>
void arrive_at_barrier(int line = __builtin_LINE()) {
  reach_barrier<kId, kThreads, false>(line);
}
template <int kFirst, int kThreads>
void wait_at_nth_barrier(int n, int line = __builtin_LINE()) {
  reach_barrier<kFirst, kThreads, true>(line, n);
}
template <int kFirst, int kThreads>
void arrive_at_nth_barrier(int n, int line = __builtin_LINE()) {
  reach_barrier<kFirst, kThreads, false>(line, n);
}

template <emulator::Model kModel>
void mma(float* d, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  emulator::Registers& registers = *emulator::thread->registers;
  __builtin_memcpy(registers.a, a, sizeof a);
  registers.b[0] = b0;
  registers.b[1] = b1;
  __builtin_memcpy(registers.sums, d, sizeof registers.sums);
  emulator::execute_with_warp(kModel);
  __builtin_memcpy(d, registers.sums, sizeof registers.sums);
}
inline constexpr auto mma_bf16 = mma<emulator::model_mma_bf16>;
inline constexpr auto mma_f16 = mma<emulator::model_mma_f16>;
inline constexpr auto mma_tf32 = mma<emulator::model_mma_tf32>;
inline void mma_bf16_k8(float* d, std::uint32_t a0, std::uint32_t a1, std::uint32_t b0) {
  mma_bf16(d, {a0, a1, 0, 0}, b0, 0);
}

template <emulator::Model kModel>
void ldmatrix(std::uint32_t (&to)[4], const void* row) {
  check_shared(row);
  emulator::Registers& registers = *emulator::thread->registers;
  registers.address = reinterpret_cast<std::uintptr_t>(row);
  for (int i = 0; i < 4; ++i) registers.a[i] = static_cast<const std::uint32_t*>(row)[i];
  emulator::execute_with_warp(kModel);
  __builtin_memcpy(to, registers.a, sizeof to);
}
inline constexpr auto load_matrices = ldmatrix<emulator::model_load_matrices>;
inline constexpr auto load_matrices_transposed = ldmatrix<emulator::model_load_matrices_transposed>;

inline std::uint32_t transpose_matrix(std::uint32_t pair) {
  emulator::Registers& registers = *emulator::thread->registers;
  registers.a[0] = pair;
  emulator::execute_with_warp(emulator::model_transpose_matrix);
  return registers.a[0];
}

// Word by word, because ThreadSanitizer does not see an inlined memcpy.
inline void fill_words(void* to, const void* from, std::uint32_t otherwise) {
  for (int i = 0; i < 4; ++i) {
    static_cast<std::uint32_t*>(to)[i] =
        from != nullptr ? static_cast<const std::uint32_t*>(from)[i] : otherwise;
  }
}

// The destination holds NaN until the wait.
inline void copy_async(void* to, const void* from, bool present) {
  check_shared(to);
  check_aligned(from);
  emulator::Thread& self = *emulator::thread;
  self.copies.at(self.copy_count++) = {to, present ? from : nullptr, self.open_group};
  fill_words(to, nullptr, ~0U);
}

inline void prefetch(const void* /*address*/) {}

inline void commit_copies() { ++emulator::thread->open_group; }

template <int kPending>
void wait_for_copies() {
  emulator::Thread& self = *emulator::thread;
  int kept = 0;
  for (const emulator::Copy& copy : std::span(self.copies).first(self.copy_count)) {
    if (copy.group < self.open_group - kPending) {
      fill_words(copy.to, copy.from, 0);
    } else {
      self.copies[kept++] = copy;
    }
  }
  self.copy_count = kept;
}

}  // namespace linattn::cuda::ptx
