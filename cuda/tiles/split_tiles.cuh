// Tiles as sums of bfloat16 terms, in registers and in memory. Two terms hold 16 bits of a number
// and three hold 24, all with float32's range.
#pragma once

#include "cuda/tiles/fragments.cuh"

namespace linattn::cuda {

template <int kCount>
using Split = Terms<Halves<DType::kBFloat16>, kCount>;

template <int kCount>
LINATTN_DEVICE Floats value_of(const Split<kCount>& tile) {
  return Floats::of([&](int e) {
    float sum = tile.terms[0][e];
#pragma unroll
    for (int term = 1; term < kCount; ++term) sum += tile.terms[term][e];
    return sum;
  });
}

// sum += a b^T, without the products that are smaller than either operand's last term.
template <int kLeft, int kRight>
LINATTN_DEVICE void add_product(Floats& sum, const Split<kLeft>& a, const Split<kRight>& b) {
#pragma unroll
  for (int left = 0; left < kLeft; ++left) {
#pragma unroll
    for (int right = 0; right < kRight; ++right) {
      if (left + right < greater(kLeft, kRight)) add_product(sum, a.terms[left], b.terms[right]);
    }
  }
}

// Split<kCount>::from(x), with its registers in the order for one side of a product. Tensor cores
// subtract each term from the rest, which takes two instructions in place of sixteen. An infinity
// or a NaN spreads along its row.
template <int kCount, Side kSide>
LINATTN_DEVICE Split<kCount> split_by_product(Floats rest) {
  const std::uint32_t minus_identity = pack<DType::kBFloat16>(row_of(0) == column_of(0) ? -1 : 0,
                                                              row_of(1) == column_of(1) ? -1 : 0);
  Split<kCount> split;
#pragma unroll
  for (int term = 0; term < kCount; ++term) {
    split.terms[term] = Halves<DType::kBFloat16>::from(rest);
    const std::uint32_t* pairs = split.terms[term].pairs;
#pragma unroll
    for (int n = 0; n < 2 && term + 1 < kCount; ++n) {
      // Two registers that are neighbours on this side.
      const int first = kSide == Side::kLeft ? 2 * n : n;
      const int second = kSide == Side::kLeft ? first + 1 : first + 2;
      float* low = rest.x + 2 * first;
      float* high = rest.x + 2 * second;
      float four[4] = {low[0], low[1], high[0], high[1]};
      ptx::mma_bf16_k8(four, pairs[first], pairs[second], minus_identity);
      low[0] = four[0];
      low[1] = four[1];
      high[0] = four[2];
      high[1] = four[3];
    }
  }
  return split;
}

template <DType kDType>
LINATTN_DEVICE Halves<kDType> transposed(const Halves<kDType>& tile) {
  return {{ptx::transpose_matrix(tile.pairs[0]), ptx::transpose_matrix(tile.pairs[2]),
           ptx::transpose_matrix(tile.pairs[1]), ptx::transpose_matrix(tile.pairs[3])}};
}

template <int kCount>
LINATTN_DEVICE Split<kCount> transposed(Split<kCount> tile) {
#pragma unroll
  for (auto& term : tile.terms) term = transposed(term);
  return tile;
}

// A Split in memory: each term's four 8 x 8 quarters, one after the other. A warp stores a quarter
// as one line of 128 bytes, and ldmatrix reads it, transposed or not, without a bank conflict.
template <int kCount>
class alignas(16) StoredTile {
 public:
  LINATTN_DEVICE void store(const Split<kCount>& tile) {
#pragma unroll
    for (int term = 0; term < kCount; ++term) {
#pragma unroll
      for (int n = 0; n < 4; ++n) quarters_[term][n][lane()] = tile.terms[term].pairs[n];
    }
  }
  LINATTN_DEVICE void store(const Floats& tile) { store(Split<kCount>::from(tile)); }

  // Moves column j to column channel_at(j); see row_tiles.cuh.
  LINATTN_DEVICE void store_in_channel_order(const Split<kCount>& tile) {
    struct alignas(8) Four {
      std::uint32_t low, high;
    };
#pragma unroll
    for (int n = 0; n < 2 * kCount; ++n) {
      const std::uint32_t* pairs = tile.terms[n / 2].pairs + n % 2;
      auto* quarter = reinterpret_cast<Four*>(quarters_[n / 2][n % 2 + (lane() & 2)]);
      quarter[lane() / 4 * 2 + lane() % 2] = {pairs[0], pairs[2]};
    }
  }

  // Each lane gives half of row lane % 16: the first 16 lanes the left halves.
  LINATTN_DEVICE void store_half_rows(const Floats& half_row) {
    const auto split = Split<kCount>::from(half_row);
#pragma unroll
    for (int term = 0; term < kCount; ++term)
      reinterpret_cast<Halves<DType::kBFloat16>*>(quarters_[term])[lane()] = split.terms[term];
  }

