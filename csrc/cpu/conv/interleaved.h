// Tensors that hold a channel's few taps side by side, as a contiguous weight or state does.
// Elements are moved as bits, a vector's worth of channels at a time.
#pragma once

#include "base/planes.h"
#include "cpu/tiles/storage.h"

namespace linattn::cpu::conv::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

// kLanes<T> channels of kTaps taps each, 3 or 4, in the order of memory.
template <class T, class Stored, int kTaps>
class Interleaved {
  static_assert(kTaps == 3 || kTaps == 4);
  static constexpr int kN = kLanes<T>;
  using Lane = std::conditional_t<sizeof(Stored) == 2, std::uint16_t, T>;
  using Raw = Simd<Lane, kN>;

 public:
  LINATTN_INLINE explicit Interleaved(const Stored* from) {
    each<kTaps>([&](int i) LINATTN_LAMBDA { parts_[i] = load_raw(from + i * kN); });
  }

  // One tap of every channel.
  template <int kTap>
  LINATTN_INLINE Vec<T> plane() const {
    if constexpr (kTaps == 4) {  // taps of the same parity share the first two shuffles
      constexpr auto kAlternate = [](int i) { return 2 * i + kTap % 2; };
      return widened(mix(mix(parts_[0], parts_[1], kAlternate),
                         mix(parts_[2], parts_[3], kAlternate),
                         [](int i) { return 2 * i + kTap / 2; }));
    } else {
      const Raw first = mix(parts_[0], parts_[1], [](int i) { return (3 * i + kTap) % (2 * kN); });
      return widened(mix(first, parts_[2],
                         [](int i) { return 3 * i + kTap < 2 * kN ? i : 3 * i + kTap - kN; }));
    }
  }

  // Moves each channel's taps at `at` down by one, with newest[channel] as the last. `at` must be
  // what this was loaded from.
  template <int kPart = 0>
  LINATTN_INLINE void shift_in(const Stored* newest, Stored* at) const {
    // Unless a part ends with a channel, its last lane comes from the next part.
    constexpr int kSkipped = (kPart + 1) * kN % kTaps == 0 ? 0 : 1;
    const Raw older = kSkipped == 0 ? parts_[kPart] : load_raw(at + kPart * kN + 1);
    const Raw part = mix(older, load_raw(newest), [](int i) {
      const int element = kPart * kN + i;
      return element % kTaps == kTaps - 1 ? kN + element / kTaps : i + 1 - kSkipped;
    });
    if constexpr (kPart + 1 < kTaps) shift_in<kPart + 1>(newest, at);
    std::memcpy(at + kPart * kN, &part, sizeof part);
  }

 private:
  LINATTN_INLINE static Raw load_raw(const Stored* from) {
    Raw x;
    std::memcpy(&x, from, sizeof x);
    return x;
  }

  LINATTN_INLINE static Vec<T> widened(Raw x) {
    Stored elements[kN];
    std::memcpy(elements, &x, sizeof x);
    return load(elements);
  }

  template <class Pick>
  LINATTN_INLINE static Raw mix(Raw a, Raw b, Pick pick) {
    return shuffle<Lane, kN>(a, b, pick);
  }

  Raw parts_[kTaps];
};

}  // namespace linattn::cpu::conv::LINATTN_ISA
