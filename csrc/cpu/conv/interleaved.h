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
  LINATTN_INLINE explicit Interleaved(Stored* at) : at_(at) {
    each<kTaps>([&](int i) LINATTN_LAMBDA { parts_[i] = load_raw(at + i * kN); });
  }

  // One tap of every channel.
  template <int kTap>
  LINATTN_INLINE Vec<T> plane() const {
#ifdef __AVX512BW__
    if constexpr (std::is_same_v<Stored, BFloat16>) {  // one shuffle into the floats' high halves
      constexpr int kSecond = (kTaps - 2) * kN;  // the two vectors overlap if there are three taps
      const Words elements = lane_numbers<std::uint32_t>() * kTaps + kTap;
      const auto picks = (elements < 2 * kN ? elements : elements + 2 * kN - kSecond) << 16;
      return bit_cast<Vec<float>>(_mm512_maskz_permutex2var_epi16(
          0xaaaaaaaa, _mm512_loadu_si512(at_), bit_cast<__m512i>(picks),
          _mm512_loadu_si512(at_ + kSecond)));
    }
#endif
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

  // Moves each channel's taps in memory down by one, with newest[channel] as the last. No plane
  // may be taken afterwards.
  template <int kPart = 0>
  LINATTN_INLINE void shift_in(const Stored* newest) const {
    // Unless a part ends with a channel, its last lane comes from the next part.
    constexpr int kSkipped = (kPart + 1) * kN % kTaps == 0 ? 0 : 1;
    const Raw older = kSkipped == 0 ? parts_[kPart] : load_raw(at_ + kPart * kN + 1);
    const Raw part = mix(older, load_raw(newest), [](int i) {
      const int element = kPart * kN + i;
      return element % kTaps == kTaps - 1 ? kN + element / kTaps : i + 1 - kSkipped;
    });
    if constexpr (kPart + 1 < kTaps) shift_in<kPart + 1>(newest);
    std::memcpy(at_ + kPart * kN, &part, sizeof part);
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

  Stored* at_;
  Raw parts_[kTaps];
};

}  // namespace linattn::cpu::conv::LINATTN_ISA
