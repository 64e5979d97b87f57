// The shared memory of the gradients' kernel, and what each of its threads stands for.
#pragma once

#include "cuda/attention/gated/variant.cuh"
#include "cuda/tiles/packs.cuh"
#include "cuda/tiles/shared_tiles.cuh"

namespace linattn::cuda::attention::gated::raw {

inline constexpr int kSpan = 64;
inline constexpr int kSpanTiles = kSpan / kTile;
inline constexpr int kGradientWarps = 8;
inline constexpr int kGradientThreads = kGradientWarps * kWarp;
inline constexpr int kQuarters = 4;

// A block takes kTilesInSlab tiles of key channels at a time, which are called a slab. One that
// takes a single head and a narrow slab needs so few registers that two share a multiprocessor.
template <DType kDType, Kind kKind, int kTilesInSlab, bool kSumsHeads>
struct GradientVariant : Variant<kDType, kKind, Operands::kRaw> {
  static_assert(Variant<kDType, kKind, Operands::kRaw>::kSpan == kSpan);
  static constexpr int kSlabTiles = kTilesInSlab;
  static constexpr bool kSums = kSumsHeads;
  static constexpr int kSlab = kSlabTiles * kTile;
  static constexpr int kOwnTiles = kSlabTiles / kQuarters;
  static constexpr int kBlocksPerMultiprocessor = kSums ? 1 : 2;
  static constexpr int kTriangles = kKind == Kind::kDelta ? 2 : 1;

  using Features = HalfChunk<kDType, ChunkShape<kSlab, kSpan>>;
  using Tiles = Floats[2][kOwnTiles];  // a warp's part of the span's tokens by the slab's channels
};

// A warp has two tiles of tokens, and a quarter of the slab's channels. Of the triangles it has the
// tiles in those rows and in that quarter of the columns. Each stage makes its own WarpPart, so
// that no addresses are kept in registers from one stage to the next.
template <class V>
struct WarpPart {
  int index = reread::warp() % kGradientWarps;
  int half = index / kQuarters;
  int quarter = (index ^ half * 3) % kQuarters;  // evens out the pairs among the four schedulers

  LINATTN_DEVICE int token_tile(int a) const { return half + 2 * a; }
  LINATTN_DEVICE int channel_tile(int c) const { return quarter * V::kOwnTiles + c; }
  LINATTN_DEVICE bool has_pairs(int a) const { return quarter <= token_tile(a); }

  // Gives each lane the sum along one of the warp's 32 rows, whose token is summed_row().
  LINATTN_DEVICE static float sum_rows(const RowValues (&shares)[2]) {
    return scatter_sums<1>({shares[0].x[0], shares[0].x[1], shares[1].x[0], shares[1].x[1]});
  }
  LINATTN_DEVICE int summed_row() const {
    const int own = reread::lane();
    return token_tile(own / 2 % 2) * kTile + own % 2 * 8 + own / 4;
  }
};

// Some of a head's work takes a single warp. These have time to spare for it.
inline constexpr int kLookingAheadWarp = 0;
inline constexpr int kFirstSkipWarp = 1;
inline constexpr int kGateWarp = 3;  // it has no pairs
inline constexpr int kSuccessorWarp = 4;

// While the values stream through, the warps of half 0 copy them and those of half 1 find dv. For
// both, a thread has the same vector of two rows in each piece.
struct OwnVectors {
  static constexpr int kRowStep = kSpan / 2;

  int thread = reread::thread_index() % (kGradientThreads / 2);

  LINATTN_DEVICE int row(int n) const { return thread / 4 + n * kRowStep; }
  LINATTN_DEVICE int vector() const { return thread % 4; }
};

// A barrier for the whole block, which its two halves may reach in different lines.
LINATTN_DEVICE void meet() { ptx::wait_at_barrier<1, kGradientThreads>(); }

// Which of a token's rows count. The others are taken to be zeros.
struct alignas(2) Presence {
  bool reads;   // its query and d(out)
  bool writes;  // its key and value
};

// What a block streams through shared memory.
enum Stream : std::uint8_t { kOutGrads, kResiduals, kWriteGrads, kStates, kStateGrads };
inline constexpr int kStreams = kStateGrads + 1;

inline constexpr int kPieceTiles = 2;
inline constexpr int kPieceColumns = kPieceTiles * kTile;

// A piece's columns of d(out), r or du. Vectors are permuted within a row against bank conflicts.
class PieceRows {
 public:
  template <DType kDType = DType::kBFloat16>
  LINATTN_DEVICE Halves<kDType>& own_vector(const OwnVectors& own, int n) {
    std::byte* first = bytes_ + offset(own.row(0), own.vector());
    return *reinterpret_cast<Halves<kDType>*>(first + n * OwnVectors::kRowStep * kRowBytes);
  }

