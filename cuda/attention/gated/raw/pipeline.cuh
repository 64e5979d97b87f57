// The sweep's Pipeline (sweep/handover.cuh) for raw operands.
//
// All eight warps meet at one barrier for each chunk. Between barrier n and barrier n + 1:
//
//   chunk n + 2   its q and k start on their way into the ring, and its gates into registers
//   chunk n + 1   its gates are summed, into `gates`
//   chunk n       is prepared, into `matrices`
//   chunk n - 1   is swept
//
// So the ring has four slots and the other two have two. The chunks of successive pieces go on
// round them, which lets a piece's first copies start while the last piece is still being swept.
#pragma once

#include "cuda/attention/gated/raw/preparation.cuh"
#include "cuda/attention/gated/sweep/task.cuh"
#include "cuda/tiles/global_tiles.cuh"

namespace linattn::cuda::attention::gated {

template <class Base, int kKeyTiles, Sweep kSweep>
struct RawPipeline {
  // Four chunks of 32 tokens would not fit with wide heads.
  using V = SweepVariant<Base, kKeyTiles, kKeyTiles <= 8 ? 2 : 1>;

  struct Memory {
    RawTokens<V> ring[4];
    RawMatrices<V> matrices[2];
    ChunkGates<V> gates[2];
    InversionScratch scratch[V::kTiles];

    LINATTN_DEVICE static Memory& get() { return *reinterpret_cast<Memory*>(ptx::shared_memory()); }
  };

  static constexpr int kSharedBytes = sizeof(Memory);
  // Narrow bfloat16 heads fit half of the registers, but only without spills from sm_90 on.
  static constexpr int kBlocksPerMultiprocessor =
      kKeyTiles == 4 && V::kInputTerms == 1 && kComputeCapability >= 90 ? 2 : 1;

  LINATTN_DEVICE static void meet() { ptx::wait_at_barrier<1, 2 * kSweepingWarps * kWarp>(); }

  class Chunk {
   public:
    LINATTN_DEVICE explicit Chunk(unsigned turn)
        : tokens_(Memory::get().ring[turn % 4]), matrices_(Memory::get().matrices[turn % 2]) {}

    LINATTN_DEVICE const Matrices<V>& matrices() const { return matrices_; }
    LINATTN_DEVICE RowValues decay(int /*c*/) const { return RowValues::all(decay_); }

    template <Feature kFeature>
    LINATTN_DEVICE auto tile(int c, int i) const {
      return rows_of(kFeature).tile(i, c, Side::kRight);
    }
    template <Feature kFeature>
    LINATTN_DEVICE auto transposed_tile(int c, int i) const {
      return rows_of(kFeature).transposed_tile(i, c, Side::kRight);
    }

   private:
    LINATTN_DEVICE auto& rows_of(Feature feature) const {
      return feature == Feature::kQueries ? tokens_.queries : tokens_.keys;
    }

    RawTokens<V>& tokens_;
    const RawMatrices<V>& matrices_;
    const float decay_ = matrices_.decay;
  };

  class Receiver {
   public:
    LINATTN_DEVICE void open() const { meet(); }
    LINATTN_DEVICE Chunk next() {
      meet();
      return Chunk(turn_++);
    }
    LINATTN_DEVICE void close() const {}

   private:
    unsigned turn_ = 0;
  };

  class Preparer;
};

template <class Base, int kKeyTiles, Sweep kSweep>
class RawPipeline<Base, kKeyTiles, kSweep>::Preparer {
  static constexpr bool kForward = kSweep == Sweep::kForward;
  using Cursor = ChunkCursor<V, kSweep>;

  // Each thread copies the same 16 bytes of every kRowsAtOnce-th row.
  static constexpr int kVectors = 2 * kKeyTiles;
  static constexpr int kRowsAtOnce = kSweepingWarps * kWarp / kVectors;

 public:
  LINATTN_DEVICE Preparer(const SweepWork& work, const Task& task)
      : work_(work), problem_(work.problem), task_(task) {}

