// Gates: numbers that come with each token, such as a log decay, and how a decay acts on a state.
#pragma once

#include "base/dtype.h"
#include "base/views.h"

namespace linattn {

// [B, H, T, width], in the tokens' dtype or the state's.
struct Gates {
  Rows rows;
  DType dtype = DType::kFloat32;
  int width = 0;  // 0 if the call has none

  LINATTN_INLINE explicit operator bool() const { return width != 0; }

  // One number of the row that starts at `row`.
  template <class T>
  LINATTN_INLINE T read(const std::byte* row, int channel = 0) const {
    if (size_of(dtype) != 2) return reinterpret_cast<const T*>(row)[channel];
    return widen_half(dtype, reinterpret_cast<const std::uint16_t*>(row)[channel]);
  }

  // A number that all tokens of a head share, or 0 if the call has none.
  template <class T>
  LINATTN_INLINE T of_head(int head, int channel = 0) const {
    return rows ? read<T>(rows.at(0, head), channel) : 0;
  }
};

// One head's gates. An ignored token's are 0, as are those that the call does not have.
template <class T>
class GateReader {
 public:
  LINATTN_INLINE GateReader(const Gates& gates, const Mask& mask, std::int64_t batch, int head)
      : mask_(mask),
        gates_(gates),
        batch_(batch),
        first_(gates.rows ? gates.rows.at(batch, head) : nullptr) {}

  LINATTN_INLINE bool has(std::int64_t token) const {
    return first_ != nullptr && !mask_.ignores(batch_, token);
  }

  LINATTN_INLINE T operator()(std::int64_t token, int channel = 0) const {
    if (!has(token)) return 0;
    return gates_.read<T>(first_ + token * gates_.rows.row_stride, channel);
  }

 private:
  const Mask& mask_;
  const Gates& gates_;
  std::int64_t batch_;
  const std::byte* first_;
};

// exp() of anything lower is subnormal, and counts as 0.
template <class T>
inline constexpr T kLowestLog = sizeof(T) == 4 ? T(-87.4) : T(-708.4);

// Half of a segment's total log decay, whose exp is then applied twice. The whole exp could
// overflow or underflow although the state, taken token by token, does neither. Lanes is T or a
// vector of T.
template <class T, class Lanes>
LINATTN_INLINE Lanes half_log_decay(Lanes total) {
  constexpr T kHighest = sizeof(T) == 4 ? 88 : 709;  // twice this overflows any normal number
  return total > 2 * kHighest ? Lanes{} + kHighest : total / 2;
}

// exp(g) as high + low; a weak decay is 1 + expm1(g). A single float32 just below 1 would be off in
// the same direction at every token, which adds up over a long memory. Lanes is T or a vector of T.
template <class Lanes>
struct DecayFactor {
  Lanes high;
  Lanes low;

  // `rounded` is exp(log).
  template <class T>
  LINATTN_INLINE static DecayFactor of(Lanes log, Lanes rounded) {
    if constexpr (sizeof(T) == 8) return {rounded, Lanes{}};
    const Lanes expm1 = log * (1 + log * (T(1) / 2 + log * (T(1) / 6 + log * (T(1) / 24))));
    const auto weak = log * log < T(1e-3);
    return {weak ? Lanes{} + 1 : rounded, weak ? expm1 : Lanes{}};
  }

  // before * exp(g) + added
  template <class State>
  LINATTN_INLINE State operator()(State before, State added) const {
    return before * high + (before * low + added);
  }
};

}  // namespace linattn