  // Rows are tokens and columns are channels.
  LINATTN_DEVICE Split<1> tile(int tokens, int channels, Side side) const {
    Halves<DType::kBFloat16> loaded;
    ptx::load_matrices(loaded.pairs, quarter_row(tokens, channels, side == Side::kLeft));
    return {{side == Side::kLeft ? loaded : swap_middle(loaded)}};
  }

  LINATTN_DEVICE Split<1> transposed_tile(int tokens, int channels, Side side) const {
    Halves<DType::kBFloat16> loaded;
    ptx::load_matrices_transposed(loaded.pairs,
                                  quarter_row(tokens, channels, side == Side::kRight));
    return {{side == Side::kLeft ? loaded : swap_middle(loaded)}};
  }

 private:
  static constexpr int kRowBytes = 2 * kPieceColumns;

  LINATTN_DEVICE const void* quarter_row(int tokens, int channels, bool down_first) const {
    const int down = down_first ? lane() / 8 % 2 : lane() / 16;
    const int across = down_first ? lane() / 16 : lane() / 8 % 2;
    return bytes_ + tokens * kTile * kRowBytes +
           (offset(down * 8 + lane() % 8, across) ^ channels * 32);
  }
  LINATTN_DEVICE static int offset(int row, int vector) {
    return row * kRowBytes | (vector ^ row / 2 % 4) * 16;
  }

  alignas(16) std::byte bytes_[kSpan * kRowBytes];
};

// dP and dA, by pair_index().
template <class V>
using Triangles = StoredTile<V::kInputTerms>[V::kTriangles][pair_index(kSpanTiles, 0)];

// One bfloat16 term of each stream, for 32 value columns. Once all warps have used a head's last
// piece, its memory passes other things between them.
template <class V>
union Piece {
  struct {
    PieceRows rows[kStates];
    StoredTile<1> states[2][kPieceTiles][V::kSlabTiles];  // S^T and dS^T
  } streams;
  Triangles<V> triangles[V::kRemainders ? 2 : 1];
  Pack<float> dots[2][2][kSpan];  // for q and k, each quarter's share of x . dx and of x . x
};

// One head's gates. The sum of the log decays up to a token, to base 2, is high + low. The high
// parts are multiples of 2^-8, so their differences are exact, and the low parts stay small.
struct alignas(16) HeadGates {
  float high[kSpan];
  float low[kSpan];
  float betas[kSpan];
  float own[kSpan];                 // under the additive rule, the weights of a token's own pairs
  float reads[kSpan];               // and the factors of its output
  float slopes[kSpan];              // of Mamba-2's step size
  std::uint32_t decay_has_grad[2];  // a bit for each even token, and for each odd one
  float rate;                       // Mamba-2's A
  bool has_remainders;
};

// The warps' shares of one head's gradients of the gates; see gates.cuh.
struct alignas(16) GateShares {
  float reads[kQuarters][kSpan];
  float late_writes[kQuarters][kSpan];
  float writes[2][kSpan];
  float betas[kSpan];  // du . r, or under the additive rule the terms of a token's own pairs
  float states[kGradientWarps];
};

// The span's first row in one term of a stream, or null if that term is all zeros.
struct alignas(16) StreamRows {
  std::byte* first;
  std::int64_t stride;
};

// The first head of the block that will take this one's place on the multiprocessor.
struct Successor {
  StreamRows streams[2 * kStreams];
  StreamRows features[4];
  int tokens;  // 0 if there is no such block
};

template <class V>
struct GradientMemory {
  Piece<V> pieces[2];
  typename V::Features features[2];  // the slab of q, and of k

  // For q and for k. A row's factor is 1 / |x| under "l2norm", else 1, and 0 if the row is void:
  // absent, ignored, or so large that its norm has overflowed.
  float factors[2][kSpan];
  float first_dots[2][2][kSpan];  // x . dx and x . x over the first of two slabs
  bool has_void_rows;

  Presence presences[kSpan];
  SavedToken saved_tokens[kSpan];  // of the next head to be prepared
  GateShares shares;
  Span span;
  int first_head;
  int tokens;

  LINATTN_DEVICE static GradientMemory& get() {
    return *reinterpret_cast<GradientMemory*>(ptx::shared_memory());
  }

  // Of the block's n-th head. While one head is summed, the next one's gates are prepared, and the
  // streams of the one after that are located.
  LINATTN_DEVICE HeadGates& gates(unsigned n) { return head_gates[V::kSums ? n % 2 : 0]; }
  LINATTN_DEVICE StreamRows* streams(unsigned n) { return head_streams[V::kSums ? n % 4 : 0]; }

  HeadGates head_gates[2];
  StreamRows head_streams[4][2 * kStreams];  // by 2 stream + term
  StreamRows feature_rows[4];                // of q, k, dq and dk
  Successor successor;
};

}  // namespace linattn::cuda::attention::gated::raw
