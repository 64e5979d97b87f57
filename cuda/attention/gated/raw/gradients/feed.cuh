// Streams d(out), r, du, S and dS through shared memory, piece by piece and head after head.
//
// Each product takes one operand from d(out), du or dS, and the other from r or S. Where those have
// two terms, a piece comes in three rounds: with all first terms, with the second terms of the
// former, and with the second terms of the latter.
#pragma once

#include "cuda/attention/gated/raw/gradients/memory.cuh"

namespace linattn::cuda::attention::gated::raw {

// What one block takes. The span is empty if its slot is.
struct BlockShare {
  Span span;
  int first_head;
};

// The kernel's argument: a Work, with the choices that are the same for all blocks made.
struct GradientWork {
  Problem problem;
  Rows streams[2 * kStreams];  // by 2 stream + term
  Rows features[4];            // q, k, dq and dk
  Rows gate_grads[3];  // of the log decay or A, of beta or dt, and of own weights or divisors
  Rows has_remainders;
  Rows tokens;
  float scale;
  int slots;   // of spans, in a row of the batch
  int groups;  // of heads
  int pieces;  // at least 2 in a group of several heads, so that a barrier falls within each
  int key_tiles;
  unsigned blocks = 0;
  unsigned resident_blocks = 0;  // that run at once

  explicit GradientWork(const Work& work)
      : problem(work.problem),
        features{problem.query, problem.key, problem.grad.query, problem.grad.key},
        gate_grads{
            problem.state_space.has_rate() ? problem.grad.state_space.rate : problem.grad.log_decay,
            problem.state_space ? problem.grad.state_space.dt : DeltaRule::beta_grads(problem),
            problem.state_space.own ? problem.grad.state_space.own
                                    : problem.grad.state_space.divisor},
        has_remainders(work.forward.has_remainders),
        tokens(work.reverse.tokens),
        scale(static_cast<float>(problem.scale)),
        slots(static_cast<int>(Span::slots_in_row(problem, kSpan))),
        groups(problem.heads / problem.grad.key.sharing),
        pieces(greater(ceil_div(problem.value_dim, kPieceColumns),
                       problem.grad.key.sharing > 1 ? 2 : 1)),
        key_tiles(gated::key_tiles(problem.key_dim)) {
    for (int term = 0; term < 2; ++term) {
      // Both terms of a float16 come from the same bits.
      const bool has_inputs = term == 0 || problem.dtype == DType::kFloat16;
      streams[2 * kOutGrads + term] = has_inputs ? problem.grad.out : Rows{};
      streams[2 * kResiduals + term] = erases(problem) ? work.forward.values[term] : problem.value;
      streams[2 * kWriteGrads + term] = work.reverse.values[term];
      streams[2 * kStates + term] = work.forward.states[term];
      streams[2 * kStateGrads + term] = work.reverse.states[term];
    }
  }

  template <class V>
  LINATTN_INLINE int heads_in_group() const {
    return V::kSums ? problem.grad.key.sharing : 1;
  }
  template <class V>
  LINATTN_INLINE BlockShare share_of(unsigned block) const {
    const unsigned slot = block / groups;
    return {Span::in_slot(problem, kSpan, slot / slots, slot % slots),
            static_cast<int>(block % groups) * heads_in_group<V>()};
  }
};

// A tensor of one row may have any stride, but cp.async needs aligned addresses for all rows.
LINATTN_DEVICE std::int64_t aligned_stride(const Rows& rows) { return rows.row_stride & -16; }

// One piece of one head, in one round.
struct Step {
  int piece;
  int round;
  int slot;  // in GradientMemory::pieces
  int head;  // among the block's

  LINATTN_DEVICE int term_of(Stream stream) const {
    return round == (stream == kResiduals || stream == kStates ? 2 : 1) ? 1 : 0;
  }
  LINATTN_DEVICE int own_column(const OwnVectors& own) const {
    return piece * kPieceColumns + own.vector() * kPerLane;
  }
};

// The whole block calls each member that is not static.
template <class V>
class Feed {
  using Memory = GradientMemory<V>;

 public:
  // By one warp: finds the streams' rows for a span of one head.
  LINATTN_DEVICE static void locate(const GradientWork& work, const Span& span, int head,
                                    StreamRows* to) {
    const int index = reread::lane();
    if (index >= 2 * kStreams) return;
    const std::int64_t state = span.checkpoint(work.problem, kSpan, Sweep::kForward);
    const std::int64_t state_grad = span.checkpoint(work.problem, kSpan, Sweep::kReverse);
    const std::int64_t row = index / 2 == kStates       ? state
                             : index / 2 == kStateGrads ? state_grad
                                                        : span.tokens.begin;
    const Rows rows = work.streams[index];
    std::byte* const first = rows.at(span.batch, head, row);
    to[index] = {rows && row >= 0 ? first : nullptr, aligned_stride(rows)};
  }

  // By one warp: the same for a later head, from the rows of the head before it.
  LINATTN_DEVICE static void locate_next(const GradientWork& work, int head) {
    Memory& memory = Memory::get();
    const int index = reread::lane();
    if (index >= 2 * kStreams || head >= work.heads_in_group<V>()) return;
    const Rows& rows = work.streams[index];
    StreamRows next = memory.streams(head - 1)[index];
    const bool is_shared = static_cast<unsigned>(memory.first_head + head) % rows.sharing != 0;
    if (next.first != nullptr && !is_shared) next.first += rows.head_stride;
    memory.streams(head)[index] = next;
  }

