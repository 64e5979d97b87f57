// Reads log_decay and beta, and decays a state, on any back end.
#pragma once

#include "core/plan.h"

namespace linattn {

// exp() of anything lower is subnormal, and counts as 0.
template <class T>
inline constexpr T kLowestLog = sizeof(T) == 4 ? T(-87.4) : T(-708.4);

// One head's gates. An ignored token's are 0, as are those that the call does not have.
template <class T>
class GateReader {
 public:
  LINATTN_INLINE GateReader(const Problem& problem, const Gates& gates, std::int64_t batch,
                            int head)
      : mask_(problem.mask),
        gates_(gates),
        batch_(batch),
        first_(gates.rows ? gates.rows.at(batch, head) : nullptr) {}

  LINATTN_INLINE T operator()(std::int64_t token, int channel = 0) const {
    if (first_ == nullptr || mask_.ignores(batch_, token)) return 0;
    const std::byte* row = first_ + token * gates_.rows.row_stride;
    if (size_of(gates_.dtype) != 2) return reinterpret_cast<const T*>(row)[channel];
    return widen(reinterpret_cast<const std::uint16_t*>(row)[channel]);
  }

 private:
  LINATTN_INLINE float widen(std::uint32_t half) const {
    if (gates_.dtype == DType::kBFloat16) return __builtin_bit_cast(float, half << 16);
    const std::uint32_t size = half & 0x7fff;
    const std::uint32_t bias = size < 0x7c00 ? 127 - 15 : 255 - 31;
    const float x = size < 0x0400 ? static_cast<float>(size) * 0x1p-24F
                                  : __builtin_bit_cast(float, (size << 13) + (bias << 23));
    return size == half ? x : -x;
  }

  const Mask& mask_;
  const Gates& gates_;
  std::int64_t batch_;
  const std::byte* first_;
};

// A decay as the sum of two numbers; a weak one is 1 + expm1. One float32 just below 1 would be off
// in the same direction at every step, which adds up over a long memory. Lanes is T or a vector.
template <class Lanes>
struct Fade {
  Lanes high;
  Lanes low;

  // `rounded` is exp(log).
  template <class T>
  LINATTN_INLINE static Fade of(Lanes log, Lanes rounded) {
    if constexpr (sizeof(T) == 8) return {rounded, Lanes{}};
    const Lanes expm1 = log * (1 + log * (T(1) / 2 + log * (T(1) / 6 + log * (T(1) / 24))));
    const auto weak = log * log < T(1e-3);
    return {weak ? Lanes{} + 1 : rounded, weak ? expm1 : Lanes{}};
  }

  template <class State>
  LINATTN_INLINE State operator()(State before, State added) const {
    return before * high + (before * low + added);
  }
};

// The channel of the decay that acts on element `e` of a workspace entry.
LINATTN_INLINE int decay_channel(const Problem& problem, int e) {
  if (problem.log_decay.width == 1) return 0;
  const int kv_size = problem.key_dim * problem.value_dim;
  return e < kv_size ? e / problem.value_dim : e - kv_size;
}

}  // namespace linattn
