// What a block sweeps: some columns of one head's state, through pieces of sequences.
#pragma once

#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {

// The part of one sequence that a block takes. It starts at the start of a span, and is empty only
// if the sequence is.
struct Piece : SequencePart {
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

// The same in all threads of a block. It lies in shared memory, to spare the loops' registers.
struct Task {
  int head;
  int first_tile;        // of the columns. The block that has tile 0 stores what all would.
  bool of_transition;    // the columns are P's, so all values are 0 and no query reads
  bool has_queries;      // or else the sweep only moves the state on
  std::int64_t summary;  // the one that the block fills, or whose row holds its carry
  Cut begin;
  Cut end;

  // One of each sequence between its cuts.
  LINATTN_DEVICE int pieces() const {
    return static_cast<int>(end.sequence - begin.sequence) + (end.offset > 0 ? 1 : 0);
  }

  LINATTN_DEVICE Piece piece(const Problem& problem, int index) const {
    const std::int64_t n = begin.sequence + index;
    const Range whole = Segments::tokens_of(problem.key_sequences(), n);
    const auto at = [&](const Cut& cut) { return lesser(whole.begin + cut.offset, whole.end); };
    const Range tokens{n == begin.sequence ? at(begin) : whole.begin,
                       n == end.sequence ? at(end) : whole.end};
    return {{n, problem.offsets ? 0 : n, whole, tokens}};
  }

  // Where the preparing warps leave the piece's total log decay for each channel, or null.
  LINATTN_DEVICE float* total_log_decays(const SweepWork& work) const {
    const bool stores = work.summarises && !erases(work.problem) && first_tile == 0;
    return stores ? work.summaries.transitions.at<float>(0, head, summary) : nullptr;
  }
};

}  // namespace linattn::cuda::attention::gated
