// What the preparing warps hand to the sweeping warps for each chunk, in shared memory.
//
// Each kind of operands brings a Pipeline, which owns that memory and both sides of its barriers:
//
//   V, kSharedBytes, kBlocksPerMultiprocessor
//   Preparer(work, task).prepare(piece)   in the preparing warps, for each piece of the task
//   Receiver::open()                      in the sweeping warps, for each piece that has tokens
//   Receiver::next()                      waits for the next chunk, and returns it as a Chunk
//   Receiver::close()                     after the last use of the piece's last chunk
//
//   Chunk::matrices()                     the Matrices below
//   Chunk::tile<feature>(c, i)            a right operand: token tile i by channel tile c
//   Chunk::transposed_tile<feature>(c, i) the same, channels by tokens
//   Chunk::decay(c)                       the whole chunk's, for the columns of channel tile c
//
// A sweeping warp whose columns lie beyond V calls only the Receiver.
#pragma once

#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {

inline constexpr int kPipelineRoom = kMostSharedBytes - 256;  // the most kSharedBytes

// The operands of the products with the state. Readers are the keys as they read it, or RWKV-7's a,
// and second writers are its b. Absent tokens, ignored keys and padded channels are zeros.
enum class Feature : std::uint8_t { kQueries, kReaders, kWriters, kSecondWriters };

// A number for each token, in an order in which a lane's four columns are neighbours.
template <int kChunk>
class alignas(16) TokenScalars {
 public:
  LINATTN_DEVICE float& operator[](int token) {
    return x_[token / kTile * kTile + channel_at(token % kTile)];
  }
  LINATTN_DEVICE ColumnValues columns(int tile) const { return load_channels(x_ + tile * kTile); }

  LINATTN_DEVICE RowValues rows(int tile) const {
    const float* first = x_ + tile * kTile + channel_at(row_of(0));
    return {{first[0], first[channel_at(8)]}};
  }

  LINATTN_DEVICE void store(int tile, const RowValues& rows) {
    if (lane() % 4 < 2)
      (*this)[tile * kTile + row_of(2 * (lane() % 2))] = lane() % 2 == 0 ? rows.x[0] : rows.x[1];
  }

 private:
  float x_[kChunk];
};

// Rows are the tokens that read, and columns those that write.
enum Triangle : std::uint8_t {
  kScores,  // P
  // The system (I + L) r = X that a rule which erases solves. A tile on the diagonal is the inverse
  // of that tile of I + L, and the tile below is that of -L.
  kSolver,
  kSecondScores,  // RWKV-7's P_b
  kValueReads,    // and its A_k
};

// With format.h's names, w for a query's factor times the scale, and gamma and delta for the decays
// since the chunk's start and until its end, unless computed operands hold those already:
//
//                  forward              reverse
//   kScores        w P beta             w P
//   L              n^2 A beta           beta n^2 A
//   query_reads    w gamma              w gamma
//   key_reads      -n^2 gamma           -beta n^2 gamma
//   key_writes     beta delta           delta
//   value_scales   n                    beta n
//
// With raw operands the additive rule takes the forward column in both directions.
// With computed operands, `weights` has the scale instead of w, or the normaliser's weight. RWKV-7
// uses none of the scalars: its scale is in Q, P_k and P_b, and its L is -A_b.
template <class V>
struct Matrices {
  static constexpr int kTriangles = V::kKind == Kind::kDplr ? 4 : V::kErases ? 2 : 1;
  using Scalars = TokenScalars<V::kChunk>;

  StoredTile<V::kSweepMatrixTerms> triangles[kTriangles][V::kPairs];  // by pair_index()
  Scalars query_reads;
  Scalars key_reads;
  Scalars key_writes;
  Scalars value_scales;
  Scalars weights;
  std::uint32_t live_keys;  // a bit for each token that is there and not ignored
  bool has_remainders;      // of the span; only raw operands set it, and only if the sweep saves
};

// The scratch of store_inverse(). Its rows are padded against bank conflicts.
struct alignas(16) InversionScratch {
  float rows[kTile][kTile + 4];
};

// Stores (I + L)^-1, where the warp has left L below the scratch's diagonal. Each lane finds one
// row, by substitution in float32: a series in L would cancel badly when keys repeat. The warp must
// pass a barrier before it uses the scratch again.
template <int kTerms>
LINATTN_DEVICE void store_inverse(StoredTile<kTerms>& to, const InversionScratch& scratch,
                                  int own_lane = lane()) {
  __syncwarp();
  float row[kTile];
#pragma unroll
  for (int j = 0; j < kTile; ++j) row[j] = j == own_lane % kTile ? 1 : 0;
#pragma unroll
  for (int i = kTile - 1; i > 0; --i) {
#pragma unroll
    for (int first = 0; first < i; first += 4) {
      const ColumnValues four = *reinterpret_cast<const ColumnValues*>(&scratch.rows[i][first]);
#pragma unroll
      for (int j = first; j < lesser(first + 4, i); ++j) row[j] -= row[i] * four.x[j - first];
    }
  }
  to.store_half_rows(
      Floats::of([&](int e) { return own_lane < kTile ? row[e] : row[kPerLane + e]; }));
}

// The same for a tile in registers.
template <int kTerms>
LINATTN_DEVICE void store_inverse(StoredTile<kTerms>& to, const Floats& lower,
                                  InversionScratch& scratch) {
  struct alignas(8) Pair {
    float first, second;
  };
#pragma unroll
  for (int e = 0; e < kPerLane; e += 2)
    *reinterpret_cast<Pair*>(&scratch.rows[row_of(e)][column_of(e)]) = {lower[e], lower[e + 1]};
  store_inverse(to, scratch);
}

}  // namespace linattn::cuda::attention::gated
