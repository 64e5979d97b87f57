// The tensors that a block reads and writes, whose rows threads move 16 bytes at a time.
#pragma once

#include <initializer_list>

#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated::gradients {

// A thread's place in one row, of any width. Past its end the row reads as zeros and takes no
// stores. Unless kAligned, a vector moves as eight elements. Offsets are in bytes.
struct RowPlace {
  std::byte* address = nullptr;
  int bytes = 0;  // from here on

  template <bool kAligned, class Vector>
  LINATTN_DEVICE Vector load(int offset) const {
    if (kAligned) return offset < bytes ? *at<Vector>(offset) : Vector{};
    Vector vector = {};
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const std::uint32_t element = offset + 2 * n < bytes ? at<std::uint16_t>(offset)[n] : 0;
      vector.pairs[n / 2] |= element << n % 2 * 16;
    }
    return vector;
  }

  // Starts a copy to shared memory. Unless kAligned, it also finishes it.
  template <bool kAligned, class Vector>
  LINATTN_DEVICE void fetch(int offset, Vector& to) const {
    if (kAligned) return ptx::copy_async(&to, address + offset, offset < bytes);
    to = load<false, Vector>(offset);
  }

  template <bool kAligned, class Vector>
  LINATTN_DEVICE void store(int offset, const Vector& vector) const {
    if (kAligned && offset < bytes) *at<Vector>(offset) = vector;
#pragma unroll
    for (int n = 0; n < (kAligned ? 0 : 8); ++n) {
      if (offset + 2 * n < bytes) at<std::uint16_t>(offset)[n] = vector.pairs[n / 2] >> n % 2 * 16;
    }
  }

  template <class T>
  LINATTN_DEVICE T* at(int offset) const {
    return reinterpret_cast<T*>(address + offset);
  }
};

// A table, so that the lanes of one warp can find a span's start in all tensors at once.
struct Tensors {
  static constexpr int kInputs = 0;      // by Input
  static constexpr int kInputGrads = 4;  // likewise
  static constexpr int kGates = 8;
  static constexpr int kGateGrads = 9;
  static constexpr int kValues = 10;
  static constexpr int kStates = 18;
  static constexpr int kCount = 26;

  LINATTN_INLINE static constexpr int values(int role, int term) {
    return kValues + 2 * role + term;
  }
  // Of S (0) or dS (1). z follows their three terms.
  LINATTN_INLINE static constexpr int state(int which, int term) {
    return kStates + 4 * which + term;
  }

  struct Entry : Rows {
    int row_bytes = 0;  // 0 if the call lacks the tensor
  };

  Entry rows[kCount];
  Rows dots;                   // those of Work
  bool inputs_aligned = true;  // and their gradients
  bool gates_aligned = true;
  bool values_aligned = true;

  template <class R>
  static Tensors of(const Work& work) {
    const Problem& problem = work.problem;
    const Gradients& grad = problem.grad;
    const int channels = problem.key_dim;
    Tensors all;
    all.dots = work.dots;
    all.add(kInputs, 2 * channels,
            {problem.query, problem.key, problem.low_rank.a, problem.low_rank.b, grad.query,
             grad.key, grad.low_rank.a, grad.low_rank.b});
    all.add(kGates, size_of(problem.log_decay.dtype) * channels, {problem.log_decay.rows});
    all.add(kGateGrads, 4 * channels, {grad.log_decay});
    for (int role = 0; role < R::kRoles; ++role) {
      const auto& saved = (R::reads(role) ? work.reverse : work.forward).values;
      if (R::is_saved(role)) {
        all.add(values(role, 0), 32 * value_tiles(problem.value_dim), {saved[0], saved[1]});
      } else {
        all.add(values(role, 0), 2 * problem.value_dim, {role == 0 ? grad.out : problem.value});
      }
    }
    for (int which = 0; which < 2; ++which) {
      const Saved& saved = which == 0 ? work.forward : work.reverse;
      all.add(state(which, 0), 512 * key_tiles(channels) * value_tiles(problem.value_dim),
              {saved.states[0], saved.states[1], saved.states[2], saved.z});
    }
    all.inputs_aligned = all.are_aligned(kInputs, kGates);
    all.gates_aligned = all.are_aligned(kGates, kValues);
    all.values_aligned = all.are_aligned(kValues, kStates);
    return all;
  }

 private:
  void add(int n, int bytes, std::initializer_list<Rows> tensors) {
    for (const Rows& tensor : tensors) rows[n++] = tensor ? Entry{tensor, bytes} : Entry{};
  }

  bool are_aligned(int begin, int end) const {
    std::uintptr_t bits = 0;
    for (int n = begin; n < end; ++n) {
      bits |= reinterpret_cast<std::uintptr_t>(rows[n].data) | rows[n].batch_stride |
              rows[n].head_stride | rows[n].row_stride | rows[n].row_bytes;
    }
    return bits % 16 == 0;
  }
};

}  // namespace linattn::cuda::attention::gated::gradients
