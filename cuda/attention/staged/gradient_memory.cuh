// The shared memory of the gradients' kernel, and how the record's operands pass through it.
#pragma once

#include "cuda/attention/staged/record.cuh"
#include "cuda/tiles/ring.cuh"

namespace linattn::cuda::attention::staged {

// What is summed over the key channels, for each token. With x for a feature:
enum Sum : std::uint8_t {
  kAlongQuery,  // x . dx, for "l2norm"
  kAlongKey,
  kEarlierGates,  // a token's part in the gradients of its own gate and those before it
  kLaterGates,
  kSumCount,
};

// A chunk's first row in a tensor and in its gradient.
struct FirstRows {
  std::byte* input;
  std::byte* grad;
};

template <class V>
struct GradientMemory {
  // Of one tile of values.
  struct Piece {
    typename V::ValueOperands values;
    typename V::StateOperands states;
  };

  typename V::TokenScalars scalars;
  typename V::Triangle pair_grads[V::kTriangles];  // of P and of A, below their diagonals
  float undecayed_grads[V::kWrites * V::kWrites]
                       [V::kChunk];  // of the pairs without a gate: P's diagonal
  float sums[kBlockWarps][kSumCount][V::kChunk];
  float state_products[kBlockWarps];  // <S, dS>, decayed

  // Here rather than in registers, which are scarce.
  Chunk chunk;
  FirstRows queries;
  FirstRows keys;
  FirstRows log_decays;

  LINATTN_DEVICE static GradientMemory& get() {
    return *reinterpret_cast<GradientMemory*>(ptx::shared_memory());
  }

  LINATTN_DEVICE float total(Sum sum, int row) const {
    return (sums[0][sum][row] + sums[1][sum][row]) + (sums[2][sum][row] + sums[3][sum][row]);
  }
};

// Goes through the tiles of values once without the states, and then once for each kWidthStep
// channels of them. Any remainders of the states follow each of those pieces as one more.
template <class V>
class GradientFeed {
  using Memory = GradientMemory<V>;
  using Piece = typename Memory::Piece;
  // Three blocks fit a multiprocessor of an H100.
  using Slots = Ring<sizeof(Piece), greater<int>(3, ((75 << 10) - sizeof(Memory)) / sizeof(Piece))>;

 public:
  static constexpr int kBytes = sizeof(Memory) + Slots::kBytes;
  static_assert(kBytes <= kMostSharedBytes);

  // The scalars arrive with the first piece.
  LINATTN_DEVICE GradientFeed(const Layout& layout, std::byte* record)
      : layout_(layout),
        record_(record),
        ring_(ptx::shared_memory() + sizeof(Memory)),
        has_remainders_(
            V::kRemainders &&
            part_at<typename V::TokenScalars>(record, layout.matrices)->has_remainders()) {
    start_copy<kBlockThreads, sizeof(Memory::scalars)>(&Memory::get().scalars,
                                                       record + layout.matrices);
#pragma unroll 1
    for (int n = 0; n < Slots::kAhead; ++n) ring_.prime(n, [&](std::byte* slot) { fetch(slot); });
  }

  LINATTN_DEVICE int rounds() const { return layout_.key_tiles / kBlockWarps; }

  LINATTN_DEVICE bool has_remainders() const { return has_remainders_; }

  // It is a barrier, and ends the life of the piece before it.
  LINATTN_DEVICE const Piece& next() {
    return *reinterpret_cast<const Piece*>(ring_.next([&](std::byte* slot) { fetch(slot); }));
  }

 private:
  LINATTN_DEVICE void fetch(std::byte* slot) {
    if (round_ == rounds()) return;
    auto& to = *reinterpret_cast<Piece*>(slot);
    start_copy<kBlockThreads, sizeof to.values>(
        &to.values, part_at<typename V::ValueOperands>(record_, layout_.values) + tile_);
    if (round_ >= 0) {
      const auto* states = part_at<typename V::StateOperands>(
          record_, at_remainder_ ? layout_.remainders : layout_.states);
      start_copy<kBlockThreads, sizeof to.states>(&to.states, states + (tile_ * rounds() + round_));
      at_remainder_ = has_remainders_ && !at_remainder_;
    }
    if (at_remainder_ || ++tile_ < layout_.value_tiles) return;
    tile_ = 0;
    ++round_;
  }

  const Layout& layout_;
  std::byte* const record_;
  Slots ring_;
  const bool has_remainders_;
  bool at_remainder_ = false;
  int round_ = -1;
  int tile_ = 0;
};

}  // namespace linattn::cuda::attention::staged
