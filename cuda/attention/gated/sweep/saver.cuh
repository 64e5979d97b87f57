// Saves a warp's share of what the gradients' kernel needs (saved.h), as it moves through a piece.
#pragma once

#include "cuda/attention/gated/sweep/state.cuh"
#include "cuda/attention/gated/sweep/task.cuh"

namespace linattn::cuda::attention::gated {

template <class V, Sweep kSweep>
class Saver {
  static constexpr bool kForward = kSweep == Sweep::kForward;
  using Plane = RowTiles<DType::kBFloat16, V::kTiles>;

 public:
  // The piece has tokens, and `tile` is that of the warp's values.
  LINATTN_DEVICE Saver(const SweepWork& work, int head, int tile, const Piece& piece)
      : saved_(kForward ? work.forward : work.reverse),
        planes_{plane(work.problem, 0, head, tile, piece),
                plane(work.problem, 1, head, tile, piece)},
        states_(own_row(saved_.states[0], piece.batch, head, 0) +
                tile * key_tiles(work.problem.key_dim) * sizeof(StoredTile<1>)),
        first_row_(static_cast<int>(
            piece.span_of<V::kSpan>(kForward ? piece.tokens.begin : piece.tokens.end - 1)
                .checkpoint(work.problem, V::kSpan, kSweep))),
        row_before_(static_cast<int>(Span::boundary_row(piece.tokens.begin, V::kSpan))) {}

  // Saves the chunk's tokens, which are Saved::values, and at the start of a span the state. It
  // does nothing in a launch that has no room for them.
  LINATTN_DEVICE void save(const ChunkCursor<V, kSweep>& chunk, const Matrices<V>& matrices,
                           const Strip<V::kTiles>& tokens, const StateColumns<V>& state) const {
    if (!saved_.states[0]) return;
    const int row = checkpoint_row(chunk);
    if (V::kErases || (V::kRaw && saved_.values[0]))
      save_values<0, V::kSavedValueTerms>(chunk, tokens);
    if (row >= 0) save_state<0, V::kStateTerms>(row, state);
    if constexpr (V::kRemainders) {
      if (V::kRaw ? !matrices.has_remainders : !saved_.states[1]) return;
      save_values<V::kSavedValueTerms, 2>(chunk, tokens);
      if (row >= 0) save_state<1, 2>(row, state);
    }
  }

 private:
  LINATTN_DEVICE Plane plane(const Problem& problem, int term, int head, int tile,
                             const Piece& piece) const {
    const Rows& rows = saved_.values[term];
    const int width = V::kRaw ? problem.value_dim : round_up(problem.value_dim, kTile);
    return Plane(rows, own_row(rows, piece.batch, head, piece.tokens.begin), width, true)[tile];
  }

  // Of Saved::states, or -1 unless the chunk is the first of its span that the sweep meets.
  LINATTN_DEVICE int checkpoint_row(const ChunkCursor<V, kSweep>& chunk) const {
    const unsigned boundary = kForward ? chunk.offset : chunk.offset + V::kChunk;
    if (chunk.is_first()) return first_row_;
    return boundary % V::kSpan == 0 ? row_before_ + static_cast<int>(boundary / V::kSpan) : -1;
  }

  template <int kFirst, int kEnd>
  LINATTN_DEVICE void save_values(const ChunkCursor<V, kSweep>& chunk,
                                  const Strip<V::kTiles>& tokens) const {
#pragma unroll
    for (int term = kFirst; term < kEnd; ++term) {
      typename Plane::Tile rows[V::kTiles];
      V::for_each_tile(
          [&](int i) { rows[i] = transposed(Split<kEnd>::from(tokens[i]).terms[term]); });
      Plane to = planes_[term];
      to.advance(chunk.offset);
      to.store(chunk.rows(), rows);
    }
  }

  template <int kFirst, int kEnd>
  LINATTN_DEVICE void save_state(int row, const StateColumns<V>& state) const {
    std::byte* const first = states_ + row * saved_.states[0].row_stride;
    state.for_each_key_tile([&](int c) {
      const auto split = Split<kEnd>::from(state.tiles[c]);
#pragma unroll
      for (int term = kFirst; term < kEnd; ++term) {
        std::byte* const to = first + (saved_.states[term].data - saved_.states[0].data);
        StoredTile<1>& tile = reinterpret_cast<StoredTile<1>*>(to)[c];
        const Split<1> one{{split.terms[term]}};
        V::kRaw ? tile.store(one) : tile.store_in_channel_order(one);
      }
    });
  }

  const Saved& saved_;
  const Plane planes_[2];  // at the piece's first token
  std::byte* const states_;
  const int first_row_;
  const int row_before_;  // of the boundary at the piece's first token
};

}  // namespace linattn::cuda::attention::gated
