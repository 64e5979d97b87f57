// A Format as types, and the parts of a chunk's record.
#pragma once

#include "cuda/attention/staged/work.h"
#include "cuda/tiles/row_tiles.cuh"

namespace linattn::cuda::attention::staged {

inline constexpr int kBlockThreads = kBlockWarps * kWarp;

// A number for each token. Q and K are kept without "l2norm"'s factor, since a rounded unit vector
// may be longer than 1, and at beta = 2 the state would then grow without bound.
template <int kChunk>
struct alignas(16) Scalars {
  float weight[kChunk];  // of the output; see attention/normalizer.h
  float bias[kChunk];
  float betas[kChunk];  // 1 without the delta rule
  float query_norm[kChunk];
  float key_norm[kChunk];
  // The norm, times any decay per token: since the chunk's start, and until its end.
  float query_reads[kChunk];
  float key_reads[kChunk];
  float key_writes[kChunk];
  // See token_decay.cuh.
  float log_high[kChunk];
  float log_low[kChunk];
  float gate_has_grad[kChunk];  // 1, or 0 for a gate that is ignored or underflows

  LiveRows keys[8];    // those that are not ignored, indexed by lane / 4
  float collinearity;  // of the keys (delta.cuh), or 0 if the records have no room for remainders
  std::byte padding[92];  // so that the tiles after it start on whole lines of the cache

  LINATTN_DEVICE bool has_remainders() const { return collinearity > 0.9F; }  // see Format
};

template <DType kHalfType, Kind kRuleKind, bool kDecaysPerChannel>
struct Variant {
  static constexpr Format kFormat{kHalfType, kRuleKind, kDecaysPerChannel};
  static constexpr DType kDType = kHalfType;
  static constexpr bool kPerChannel = kDecaysPerChannel;
  static constexpr bool kErases = kFormat.erases();
  static constexpr int kWrites = kFormat.writes();
  static constexpr bool kQuotient = kRuleKind == Kind::kQuotient;
  static constexpr bool kRemainders = kFormat.has_remainders();
  static constexpr int kTiles = kFormat.token_tiles();
  static constexpr int kChunk = kFormat.chunk();
  static constexpr int kPairs = kFormat.pairs();
  static constexpr int kInputTerms = kFormat.input_terms();
  static constexpr int kMatrixTerms = kFormat.matrix_terms();
  static constexpr int kValueTerms = kFormat.value_terms();
  static constexpr int kKeyTerms = kFormat.key_terms();
  static constexpr int kWriteTerms = kFormat.write_terms();
  static constexpr int kStateTerms = kFormat.state_terms();

  using Half = Halves<kDType>;
  using Tensor = RowTiles<kDType, kTiles>;
  using Tiles = Floats[kTiles];
  using TokenScalars = Scalars<kChunk>;

  template <class Visit>
  LINATTN_DEVICE static void for_each_tile(Visit visit) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) visit(i);
  }

  // Of one tile of channels; rows are tokens.
  using Queries = StoredTile<kInputTerms>[kTiles];
  using Keys = StoredTile<kKeyTerms>[kTiles];

  // Lower triangles, by pair_index().
  using Triangle = StoredTile<kMatrixTerms>[kPairs];
  static constexpr int kScores = 0;       // P
  static constexpr int kCorrections = 1;  // M
  static constexpr int kTriangles = kFormat.triangles();

  struct Matrices {
    TokenScalars scalars;
    Triangle triangles[kTriangles];
  };

  // Of one tile of values, which are the rows of these and of the states.
  struct ValueOperands {
    StoredTile<kInputTerms> given[kWrites][kTiles];           // d(out), and with two writes V
    StoredTile<kValueTerms> writes[kErases ? 2 : 1][kTiles];  // V, or r and du
  };
  struct StateOperands {
    StoredTile<kStateTerms> tiles[2][kBlockWarps];  // by Sweep: S and dS
  };

  static_assert(sizeof(Matrices) == kFormat.matrices_bytes());
  static_assert(sizeof(ValueOperands) == kFormat.value_operands_bytes());
};

template <class Part>
LINATTN_DEVICE Part* part_at(std::byte* record, int offset) {
  return reinterpret_cast<Part*>(record + offset);
}

// Up to a chunk of a sequence's keys or queries.
struct Tokens {
  std::int64_t first;
  int count;

  // There are none before the first chunk or after the last.
  LINATTN_DEVICE static Tokens nth(Range all, std::int64_t n, int chunk) {
    const std::int64_t first = all.begin + n * chunk;
    return {first, n < 0 ? 0 : static_cast<int>(clamped<std::int64_t>(all.end - first, 0, chunk))};
  }

  LINATTN_DEVICE LiveRows rows() const { return LiveRows::first(count); }
};

// Of q, k, v, the output or their gradients, whose alignment backend.h promises.
template <class V>
LINATTN_DEVICE typename V::Tensor tensor_at(const Rows& rows, std::byte* first, int width) {
  return {rows, first, width, width % 8 == 0};
}

// The chunk of a block, in the kernels that have one for each. Heads are neighbours, as they often
// are in memory.
struct Chunk {
  std::int64_t batch;
  int head;
  Tokens keys;
  Tokens queries;
  std::byte* record;  // null if the slot is empty

  LINATTN_DEVICE static Chunk of_block(const Work& work, int chunk) {
    const auto heads = static_cast<unsigned>(work.problem.heads);
    const auto slots = static_cast<unsigned>(work.slots.size());
    const auto head = static_cast<int>(blockIdx.x % heads);
    const std::int64_t slot = work.slots.begin + blockIdx.x / heads % slots;
    const std::int64_t batch = work.rows.begin + blockIdx.x / heads / slots;
    const Timeline line = Timeline::around(work.problem, chunk, batch, slot);
    const bool is_used = line.slots.begin <= slot && slot < line.slots.end;
    return {batch, head, Tokens::nth(line.keys, slot - line.slots.begin, chunk),
            Tokens::nth(line.queries, slot - line.first_query_slot, chunk),
            is_used ? work.record(batch, head, slot) : nullptr};
  }

  LINATTN_DEVICE std::byte* first_row(const Rows& rows, const Tokens& tokens) const {
    return rows.at(batch, head, tokens.first);
  }

  template <int kTiles>
  LINATTN_DEVICE LiveRows live_keys(const Mask& mask) const {
    LiveRows live = keys.rows();
    if (mask.data == nullptr) return live;
#pragma unroll
    for (int n = 0; n < 2 * kTiles; ++n) {
      const int row = 8 * n + lane() / 4;
      if (row < keys.count && mask.ignores(batch, keys.first + row)) live.bits &= ~(1U << n);
    }
    return live;
  }
};

}  // namespace linattn::cuda::attention::staged