  // Each lane gives four neighbouring columns, from `column` on, of `row` and the row after it.
  LINATTN_DEVICE void store_blocks(int row, int column, const Split<kCount>& blocks) {
    struct alignas(8) Four {
      std::uint32_t low, high;
    };
#pragma unroll
    for (int term = 0; term < kCount; ++term) {
      std::uint32_t* first =
          quarters_[term][row / 8 + column / 8 * 2] + row % 8 * 4 + column % 8 / 2;
      const std::uint32_t* pairs = blocks.terms[term].pairs;
#pragma unroll
      for (int n = 0; n < 2; ++n)
        *reinterpret_cast<Four*>(first + 4 * n) = {pairs[n], pairs[n + 2]};
    }
  }

  // From shared memory.
  LINATTN_DEVICE Split<kCount> load(Side side) const { return load<false>(side); }
  LINATTN_DEVICE Split<kCount> load_transposed(Side side) const { return load<true>(side); }

 private:
  template <bool kTransposed>
  LINATTN_DEVICE Split<kCount> load(Side side) const {
    const int n = lane() / 8;
    const int quarter = (side == Side::kRight) == kTransposed ? n : n / 2 + n % 2 * 2;
    Split<kCount> tile;
#pragma unroll
    for (int term = 0; term < kCount; ++term) {
      const std::uint32_t* row = quarters_[term][quarter] + lane() % 8 * 4;
      if constexpr (kTransposed) {
        ptx::load_matrices_transposed(tile.terms[term].pairs, row);
      } else {
        ptx::load_matrices(tile.terms[term].pairs, row);
      }
      if (side == Side::kRight) tile.terms[term] = swap_middle(tile.terms[term]);
    }
    return tile;
  }

  std::uint32_t quarters_[kCount][4][kWarp];
};

// A number for each of a tile's columns: the four of this lane.
struct alignas(16) ColumnValues {
  float x[4];

  LINATTN_DEVICE float operator[](int e) const { return x[e % 2 + e / 4 * 2]; }

  LINATTN_DEVICE static ColumnValues load(const float* from) {
    struct alignas(8) Pair {
      float first, second;
    };
    const Pair low = *reinterpret_cast<const Pair*>(from + column_of(0));
    const Pair high = *reinterpret_cast<const Pair*>(from + column_of(4));
    return {{low.first, low.second, high.first, high.second}};
  }

  LINATTN_DEVICE void store(float* to) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) to[column_of(n % 2 + n / 2 * 4)] = x[n];
  }

  // Adds the sum of this lane's elements in each column.
  LINATTN_DEVICE void add_shares(const Floats& tile) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) x[e % 2 + e / 4 * 2] += tile[e];
  }

  // The sum of term(e) down each column.
  template <class Term>
  LINATTN_DEVICE static ColumnValues sums(Term term) {
    ColumnValues sums{{term(0) + term(2), term(1) + term(3), term(4) + term(6), term(5) + term(7)}};
#pragma unroll
    for (float& sum : sums.x) {
#pragma unroll
      for (int step = 4; step < kWarp; step *= 2) sum += __shfl_xor_sync(~0U, sum, step);
    }
    return sums;
  }

  LINATTN_DEVICE static ColumnValues diagonal_of(const Floats& tile) {
    const int holder = lane() % 4 * 9;
    return {{__shfl_sync(~0U, tile[0], holder), __shfl_sync(~0U, tile[1], holder + 4),
             __shfl_sync(~0U, tile[6], holder), __shfl_sync(~0U, tile[7], holder + 4)}};
  }
};

// Element by element, of Floats, RowValues or ColumnValues.
template <class... Factors>
LINATTN_DEVICE Floats times(const Factors&... factors) {
  return Floats::of([&](int e) { return (... * factors[e]); });
}

LINATTN_DEVICE Floats plus(const Floats& a, const Floats& b) {
  return Floats::of([&](int e) { return a[e] + b[e]; });
}

LINATTN_DEVICE Floats minus(const Floats& a, const Floats& b) {
  return Floats::of([&](int e) { return a[e] - b[e]; });
}

LINATTN_DEVICE Floats negated(const Floats& a) {
  return Floats::of([&](int e) { return -a[e]; });
}

// The sums over the lanes before this one, after it, and of all. With a kStride of 4 they run down
// the rows of a tile, and with 4 kLanes along them.
struct LaneSums {
  float before = 0;
  float after = 0;
  float total = 0;

  template <int kStride = 1, int kLanes = kWarp>
  LINATTN_DEVICE static LaneSums of(float x) {
    LaneSums sums{0, 0, x};
#pragma unroll
    for (int step = kStride; step < kLanes; step *= 2) {
      const float other = __shfl_xor_sync(~0U, sums.total, step);
      if ((lane() & step) != 0) {
        sums.before += other;
      } else {
        sums.after += other;
      }
      sums.total += other;
    }
    return sums;
  }
};

}  // namespace linattn::cuda
