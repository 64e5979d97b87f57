// Packs of 16 bytes, the most that a thread loads at once, and the arrays that are made of them.
#pragma once

#include "cuda/tiles/elements.cuh"
#include "cuda/tiles/padding.h"

namespace linattn::cuda {

// Neighbouring numbers of a row. Arithmetic is element by element.
template <class T>
struct alignas(kPackBytes) Pack {
  static constexpr int kSize = kPackBytes / sizeof(T);
  T elements[kSize];

  template <class Element>
  LINATTN_INLINE static Pack of(Element element) {
    Pack pack;
#pragma unroll
    for (int e = 0; e < kSize; ++e) pack.elements[e] = element(e);
    return pack;
  }

  LINATTN_INLINE T operator[](int e) const { return elements[e]; }
  LINATTN_INLINE Pack operator-() const {
    return of([&](int e) { return -elements[e]; });
  }
  LINATTN_INLINE Pack operator+(Pack other) const {
    return of([&](int e) { return elements[e] + other[e]; });
  }
  LINATTN_INLINE Pack operator-(Pack other) const {
    return of([&](int e) { return elements[e] - other[e]; });
  }
  LINATTN_INLINE Pack operator*(Pack other) const {
    return of([&](int e) { return elements[e] * other[e]; });
  }
  LINATTN_INLINE Pack operator*(T factor) const {
    return of([&](int e) { return elements[e] * factor; });
  }
  LINATTN_INLINE void operator+=(Pack other) { *this = *this + other; }

  LINATTN_INLINE T sum() const {
    T total = elements[0];
#pragma unroll
    for (int e = 1; e < kSize; ++e) total += elements[e];
    return total;
  }
};

// Numbers in a block's scratch memory, one at a time or by the pack.
template <class T>
struct Vector {
  T* data;

  LINATTN_DEVICE T& operator[](int i) const { return data[i]; }
  LINATTN_DEVICE Pack<T>& pack(int p) const { return reinterpret_cast<Pack<T>*>(data)[p]; }
};

// Row after row.
template <class T>
struct Matrix {
  Pack<T>* data;
  int stride;  // in packs

  LINATTN_DEVICE Pack<T>& pack(int row, int p) const { return data[row * stride + p]; }
};

// kPanelRows rows and a spare one, stored as columns of packs. No stride depends on the width, so
// the addresses in an unrolled loop differ by constants.
template <class T>
struct Panel {
  Pack<T>* data;

  LINATTN_DEVICE Pack<T>& pack(int row, int p) const { return data[p * kPanelStride + row]; }
  LINATTN_DEVICE T& operator()(int row, int column) const {
    const auto c = static_cast<unsigned>(column);
    return pack(row, static_cast<int>(c / Pack<T>::kSize)).elements[c % Pack<T>::kSize];
  }
};

// A row of a tensor of any dtype and alignment, as packs of T. Past its width it reads as zeros and
// takes no stores.
template <class T>
class GlobalRow {
 public:
  LINATTN_DEVICE GlobalRow(std::byte* data, int width, DType dtype)
      : data_(data), width_(width), dtype_(dtype) {}

  // Packs first, first + step, and so on. All loads start before any is used.
  template <int kCount>
  LINATTN_DEVICE void load(int first, int step, Pack<T> (&to)[kCount]) const {
    if (is_packed()) {
#pragma unroll
      for (int i = 0, p = first; i < kCount; ++i, p += step)
        to[i] = p * kSize < width_ ? packs()[p] : Pack<T>{};
    } else if (is_narrow()) {
      load_elements<std::uint16_t>(first, step, to, [&](std::uint16_t bits) {
        return dtype_ == DType::kFloat16 ? unpack<DType::kFloat16>(bits, 0)
                                         : unpack<DType::kBFloat16>(bits, 0);
      });
    } else {
      load_elements<T>(first, step, to, [](T x) { return x; });
    }
  }

  LINATTN_DEVICE Pack<T> load(int p) const {
    Pack<T> one[1];
    load(p, 0, one);
    return one[0];
  }

  LINATTN_DEVICE void store(int p, Pack<T> pack) const {
    if (is_packed()) {
      if (p * kSize < width_) packs()[p] = pack;
      return;
    }
#pragma unroll
    for (int e = 0; e < kSize; ++e) {
      if (p * kSize + e < width_) store_element(dtype_, data_, p * kSize + e, pack[e]);
    }
  }

 private:
  static constexpr int kSize = Pack<T>::kSize;

  LINATTN_DEVICE bool is_narrow() const { return sizeof(T) == 4 && dtype_ != DType::kFloat32; }
  LINATTN_DEVICE bool is_packed() const {
    const auto address = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(data_));
    return !is_narrow() && (address | width_ * sizeof(T)) % kPackBytes == 0;
  }
  LINATTN_DEVICE Pack<T>* packs() const { return reinterpret_cast<Pack<T>*>(data_); }

  template <class Stored, int kCount, class Widen>
  LINATTN_DEVICE void load_elements(int first, int step, Pack<T> (&to)[kCount], Widen widen) const {
    const Stored* from = reinterpret_cast<const Stored*>(data_) + first * kSize;
    Stored stored[kCount * kSize];
#pragma unroll
    for (int n = 0; n < kCount * kSize; ++n) {
      const int offset = n / kSize * step * kSize + n % kSize;
      stored[n] = offset < width_ - first * kSize ? from[offset] : 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      to[i] = Pack<T>::of([&](int e) { return widen(stored[i * kSize + e]); });
  }

  std::byte* data_;
  int width_;
  DType dtype_;
};

}  // namespace linattn::cuda
