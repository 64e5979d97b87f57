// The shared memory of the gradients' kernel, but for the ring of feed.cuh.
//
// Tiles of tokens are kept in the order of channel_at(), so that a lane's four columns of a tile
// are a quad: four tokens that follow each other.
#pragma once

#include "cuda/attention/gated/computed/gradients/roles.cuh"
#include "cuda/attention/gated/computed/gradients/tensors.cuh"
#include "cuda/attention/gated/raw_decay.cuh"

namespace linattn::cuda::attention::gated::gradients {

// The element of a tile that is in this lane's upper (0) or lower (1) row, for token m of its quad.
LINATTN_DEVICE constexpr int element(int half, int m) { return m % 2 + m / 2 * 4 + 2 * half; }

// A round's log decays, and then their gradients. Vectors are permuted as in a HalfChunk.
template <int kTokens>
class GateChunk {
 public:
  // Four floats, as bits.
  struct alignas(16) Vector {
    std::uint32_t pairs[4];

    LINATTN_DEVICE static Vector of(float a, float b, float c, float d) {
      return {{__float_as_uint(a), __float_as_uint(b), __float_as_uint(c), __float_as_uint(d)}};
    }
  };

  LINATTN_DEVICE Vector& vector(int row, int index) { return rows_[row][index ^ row % 8]; }

  // This warp's channels by a tile of tokens.
  LINATTN_DEVICE Floats load(int tile) {
    return Floats::of([&](int e) { return __uint_as_float(at(tile, e)); });
  }
  LINATTN_DEVICE void store(int tile, const Floats& x) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) at(tile, e) = __float_as_uint(x[e]);
  }

 private:
  LINATTN_DEVICE std::uint32_t& at(int tile, int e) {
    const int channel = warp() * kTile + row_of(e);
    const int index = channel / 4 ^ column_of(e % 2);
    return rows_[tile * kTile + column_of(e)][index].pairs[channel % 4];
  }

  Vector rows_[kTokens][kRoundChannels / 4];
};

template <class R>
struct alignas(128) Memory {
  static constexpr int kSpan = R::kSpan;

  // A round's channels. Their gradients take their place.
  HalfChunk<R::kDType, typename R::Shape> inputs[R::kInputs];
  GateChunk<kSpan> gates;

  // The products of each reader's values with each earlier writer's, by pair_index().
  StoredTile<R::kMatrixTerms> pairs[R::kReaders][R::kWriters][R::kPairs];
  // Those within each quad, unrounded: of its tokens 1 to 3 with all four.
  ColumnValues quad_pairs[R::kReaders][R::kWriters][kSpan / 4][3];
  // Those of a token with itself, times both roles' scalars.
  alignas(16) float own_pairs[R::kOwnReaders][R::kWriters][kSpan];

  // What each role multiplies phi by. They are 0 for a token that is absent or ignored.
  alignas(16) float scalars[R::kRoles][kSpan];
  // The writers' as their pairs see them: 0 for the last token, which no later one reads.
  alignas(16) float pair_scalars[R::kWriters][kSpan];
  float norms[2][kSpan];  // "l2norm"'s factors, of q and k
  float token_gates[kSpan];
  ChannelDecays<R::kTakesRawGates ? kMaxKeyDim : 1> raw_decays;
  alignas(16) float biases[R::kQuotient ? kSpan : 4];

  std::int64_t origins[Tensors::kCount];  // in bytes: the span's first row, or its checkpoint
  bool has_checkpoint[2];                 // of S and of dS
  bool similar_keys[kWarps];              // in each tile of tokens
  std::uint64_t live[2];  // a bit for each token: whether its query counts, and its key
  std::int64_t batch;
  std::int64_t first_token;
  int head;
  int tokens;

  LINATTN_DEVICE static Memory& get() { return *reinterpret_cast<Memory*>(ptx::shared_memory()); }

  LINATTN_DEVICE bool is_live(int input, int token) const {
    return (live[input == kQuery ? 0 : 1] >> token & 1) != 0;
  }

  // Then the delta rule's writes may all but cancel, and r and du need their second terms.
  LINATTN_DEVICE bool has_similar_keys() const {
    return similar_keys[0] || similar_keys[1] || similar_keys[2] || similar_keys[3];
  }

  // The place that many bytes into a token's row of tensor n. An absent row has no bytes.
  LINATTN_DEVICE RowPlace place(const Tensors& tensors, int n, int token, int offset,
                                bool is_present) const {
    const Rows& rows = tensors.rows[n];
    return {rows.data + (origins[n] + offset) + token * rows.row_stride,
            is_present ? tensors.rows[n].row_bytes - offset : 0};
  }
};

}  // namespace linattn::cuda::attention::gated::gradients