  LINATTN_DEVICE void prepare(const Piece& piece) {
    const int chunks = piece.chunks<V::kChunk>();
    if (chunks == 0) return;
    const TokenGateReader<V> gates(problem_, piece.batch, task_.head);
    const std::byte* const queries = first_vector(problem_.query, piece);
    const std::byte* const keys = first_vector(problem_.key, piece);
    std::uint8_t* const flags = remainder_flags(piece);
    if (!kForward && work_.reverse.tokens && task_.first_tile == 0) {
      saved_ = {
          own_row<SavedToken>(work_.reverse.tokens, piece.batch, task_.head, piece.tokens.begin),
          static_cast<int>(piece.tokens.size())};
    }
    const auto token = [&](Cursor chunk) { return piece.tokens.begin + chunk.offset + lane(); };
    const auto ignores = [&](Cursor chunk) {
      return lane() >= chunk.tokens() || problem_.mask.ignores(piece.batch, token(chunk));
    };

    Cursor ahead = Cursor::first_of(piece);  // chunk n + 2
    bool is_ignored = ignores(ahead);
    std::uint32_t live[3] = {};  // the keys of chunks n, n + 1 and n + 2
    PendingGates pending;
    float total_log2 = 0;
#pragma unroll 1
    for (int n = -2; n < chunks; ++n, ahead = ahead.next()) {
      if (n >= 0) wait_and_meet();
      live[0] = live[1];
      live[1] = live[2];
      live[2] = __ballot_sync(~0U, !is_ignored);
      is_ignored = ignores(ahead.next());
      const std::uint32_t live_queries =
          problem_.ignores_queries ? live[2] : __ballot_sync(~0U, lane() < ahead.tokens());
      if (n + 2 < chunks) {
        RawTokens<V>& slot = Memory::get().ring[(turn_ + n + 2) % 4];
        fetch(slot.keys, keys, problem_.key, ahead.offset, live[2]);
        if (has_queries_) fetch(slot.queries, queries, problem_.query, ahead.offset, live_queries);
      }
      ptx::commit_copies();
      if (role_ == gate_warp_) {
        if (n >= -1) {
          const TokenGates own = gates.read(pending, (live[1] >> lane() & 1) != 0);
          total_log2 += publish(own, turn_ + n + 1);
          if (!kForward && n + 1 < chunks) save(own, gates.rate(), ahead.next(-1).offset);
        }
        pending = gates.load(token(ahead), lane() < ahead.tokens());
      }
      if (n >= 0) prepare_chunk(flags, ahead.next(-2).offset, live[0], turn_ + n);
    }
    wait_and_meet();
    turn_ += chunks;
    if (float* totals = task_.total_log_decays(work_); totals != nullptr && role_ == gate_warp_) {
      for (int k = lane(); k < key_tiles(problem_.key_dim) * kTile; k += kWarp)
        totals[k] = total_log2 * (1 / kLog2E);
    }
  }

 private:
  // Waits for the copies of all chunks but the last that has started.
  LINATTN_DEVICE static void wait_and_meet() {
    ptx::wait_for_copies<1>();
    meet();
  }

  LINATTN_DEVICE static int first_row() { return thread_index() / kVectors % kRowsAtOnce; }
  LINATTN_DEVICE static int own_vector() { return thread_index() % kVectors; }

  LINATTN_DEVICE static std::int64_t stride_of(const Rows& rows) {
    return with_aligned_stride(rows).row_stride;
  }

  LINATTN_DEVICE const std::byte* first_vector(const Rows& rows, const Piece& piece) const {
    return rows.at(piece.batch, task_.head, piece.tokens.begin) + first_row() * stride_of(rows) +
           own_vector() * 16;
  }

  // Starts to copy the rows of a chunk whose bit is set. The others, and K's padding, become zeros.
  LINATTN_DEVICE void fetch(typename RawTokens<V>::Rows& to, const std::byte* first,
                            const Rows& rows, int offset, std::uint32_t present) const {
    present = own_vector() * kPerLane < problem_.key_dim ? present >> first_row() : 0;
    const std::byte* from = first + offset * stride_of(rows);
#pragma unroll
    for (int row = 0; row < V::kChunk; row += kRowsAtOnce, from += kRowsAtOnce * stride_of(rows))
      ptx::copy_async(&to.vector(first_row() + row, own_vector()), from, (present >> row & 1) != 0);
  }

  // Stores a chunk's gates, of which each lane has one token's. Returns their total log2 decay.
  LINATTN_DEVICE static float publish(const TokenGates& own, unsigned turn) {
    const float log2 = own.log2_decay();
    const LaneSums sums = LaneSums::of(log2);
    if (lane() < V::kChunk) {
      ChunkGates<V>& to = Memory::get().gates[turn % 2];
      to.log2_decays[lane()] = sums.before + log2;
      to.betas[lane()] = own.weight;
      if (!V::kErases) to.own[lane()] = own.own;
      if (!V::kErases) to.reads[lane()] = own.read;
    }
    return sums.total;
  }

