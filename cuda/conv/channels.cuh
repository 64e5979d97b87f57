// A thread's neighbouring channels of one token, in memory and in registers.
#pragma once

#include <type_traits>

#include "conv/walk.h"
#include "cuda/conv/backend.h"
#include "cuda/tiles/elements.cuh"

namespace linattn::cuda::conv {

template <int kCount, class Step>
LINATTN_DEVICE void unrolled(Step step) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) step(i);
}

// What a kernel is compiled for. It serves every W up to kTaps.
template <DType kDTypeOf, int kTapsOf, int kChannelsOf>
struct Shape {
  static constexpr DType kDType = kDTypeOf;
  static constexpr int kTaps = kTapsOf;
  static constexpr int kChannels = kChannelsOf;
  using T = std::conditional_t<kDType == DType::kFloat64, double, float>;

  // As they lie in a tensor: one load or store, which is widened only when it is used.
  struct alignas(kChannels* size_of(kDType)) Stored {
    static constexpr bool kHalf = size_of(kDType) == 2;
    using Halves = std::conditional_t<kChannels == 1, std::uint16_t, std::uint32_t>;
    std::conditional_t<kHalf, Halves, T> words[kHalf ? (kChannels + 1) / 2 : kChannels];

    LINATTN_DEVICE T operator[](int c) const {
      if constexpr (kHalf) {
        return unpack<kDType>(words[c / 2], c % 2);
      } else {
        return words[c];
      }
    }

    LINATTN_DEVICE static Stored of(const T (&x)[kChannels]) {
      Stored stored;
#pragma unroll
      for (int c = 0; c < kChannels; c += kHalf ? 2 : 1) {
        if constexpr (kHalf) {
          stored.words[c / 2] = pack<kDType>(x[c], x[lesser(c + 1, kChannels - 1)]);
        } else {
          stored.words[c] = x[c];
        }
      }
      return stored;
    }
  };
};

template <class Shape>
class Channels {
  using T = typename Shape::T;
  using Stored = typename Shape::Stored;
  static constexpr int kChannels = Shape::kChannels;

 public:
  LINATTN_DEVICE Channels(std::int64_t batch, int first) : batch_(batch), first_(first) {}

  LINATTN_DEVICE Stored& token(const Rows& rows, std::int64_t token) const {
    std::byte* row = rows.data + batch_ * rows.batch_stride + token * rows.row_stride;
    return *reinterpret_cast<Stored*>(row + first_ * std::int64_t{size_of(Shape::kDType)});
  }

  // All loads start before any is used.
  template <int kLongest>
  LINATTN_DEVICE void load_run(const Rows& rows, std::int64_t first, int count,
                               Stored (&to)[kLongest]) const {
    const auto* from = reinterpret_cast<const std::byte*>(&token(rows, first));
#pragma unroll
    for (int i = 0; i < kLongest; ++i, from += rows.row_stride)
      to[i] = i < count ? *reinterpret_cast<const Stored*>(from) : Stored{};
  }

  // An absent tensor, kNoRow or a negative tap gives zeros.
  LINATTN_DEVICE void load_tap(const Taps& from, std::int64_t row, int tap,
                               T (&to)[kChannels]) const {
    const bool exists = from && row != kNoRow && tap >= 0;
    const std::byte* first = exists ? from.at(row, first_, tap) : nullptr;
    const auto load = [&](DType dtype) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        to[c] = exists ? load_element<T>(dtype, first + c * from.channel_stride, 0) : 0;
    };
    if (from.dtype == Shape::kDType) return load(Shape::kDType);
    from.dtype == DType::kFloat32 ? load(DType::kFloat32) : load(from.dtype);
  }

  LINATTN_DEVICE void store_tap(const T (&from)[kChannels], const Taps& to, std::int64_t row,
                                int tap) const {
    if (!to || tap < 0) return;
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      store_element(to.dtype, to.at(row, first_ + c, tap), 0, from[c]);
  }

  LINATTN_DEVICE int first() const { return first_; }

 private:
  std::int64_t batch_;
  int first_;
};

}  // namespace linattn::cuda::conv
