// A chunk's sums on their way from the forward sweep to the reverse one; see Saved::sums.
#pragma once

#include "cuda/attention/gated/computed/preparation/triangle_sums.cuh"
#include "cuda/attention/gated/sweep/task.cuh"
#include "cuda/tiles/packs.cuh"

namespace linattn::cuda::attention::gated {

// The ChunkSums of all lanes, pack by pack, so that a warp moves adjacent bytes.
template <class V>
class SavedSums {
  static constexpr int kPacks = sizeof(ChunkSums<V>) / sizeof(Pack<float>);
  static_assert(kPacks * kWarp * sizeof(Pack<float>) == kSavedSumsBytes);

  struct Packs {
    Pack<float> packs[kPacks];
  };

 public:
  // Of the chunk that starts `offset` tokens into the piece.
  LINATTN_DEVICE SavedSums(const Rows& rows, int head, const Piece& piece, int offset)
      : own_(own_row<Pack<float>>(rows, piece.batch, head,
                                  Span{piece}.slot(kTile) + offset / kTile) +
             reread::lane()) {}

  LINATTN_DEVICE void store(const ChunkSums<V>& sums) const {
    const auto all = __builtin_bit_cast(Packs, sums);
#pragma unroll
    for (int n = 0; n < kPacks; ++n) own_[n * kWarp] = all.packs[n];
  }

  LINATTN_DEVICE ChunkSums<V> load() const {
    Packs all;
#pragma unroll
    for (int n = 0; n < kPacks; ++n) all.packs[n] = own_[n * kWarp];
    return __builtin_bit_cast(ChunkSums<V>, all);
  }

 private:
  Pack<float>* own_;
};

}  // namespace linattn::cuda::attention::gated
