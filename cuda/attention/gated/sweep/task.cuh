// What a block sweeps: some columns of one head's state, through pieces of sequences.
#pragma once

#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {

// Whether the sweep may be a step's. A quotient is swept only for gradients.
template <class V, Sweep kSweep>
inline constexpr bool kTakesPool = kSweep == Sweep::kForward && V::kKind != Kind::kQuotient;

// The part of one sequence that a block takes. It starts at the start of a span.
//
// A step with snapshots takes each such part as two pieces, which meet at the snapshot, or else at
// the part's end. The state stays in the block between them.
struct Piece : SequencePart {
  bool pauses = false;             // the first of two
  bool resumes = false;            // the second
  std::int64_t snapshot = kNoRow;  // the row of the pool that gets the state at the pause

  template <int kChunk>
  LINATTN_DEVICE int chunks() const {
    return static_cast<int>(ceil_div<std::int64_t>(tokens.size(), kChunk));
  }

  // The n-th chunk that the sweep meets. Those after the last are empty.
  template <int kChunk, Sweep kSweep>
  LINATTN_DEVICE Range chunk(int n) const {
    const int index = kSweep == Sweep::kForward ? n : chunks<kChunk>() - 1 - n;
    const std::int64_t begin = tokens.begin + std::int64_t{index} * kChunk;
    return {begin, index < 0 ? begin : clamped(tokens.end, begin, begin + kChunk)};
  }

  // The span that holds a token.
  template <int kSpan>
  LINATTN_DEVICE Span span_of(std::int64_t token) const {
    const std::int64_t begin = token - (token - whole.begin) % kSpan;
    return {{sequence, batch, whole, {begin, lesser(begin + kSpan, whole.end)}}};
  }
};

// A sweep's place in a piece, in fewer registers than Piece::chunk() takes.
template <class V, Sweep kSweep>
struct ChunkCursor {
  static constexpr bool kForward = kSweep == Sweep::kForward;
  static constexpr int kStep = kForward ? V::kChunk : -V::kChunk;

  int size;    // of the piece
  int offset;  // of the chunk's first token in it

  // The piece has tokens.
  LINATTN_DEVICE static ChunkCursor first_of(const Piece& piece) {
    const auto size = static_cast<int>(piece.tokens.size());
    return {size, kForward ? 0 : (size - 1) / V::kChunk * V::kChunk};
  }

  LINATTN_DEVICE ChunkCursor next(int count = 1) const { return {size, offset + count * kStep}; }
  LINATTN_DEVICE bool is_first() const { return kForward ? offset == 0 : offset - kStep >= size; }

  // It is 0 beyond the piece.
  LINATTN_DEVICE int tokens() const {
    return offset < 0 ? 0 : clamped(size - offset, 0, V::kChunk);
  }
  LINATTN_DEVICE LiveRows rows() const { return LiveRows::first(tokens()); }
};

// All tokens that the sweep takes of a sequence, which is numbered as in a Cut.
template <class V, Sweep kSweep>
LINATTN_DEVICE SequencePart whole_sequence(const SweepWork& work, std::int64_t n) {
  if (kTakesPool<V, kSweep> && work.problem.in_place) {
    const SweptSequence& swept = work.pool.swept[n];
    return {n, swept.batch, swept.tokens, swept.tokens};
  }
  const Range tokens = positions_of(work.problem, n);
  return {n, work.problem.offsets ? 0 : n, tokens, tokens};
}

// The same in all threads of a block. It lies in shared memory, to spare the loops' registers.
struct Task {
  int head;
  int first_tile;      // of the columns. The block that has tile 0 stores what all would.
  bool of_transition;  // the columns are P's, so all values are 0 and no query reads
  bool has_queries;    // or else the sweep only moves the state on
  bool has_snapshots;
  std::int64_t summary;  // the one that the block fills, or whose row holds its carry
  Cut begin;
  Cut end;

  // One or two of each sequence between its cuts.
  LINATTN_DEVICE int pieces() const {
    const int sequences =
        static_cast<int>(end.sequence - begin.sequence) + (end.offset > 0 ? 1 : 0);
    return has_snapshots ? 2 * sequences : sequences;
  }

  template <class V, Sweep kSweep>
  LINATTN_DEVICE Piece piece(const SweepWork& work, int index) const {
    const bool has_two = kTakesPool<V, kSweep> && has_snapshots;
    const std::int64_t n = begin.sequence + (has_two ? index / 2 : index);
    Piece piece{whole_sequence<V, kSweep>(work, n)};
    const Range whole = piece.whole;
    const auto at = [&](const Cut& cut) { return lesser(whole.begin + cut.offset, whole.end); };
    if (n == begin.sequence) piece.tokens.begin = at(begin);
    if (n == end.sequence) piece.tokens.end = at(end);
    if (!has_two) return piece;

    // A snapshot at a cut belongs to the block before it.
    Snapshot snapshot = work.pool.swept[n].snapshot;
    const bool has_begun = piece.opens(kSweep) || piece.tokens.begin < snapshot.token;
    if (!snapshot || !has_begun || snapshot.token > piece.tokens.end)
      snapshot = {kNoRow, piece.tokens.end};
    piece.pauses = index % 2 == 0;
    piece.resumes = !piece.pauses;
    piece.snapshot = snapshot.row;
    piece.tokens = piece.pauses ? Range{piece.tokens.begin, snapshot.token}
                                : Range{snapshot.token, piece.tokens.end};
    return piece;
  }

  // Where the preparing warps leave the piece's total log decay for each channel, or null.
  LINATTN_DEVICE float* total_log_decays(const SweepWork& work) const {
    const bool stores = work.summarises && !erases(work.problem) && first_tile == 0;
    return stores ? work.summaries.transitions.at<float>(0, head, summary) : nullptr;
  }
};

}  // namespace linattn::cuda::attention::gated
