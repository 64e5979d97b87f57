// A span's rows of one head, of any width and alignment, which threads move 16 bytes at a time.
#pragma once

#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated::gradients {

// Places within a row are in bytes. Past its end a row reads as zeros and takes no stores.
class alignas(16) SpanRows {
 public:
  LINATTN_DEVICE static SpanRows at(std::byte* first, std::int64_t stride, int bytes) {
    SpanRows rows;
    rows.first_ = first;
    rows.stride_ = stride;
    rows.bytes_ = bytes;
    rows.is_aligned_ = (reinterpret_cast<std::uintptr_t>(first) | stride | bytes) % 16 == 0;
    return rows;
  }

  LINATTN_DEVICE bool exists() const { return bytes_ != 0; }
  LINATTN_DEVICE std::byte* address(int row, int place) const {
    return first_ + (row * stride_ + place);
  }

  template <class Vector>
  LINATTN_DEVICE Vector load(int row, int place, bool is_live) const {
    const int present = is_live ? bytes_ - place : 0;
    if (is_aligned_)
      return present > 0 ? *reinterpret_cast<const Vector*>(address(row, place)) : Vector{};
    return load_elements<Vector>(address(row, place), present);
  }

  // Starts a copy to shared memory. If the rows are not aligned, it also finishes it.
  template <bool kIsAligned = false, class Vector>
  LINATTN_DEVICE void fetch(Vector& to, int row, int place, bool is_live) const {
    if (kIsAligned || is_aligned_)
      return ptx::copy_async(&to, address(row, place), is_live && place < bytes_);
    to = load_elements<Vector>(address(row, place), is_live ? bytes_ - place : 0);
  }

  template <class Vector>
  LINATTN_DEVICE void store(int row, int place, const Vector& vector) const {
    if (is_aligned_) {
      if (place < bytes_) *reinterpret_cast<Vector*>(address(row, place)) = vector;
      return;
    }
    auto* to = reinterpret_cast<std::uint16_t*>(address(row, place));
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      if (2 * n < bytes_ - place) to[n] = vector.pairs[n / 2] >> n % 2 * 16;
    }
  }

 private:
  template <class Vector>
  LINATTN_DEVICE static Vector load_elements(const std::byte* address, int bytes) {
    const auto* from = reinterpret_cast<const std::uint16_t*>(address);
    Vector vector = {};
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const std::uint32_t element = 2 * n < bytes ? from[n] : 0;
      vector.pairs[n / 2] |= element << n % 2 * 16;
    }
    return vector;
  }

  std::byte* first_;
  std::int64_t stride_;
  int bytes_;
  bool is_aligned_;
};

}  // namespace linattn::cuda::attention::gated::gradients
