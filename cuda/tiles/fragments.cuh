// 16 x 16 tiles that a warp holds in registers, and their products on tensor cores.
//
// All share one layout, that of mma.sync's first operand, which is also that of two of its results
// side by side. So a sum becomes the next product's operand without leaving its registers.
#pragma once

#include <type_traits>

#include "cuda/tiles/elements.cuh"

namespace linattn::cuda {

inline constexpr int kTile = 16;
inline constexpr int kPerLane = 8;

// Where in the tile this lane's element e lies. Four neighbouring lanes share a row.
LINATTN_DEVICE int row_of(int e) { return lane() / 4 + e / 2 % 2 * 8; }
LINATTN_DEVICE int column_of(int e) { return lane() % 4 * 2 + e % 2 + e / 4 * 8; }

// The element in one of this lane's two rows and one of its four columns.
LINATTN_DEVICE constexpr int element_at(int row, int column) {
  return column % 2 + row * 2 + column / 2 * 4;
}

namespace reread {  // see warp.cuh
LINATTN_DEVICE int row_of(int e) { return lane() / 4 + e / 2 % 2 * 8; }
LINATTN_DEVICE int column_of(int e) { return lane() % 4 * 2 + e % 2 + e / 4 * 8; }
}  // namespace reread

// In a lower triangle of tiles, the place of the one in row i and column j <= i.
LINATTN_DEVICE constexpr int pair_index(int i, int j) { return i * (i + 1) / 2 + j; }

// Eight numbers in each lane: of a tile, or of one row.
struct alignas(16) Floats {
  float x[kPerLane];

  template <class Make>
  LINATTN_DEVICE static Floats of(Make make) {
    Floats made;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) made.x[e] = make(e);
    return made;
  }

  LINATTN_DEVICE float operator[](int e) const { return x[e]; }
};

template <DType kDType>
struct alignas(16) Halves {
  std::uint32_t pairs[kPerLane / 2];

  LINATTN_DEVICE static Halves from(const Floats& x) {
    return {{pack<kDType>(x[0], x[1]), pack<kDType>(x[2], x[3]), pack<kDType>(x[4], x[5]),
             pack<kDType>(x[6], x[7])}};
  }
  LINATTN_DEVICE static Halves roughly(const Floats& x) { return from(x); }
  LINATTN_DEVICE static Halves from(const Halves& same) { return same; }

  LINATTN_DEVICE float operator[](int e) const { return unpack<kDType>(pairs[e / 2], e % 2); }
};

// float16's precision with float32's range.
struct alignas(16) Tf32s {
  std::uint32_t bits[kPerLane];

  LINATTN_DEVICE static Tf32s from(const Floats& x) {
    Tf32s rounded;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) rounded.bits[e] = ptx::round_tf32(x[e]);
    return rounded;
  }
  // Cut off rather than rounded, which costs nothing.
  template <class Numbers>
  LINATTN_DEVICE static Tf32s roughly(const Numbers& numbers) {
    Tf32s same;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) same.bits[e] = __float_as_uint(numbers[e]);
    return same;
  }
  LINATTN_DEVICE static Tf32s from(const Halves<DType::kFloat16>& halves) {
    return roughly(halves);
  }
  LINATTN_DEVICE static Tf32s from(const Tf32s& same) { return same; }

  LINATTN_DEVICE float operator[](int e) const { return __uint_as_float(bits[e] & 0xffffe000); }
};

// An operand that may be far from 1, such as a state, a score or a weighted gradient. float16 would
// overflow on a long sequence, and scaling it by what a chunk holds would let later tokens change
// the bits of earlier outputs.
template <DType kDType>
using Wide = std::conditional_t<kDType == DType::kFloat16, Tf32s, Halves<kDType>>;

// Which operand of add_product a tile is loaded for.
enum class Side : std::uint8_t { kLeft, kRight };

// A right operand's registers go to the instruction as (0, 2) and (1, 3), and each two must be
// neighbours. One that is loaded in that order needs no moves. This puts it in that order, or back.
template <DType kDType>
LINATTN_DEVICE Halves<kDType> swap_middle(const Halves<kDType>& x) {
  return {{x.pairs[0], x.pairs[2], x.pairs[1], x.pairs[3]}};
}
LINATTN_DEVICE Tf32s swap_middle(const Tf32s& already_in_order) { return already_in_order; }

