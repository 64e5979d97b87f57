// Moves a band of channels between the caller's tensors and rows of scratch.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/tiles/matrix.h"
#include "cpu/tiles/storage.h"

namespace linattn::cpu::conv::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

template <class T>
struct Band {
  DType dtype = DType::kFloat32;  // of the tokens
  std::int64_t batch = 0;
  int first = 0;  // channel
  int width = 0;

  LINATTN_INLINE std::byte* row_of(const Rows& rows, std::int64_t token) const {
    return rows.at(batch, 0, token) + std::int64_t{first} * size_of(dtype);
  }

  LINATTN_INLINE void load_token(const Rows& from, std::int64_t token, T* to) const {
    read(dtype, row_of(from, token), to);
  }

  LINATTN_INLINE void store_token(const T* from, const Rows& to, std::int64_t token) const {
    write(dtype, from, row_of(to, token));
  }

  void clear_tokens(const Rows& rows, Range tokens) const {
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token)
      std::memset(row_of(rows, token), 0, std::size_t(width) * size_of(dtype));
  }

  // An absent tensor or a skipped row gives zeros.
  void load_tap(const Taps& from, std::int64_t row, int tap, T* to) const {
    alignas(kVectorBytes) std::byte adjacent[kBand * sizeof(T)];
    if (!from || row == Pool::kSkipped)
      return static_cast<void>(std::memset(to, 0, sizeof adjacent));
    copy(from.dtype, from.at(row, first, tap), from.channel_stride, adjacent, size_of(from.dtype));
    read(from.dtype, adjacent, to);
  }

  void store_tap(const T* from, const Taps& to, std::int64_t row, int tap) const {
    if (!to) return;
    alignas(kVectorBytes) std::byte adjacent[kBand * sizeof(T)];
    write(to.dtype, from, adjacent);
    copy(to.dtype, adjacent, size_of(to.dtype), to.at(row, first, tap), to.channel_stride);
  }

 private:
  void read(DType stored, const std::byte* from, T* to) const {
    with_storage<T>(stored, [&]<class Stored>() LINATTN_LAMBDA {
      read_row(reinterpret_cast<const Stored*>(from), width, to,
               [](Vec<T> x, int) LINATTN_LAMBDA { return x; });
    });
  }

  void write(DType stored, const T* from, std::byte* to) const {
    with_storage<T>(stored, [&]<class Stored>() LINATTN_LAMBDA {
      write_row<T>(reinterpret_cast<Stored*>(to), width,
                   [=](int c) LINATTN_LAMBDA { return load(from + c); });
    });
  }

  void copy(DType stored, const std::byte* from, std::int64_t from_stride, std::byte* to,
            std::int64_t to_stride) const {
    with_storage<T>(stored, [=, count = width]<class Stored>() LINATTN_LAMBDA {
#pragma GCC unroll 4
      for (int c = 0; c < count; ++c)
        std::memcpy(to + c * to_stride, from + c * from_stride, sizeof(Stored));
    });
  }
};

// Vectors that advance in step, since one alone would wait for each result of exp.
inline constexpr int kGroup = 4;

// The last W - 1 rows of a series, oldest first, and then room for up to kGroup new ones.
template <class T>
class Ring {
 public:
  explicit Ring(int size) : memory_(size, kBand) {
    for (int j = 0; j < size; ++j) rows_[j] = memory_[j];
  }

  LINATTN_INLINE T* operator[](int j) const { return rows_[j]; }

  // The oldest row becomes the last, to be overwritten.
  LINATTN_INLINE void turn() {
    T* carried = rows_[0];
    for (int j = memory_.rows - 1; j >= 0; --j) {
      T* next = rows_[j];
      rows_[j] = carried;
      carried = next;
    }
  }

 private:
  Matrix<T> memory_;
  T* rows_[kMaxTaps - 1 + kGroup] = {};
};

}  // namespace linattn::cpu::conv::LINATTN_ISA
