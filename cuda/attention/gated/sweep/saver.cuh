// Saves a warp's share of what the gradients' kernel needs (saved.h), as it moves through a piece.
#pragma once

#include "cuda/attention/gated/sweep/state.cuh"
#include "cuda/attention/gated/sweep/task.cuh"

namespace linattn::cuda::attention::gated {

// Where a warp saves a piece. It lies in shared memory, to spare the loop's registers.
struct alignas(16) SavePlaces {
  std::byte* values[2];   // at the piece's first token and the warp's first value
  std::byte* states;      // at row 0 and the warp's first tile
  int first_checkpoint;   // the row of the state that the sweep brings to the piece
  int checkpoint_before;  // the row of the boundary at the piece's first token
  int width;              // of the values, from the warp's first on
};

template <class V, Sweep kSweep>
class Saver {
  static constexpr bool kForward = kSweep == Sweep::kForward;
  // Whether a lane's place in a row stays in a register. Narrow raw heads have none to spare.
  static constexpr bool kKeepsPlace = V::kErases && !(V::kRaw && V::kKeyTiles == 4);
  using Plane = RowTiles<DType::kBFloat16, V::kTiles>;

 public:
  // The piece has tokens, and `tile` is that of the warp's values.
  LINATTN_DEVICE Saver(const SweepWork& work, int head, int tile, const Piece& piece,
                       SavePlaces& places)
      : saved_(kForward ? work.forward : work.reverse), places_(places) {
    const auto values = [&](int term) {
      return own_row(saved_.values[term], piece.batch, head, piece.tokens.begin) + tile * kTile * 2;
    };
    const Span span = piece.span_of<V::kSpan>(kForward ? piece.tokens.begin : piece.tokens.end - 1);
    __syncwarp();
    if (lane() == 0) {
      places = {{values(0), values(1)},
                own_row(saved_.states[0], piece.batch, head, 0) +
                    tile * key_tiles(work.problem.key_dim) * sizeof(StoredTile<1>),
                static_cast<int>(span.checkpoint(work.problem, V::kSpan, kSweep)),
                static_cast<int>(Span::boundary_row(piece.tokens.begin, V::kSpan)),
                work.problem.value_dim - tile * kTile};
    }
    __syncwarp();
  }

  // Saves the chunk's tokens, which are Saved::values, and at the start of a span the state. It
  // does nothing in a launch that has no room for them.
  LINATTN_DEVICE void save(const ChunkCursor<V, kSweep>& chunk, const Matrices<V>& matrices,
                           const Strip<V::kTiles>& tokens, const StateColumns<V>& state) const {
    if (!saved_.states[0]) return;
    const int row = checkpoint_row(chunk);
    if (V::kErases || (V::kRaw && kForward && saved_.values[0]))
      save_values<0, V::kSavedValueTerms>(chunk, tokens);
    if (row >= 0) save_state<0, V::kStateTerms>(row, state);
    if constexpr (V::kRemainders) {
      if (V::kRaw ? !matrices.has_remainders : !saved_.states[1]) return;
      save_values<V::kSavedValueTerms, 2>(chunk, tokens);
      if (row >= 0) save_state<1, 2>(row, state);
    }
  }

 private:
  // Of Saved::states, or -1 unless the chunk is the first of its span that the sweep meets.
  LINATTN_DEVICE int checkpoint_row(const ChunkCursor<V, kSweep>& chunk) const {
    const unsigned boundary = kForward ? chunk.offset : chunk.offset + V::kChunk;
    if (chunk.is_first()) return places_.first_checkpoint;
    return boundary % V::kSpan == 0
               ? places_.checkpoint_before + static_cast<int>(boundary / V::kSpan)
               : -1;
  }

  template <int kFirst, int kEnd>
  LINATTN_DEVICE void save_values(const ChunkCursor<V, kSweep>& chunk,
                                  const Strip<V::kTiles>& tokens) const {
#pragma unroll
    for (int term = kFirst; term < kEnd; ++term) {
      typename Plane::Tile rows[V::kTiles];
      V::for_each_tile(
          [&](int i) { rows[i] = transposed(Split<kEnd>::from(tokens[i]).terms[term]); });
      Plane to(saved_.values[term], places_.values[term], V::kRaw ? places_.width : kTile, true,
               kKeepsPlace && kFirst == 0 ? lane() : reread::lane());
      to.advance(chunk.offset);
      to.store(chunk.rows(), rows);
    }
  }

  template <int kFirst, int kEnd>
  LINATTN_DEVICE void save_state(int row, const StateColumns<V>& state) const {
    std::byte* const first = places_.states + row * saved_.states[0].row_stride;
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
  const SavePlaces& places_;
};

}  // namespace linattn::cuda::attention::gated