  LINATTN_DEVICE void save(const TokenGates& own, float rate, unsigned offset) const {
    const StateSpace& space = problem_.state_space;
    SavedToken token{own.log_decay, own.weight, {1, own.read}};
    if (!V::kErases && space.own) token.factors[0] = own.own;
    if (!V::kErases && space.has_rate()) token = {own.log_decay, own.weight, {own.slope, rate}};
    saved_.from(static_cast<int>(offset)).store_gates(token, V::kChunk);
  }

  LINATTN_DEVICE void prepare_chunk(std::uint8_t* flags, unsigned offset, std::uint32_t live_keys,
                                    unsigned turn) {
    Memory& memory = Memory::get();
    RawMatrices<V>& to = memory.matrices[turn % 2];
    RawPreparation<V, kSweep> chunk(problem_, memory.ring[turn % 4], memory.gates[turn % 2], to,
                                    saved_.from(static_cast<int>(offset)));
    if constexpr (V::kErases) {
      if (role_ < V::kTiles) {
        std::uint8_t* const flag =
            role_ == 0 && flags != nullptr ? flags + offset / V::kSpan : nullptr;
        if (!kForward && flag != nullptr) has_remainders_ = *flag == 1;
        const Floats products = chunk.prepare_keys(role_, memory.scratch[role_]);
        // A span's first tile decides, since its checkpoint is saved before the rest is seen.
        if (kForward && flag != nullptr && offset % V::kSpan == 0) {
          has_remainders_ = have_repeats(products);
          if (task_.first_tile == 0 && lane() == 0) *flag = has_remainders_ ? 1 : 0;
        }
        if (role_ == 0 && lane() == 0) to.has_remainders = has_remainders_;
      }
      if (role_ >= 2) prepare_delta_pairs(chunk);
    } else {
      if (role_ < V::kTiles) chunk.prepare_keys(role_, memory.scratch[role_]);
      if (has_queries_ && (role_ == 0 || (role_ >= 2 && V::kTiles == 2)))
        chunk.prepare_pairs(false, role_ / 2, role_ % 2);
    }
    if (role_ == 1) chunk.prepare_writes(live_keys);
  }

  // The tiles of warps 2 and 3 under the delta rule.
  LINATTN_DEVICE void prepare_delta_pairs(RawPreparation<V, kSweep>& chunk) const {
    if constexpr (V::kTiles == 1) {
      if (has_queries_ && role_ == 2) chunk.prepare_pairs(false, 0, 0);
    } else if (is_compact_) {
      const int diagonal = role_ - 2;
#pragma unroll 1
      for (int n = 0; n < (has_queries_ ? 2 : 1 - diagonal); ++n)
        chunk.prepare_pairs(diagonal + n == 0, n == 0 ? 1 : diagonal, n == 0 ? 0 : diagonal);
    } else {
      if (role_ == 2) chunk.prepare_pairs(true, 1, 0);
      if (has_queries_ && role_ == 2) chunk.prepare_pairs(false, 0, 0);
      if (has_queries_ && role_ == 3) chunk.template prepare_pairs<2>(false, 1, 0);
    }
  }

  // Saved::has_remainders from the piece's first span on, or null if the launch has none.
  LINATTN_DEVICE std::uint8_t* remainder_flags(const Piece& piece) const {
    const Rows& flags = work_.forward.has_remainders;
    if (!V::kRemainders || !flags) return nullptr;
    const std::int64_t slot = piece.span_of<V::kSpan>(piece.tokens.begin).slot(V::kSpan);
    return own_row<std::uint8_t>(flags, piece.batch, task_.head, slot);
  }

  const SweepWork& work_;
  const Problem& problem_;
  const Task& task_;
  const int role_ = uniform_warp() - kSweepingWarps;
  const bool has_queries_ = task_.has_queries;
  // A wide sweep that saves, or takes float16, would outgrow a multiprocessor's 32 KB cache of
  // instructions. There warps 2 and 3 run one loop for their four tiles, and leave the gates to 0.
  const bool is_compact_ =
      V::kErases && kKeyTiles == 8 &&
      (V::kInputTerms == 2 || (kForward ? work_.forward : work_.reverse).states[0]);
  const int gate_warp_ = is_compact_ ? 0 : V::kErases ? 3 : 1;
  unsigned turn_ = 0;  // of the piece's first chunk
  bool has_remainders_ = false;
  SavedTokens saved_;
};

}  // namespace linattn::cuda::attention::gated