  // One of this thread's vectors of a stream that has a row for each token.
  LINATTN_DEVICE static std::byte* own_vector(const StreamRows& rows, const Step& step,
                                              const OwnVectors& own, int n) {
    std::byte* first = rows.first + own.row(0) * rows.stride + 2U * step.own_column(own);
    return first + n * OwnVectors::kRowStep * rows.stride;
  }

  // Starts to fetch the first piece. The first head must have been located.
  LINATTN_DEVICE Feed(const GradientWork& work, int slab)
      : work_(work), first_tile_(slab * V::kSlabTiles) {
    if (WarpPart<V>().half == 0) fetch();
  }

  // Waits for the next piece, and starts to fetch the one after it. It is a barrier.
  LINATTN_DEVICE void next(int half) {
    present_ = coming_;
    ptx::wait_for_copies<0>();
    meet();
    coming_ = after(present_);
    if (half == 0 && coming_.head < work_.heads_in_group<V>()) fetch();
  }

  LINATTN_DEVICE Piece<V>& piece() const { return Memory::get().pieces[present_.slot]; }
  // Where the next piece goes, if there is one.
  LINATTN_DEVICE Piece<V>& spare() const { return Memory::get().pieces[coming_.slot]; }

  LINATTN_DEVICE const Step& step() const { return present_; }
  LINATTN_DEVICE bool ends_head() const { return coming_.head != present_.head; }
  LINATTN_DEVICE bool is_last_round() const { return rounds() == 1 || present_.round == 2; }

 private:
  LINATTN_DEVICE int rounds() const {
    if (V::kRemainders) return Memory::get().gates(present_.head).has_remainders ? 3 : 1;
    return V::kStateTerms == 2 ? 3 : 1;
  }

  // Remainders come after all pieces, so that a head's first piece does not wait for its flag.
  LINATTN_DEVICE Step after(Step step) const {
    const bool ends_pieces = step.piece + 1 == work_.pieces;
    const bool ends_rounds = is_last_round();
    if (V::kRemainders || ends_rounds) step.piece = ends_pieces ? 0 : step.piece + 1;
    if (!V::kRemainders || ends_pieces) step.round = ends_rounds ? 0 : step.round + 1;
    if (ends_pieces && ends_rounds) ++step.head;
    step.slot ^= 1;
    return step;
  }

  // All addresses come first, since each read of shared memory would hold up the copies after it.
  LINATTN_DEVICE void fetch() const {
    const StreamRows* all = Memory::get().streams(coming_.head);
    const OwnVectors own;
    const Presence* const all_present = Memory::get().presences;
    const Presence present[2] = {all_present[own.row(0)], all_present[own.row(1)]};
    StreamRows from[kStreams];
#pragma unroll
    for (int n = 0; n < kStreams; ++n)
      from[n] = all[2 * n + coming_.term_of(static_cast<Stream>(n))];

    auto& to = spare().streams;
    const bool has_column = coming_.own_column(own) < work_.problem.value_dim;
    const bool has_out_grads = !V::kRemainders || coming_.term_of(kOutGrads) == 0;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const auto copy = [&](Stream stream, bool counts) {
        ptx::copy_async(&to.rows[stream].own_vector(own, n),
                        own_vector(from[stream], coming_, own, n), has_column && counts);
      };
      copy(kOutGrads, present[n].reads && has_out_grads);
      copy(kResiduals, present[n].writes);
      if (V::kErases) copy(kWriteGrads, present[n].writes);
    }
    copy_states(to.states[0], from[kStates].first, own.thread);
    copy_states(to.states[1], from[kStateGrads].first, own.thread);
    ptx::commit_copies();
  }

  // A warp copies whole tiles, and puts their rows in the order of the value channels.
  LINATTN_DEVICE void copy_states(StoredTile<1> (&to)[kPieceTiles][V::kSlabTiles],
                                  const std::byte* from, int thread) const {
    constexpr int kTileBytes = sizeof(StoredTile<1>);
    const int place = (thread & ~14) | (thread & 12) / 2 | (thread & 2) * 4;  // undoes channel_at()
    const int columns = from != nullptr ? work_.problem.value_dim : 0;
#pragma unroll
    for (int v = 0; v < kPieceTiles; ++v) {
      const int value_tile = coming_.piece * kPieceTiles + v;
      const unsigned vector = (value_tile * work_.key_tiles + first_tile_) * kWarp + place;
#pragma unroll
      for (int c = 0; c < V::kSlabTiles; c += kQuarters) {
        const bool exists =
            value_tile * kTile < columns && (c == 0 || first_tile_ + c < work_.key_tiles);
        ptx::copy_async(reinterpret_cast<std::byte*>(&to[v][c]) + 16 * thread,
                        from + std::size_t{16} * vector + c * kTileBytes, exists);
      }
    }
  }

  const GradientWork& work_;
  int first_tile_;
  Step present_ = {};
  Step coming_ = {};
};

}  // namespace linattn::cuda::attention::gated::raw
