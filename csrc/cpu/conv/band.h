// A band of the convolution's channels in one row of the batch, its last few tokens, and SiLU.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/tiles/channels.h"
#include "cpu/tiles/sigmoid.h"

namespace linattn::cpu::conv::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

template <class T>
struct Band : Channels<T> {
  static_assert(greater(kBand, kStepBand) <= Channels<T>::kWidest);

  DType dtype = DType::kFloat32;  // of the tokens
  std::int64_t batch = 0;

  LINATTN_INLINE std::byte* row_of(const Rows& rows, std::int64_t token) const {
    return this->within(rows.at(batch, 0, token), dtype);
  }

  LINATTN_INLINE void load_token(const Rows& from, std::int64_t token, T* to) const {
    this->read(dtype, row_of(from, token), to);
  }

  LINATTN_INLINE void store_token(const T* from, const Rows& to, std::int64_t token) const {
    this->write(dtype, from, row_of(to, token));
  }

  void clear_tokens(const Rows& rows, Range tokens) const {
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token)
      std::memset(row_of(rows, token), 0, std::size_t(this->width) * size_of(dtype));
  }

  // An absent tensor or kNoRow gives zeros.
  void load_tap(const Taps& from, std::int64_t row, int tap, T* to) const {
    this->load_plane(row == kNoRow ? Taps{} : from, row, tap, to);
  }
};

// Vectors that advance in step, since one alone would wait for each result of exp.
inline constexpr int kGroup = 4;

template <class T, int kCount>
LINATTN_INLINE void apply_silu(Vec<T> (&x)[kCount]) {
  Vec<T> gate[kCount];
  sigmoid<T>(x, gate);
  each<kCount>([&](int i) LINATTN_LAMBDA { x[i] *= gate[i]; });
}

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