// sum += a b^T
template <DType kDType>
LINATTN_DEVICE void add_product(Floats& sum, const Halves<kDType>& a, const Halves<kDType>& b) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    if constexpr (kDType == DType::kBFloat16) {
      ptx::mma_bf16(sum.x + 4 * n, a.pairs, b.pairs[n], b.pairs[n + 2]);
    } else {
      ptx::mma_f16(sum.x + 4 * n, a.pairs, b.pairs[n], b.pairs[n + 2]);
    }
  }
}

// The instruction wants the inner indices i and i + 4 in a lane, which holds 2 i and 2 i + 1. Both
// operands are permuted alike, so the product is the same.
LINATTN_DEVICE void add_product(Floats& sum, const Tf32s& a, const Tf32s& b) {
#pragma unroll
  for (int e = 0; e < kPerLane; e += 4) {
    const std::uint32_t half[4] = {a.bits[e], a.bits[e + 2], a.bits[e + 1], a.bits[e + 3]};
    ptx::mma_tf32(sum.x, half, b.bits[e], b.bits[e + 1]);
    ptx::mma_tf32(sum.x + 4, half, b.bits[e + 2], b.bits[e + 3]);
  }
}

// An operand as a sum of terms, each with the digits that those before it lack.
template <class Operand, int kCount>
struct Terms {
  Operand terms[kCount];

  LINATTN_DEVICE static Terms from(Floats rest) {
    Terms split;
#pragma unroll
    for (int term = 0; term < kCount; ++term) {
      split.terms[term] = kCount == 1 ? Operand::from(rest) : Operand::roughly(rest);
      rest = Floats::of([&](int e) { return rest[e] - split.terms[term][e]; });
    }
    return split;
  }

  template <int kFewer>
  LINATTN_DEVICE Terms<Operand, kFewer> leading() const {
    Terms<Operand, kFewer> first;
#pragma unroll
    for (int term = 0; term < kFewer; ++term) first.terms[term] = terms[term];
    return first;
  }
};

template <class Operand, int kCount>
LINATTN_DEVICE void add_product(Floats& sum, const Terms<Operand, kCount>& a, const Operand& b) {
#pragma unroll
  for (int term = 0; term < kCount; ++term) add_product(sum, a.terms[term], b);
}

// A number for each of a tile's rows: those of this lane.
struct RowValues {
  float x[2];

  LINATTN_DEVICE float operator[](int e) const { return x[e / 2 % 2]; }

  LINATTN_DEVICE static RowValues all(float value) { return {{value, value}}; }

  LINATTN_DEVICE RowValues operator*(const RowValues& other) const {
    return {{x[0] * other.x[0], x[1] * other.x[1]}};
  }

  LINATTN_DEVICE static RowValues diagonal_of(const Floats& tile) {
    const int holder = lane() / 4 * 4 + lane() / 8;
    const bool is_odd = lane() / 4 % 2 != 0;
    return {{__shfl_sync(~0U, is_odd ? tile[1] : tile[0], holder),
             __shfl_sync(~0U, is_odd ? tile[7] : tile[6], holder)}};
  }

  // Adds the sum of this lane's elements in each row.
  LINATTN_DEVICE void add_shares(const Floats& tile) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) x[e / 2 % 2] += tile[e];
  }

  // The sums of each row's shares.
  LINATTN_DEVICE RowValues totals() const { return {{sum_lanes<4>(x[0]), sum_lanes<4>(x[1])}}; }

  // Adds the sum of term(e) along each row.
  template <class Term>
  LINATTN_DEVICE void add_sums(Term term) {
    x[0] += sum_lanes<4>((term(0) + term(1)) + (term(4) + term(5)));
    x[1] += sum_lanes<4>((term(2) + term(3)) + (term(6) + term(7)));
  }

  LINATTN_DEVICE static RowValues load(const float* from) {
    return {{from[row_of(0)], from[row_of(2)]}};
  }

  LINATTN_DEVICE void store(float* to) const {
    if (lane() % 4 != 0) return;
    to[row_of(0)] = x[0];
    to[row_of(2)] = x[1];
  }
};

template <class A, class B>
LINATTN_DEVICE float dot(const A& a, const B& b) {
  float sum = 0;
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) sum += a[e] * b[e];
  return sum;
}

}  // namespace linattn::cuda
