// How the step divides a state among blocks, warps and lanes, and what its shared memory holds.
//
// A warp holds a tile of 128 rows (key channels) and a few columns (value channels) in registers.
// A block stacks as many warps as all rows need, and takes a band of columns. So every state is
// loaded once, and with K up to 128 the warps do not wait for each other between tokens.
#pragma once

#include <bit>

#include "cuda/attention/work.h"
#include "cuda/tiles/packs.cuh"

namespace linattn::cuda::attention::stepping {

inline constexpr int kMostWarps = 8;
inline constexpr int kTileRows = 128;

// A warp's lanes are kRowLanes by kColumnLanes. Of each group of rows, a lane holds a square whose
// side is a pack. It can therefore load packs along whichever of K and V is adjacent in memory.
inline constexpr int kRowLanes = 8;
inline constexpr int kColumnLanes = kWarp / kRowLanes;
template <class T>
inline constexpr int kGroupRows = kRowLanes * Pack<T>::kSize;
template <class T>
inline constexpr int kTileColumns = kColumnLanes * Pack<T>::kSize;

// A token's operands that have a number for each row. Only a rule with two writes has the last two.
enum Operand : std::uint8_t { kDecayHigh, kDecayLow, kQuery, kKey, kSecondReader, kSecondKey };

// One token in shared memory. Its operands follow it there.
template <class T>
struct Token {
  Pack<T> values[kMostWarps * kColumnLanes];    // of the band
  Pack<T> recalled[kMostWarps * kColumnLanes];  // each warp's share of what the rule reads
  Pack<T> outputs[kMostWarps * kColumnLanes];   // and of S^T q
  T gain;                                       // of the write: beta, or Mamba-2's step size
  T query_dot_z;
  T own_score;  // q . u k, with a bonus
  bool is_ignored;
};

// Divides numbers below 2^31 by a multiplication. A block lives for so few instructions that
// divisions would be a good part of them.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int divisor)
      : divisor_(divisor),
        shift_(31 + static_cast<int>(std::bit_width(divisor - 1U))),
        factor_(
            static_cast<unsigned>(ceil_div<std::uint64_t>(std::uint64_t{1} << shift_, divisor))) {}

  LINATTN_INLINE int value() const { return divisor_; }
  LINATTN_INLINE int quotient(unsigned x) const {
    return static_cast<int>(std::uint64_t{x} * factor_ >> shift_);
  }
  LINATTN_INLINE int remainder(unsigned x) const {
    return static_cast<int>(x) - quotient(x) * divisor_;
  }

 private:
  int divisor_ = 1;
  int shift_ = 0;
  unsigned factor_ = 1;
};

// Rows::at, without its division where no heads share the rows.
LINATTN_DEVICE std::byte* row_at(Rows rows, std::int64_t batch, int head, std::int64_t row = 0) {
  if (rows.sharing > 1) head /= rows.sharing;
  rows.sharing = 1;
  return rows.at(batch, head, row);
}

struct Shape {
  Divisor states;  // of a sequence
  Divisor blocks;  // for each state
  Divisor width;   // warps along the columns
  int depth;       // warps along the rows
  int band;        // columns
  int rows;        // K, padded to whole groups
  int token_bytes;
  int round;  // tokens that shared memory holds at once; z follows them
};

// Each band has a block of its own, unless all of them need z, which only one block may update.
template <class T, class Rule>
Shape shape_of(const Problem& problem) {
  constexpr int kUsualWidth = 4;  // narrow bands spread a small batch over the card
  constexpr int kRoundBytes = 20 << 10;
  constexpr int kOperands = Rule::kWrites == 2 ? kSecondKey + 1 : kKey + 1;
  Shape shape{};
  shape.depth = ceil_div(problem.key_dim, kTileRows);
  const bool is_wide = problem.normalize && problem.value_dim > kUsualWidth * kTileColumns<T>;
  shape.width = Divisor(lesser(kMostWarps / shape.depth, is_wide ? kMostWarps : kUsualWidth));
  shape.band = shape.width.value() * kTileColumns<T>;
  shape.blocks = Divisor(problem.normalize ? 1 : ceil_div(problem.value_dim, shape.band));
  shape.states = Divisor(greater(problem.heads / problem.value.sharing, 1));
  shape.rows = round_up(problem.key_dim, kGroupRows<T>);
  shape.token_bytes = static_cast<int>(sizeof(Token<T>) + sizeof(T) * kOperands * shape.rows);
  shape.round = static_cast<int>(greater<std::int64_t>(
      lesser<std::int64_t>(kRoundBytes / shape.token_bytes, problem.key_length), 1));
  return shape;
}

}  // namespace linattn::cuda::attention::stepping
