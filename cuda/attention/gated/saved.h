// What a sweep saves for the backward pass, and where in a head's bytes each part lies.
#pragma once

#include "base/segments.h"
#include "cuda/attention/gated/format.h"

namespace linattn::cuda::attention::gated {

// Some consecutive tokens of one sequence.
struct SequencePart {
  std::int64_t sequence;  // the row of the states
  std::int64_t batch;     // the row of the tokens
  Range whole;            // the sequence's tokens
  Range tokens;

  // Whether a sweep meets the sequence's first token here, and its last.
  LINATTN_INLINE bool opens(Sweep sweep) const {
    return sweep == Sweep::kForward ? tokens.begin == whole.begin : tokens.end == whole.end;
  }
  LINATTN_INLINE bool closes(Sweep sweep) const {
    return sweep == Sweep::kForward ? tokens.end == whole.end : tokens.begin == whole.begin;
  }
};

// A sequence's tokens are divided into spans, from its first token on. Each has a slot in its row
// of the batch; with packed sequences some slots are empty.
struct Span : SequencePart {
  static std::int64_t slots_in_row(const Problem& problem, int span) {
    return problem.offsets ? problem.sequences + problem.key_length / span
                           : ceil_div<std::int64_t>(problem.key_length, span);
  }

  LINATTN_INLINE static Span in_slot(const Problem& problem, int span, std::int64_t batch,
                                     std::int64_t slot) {
    const Range row{0, problem.key_length};
    if (!problem.offsets) return {{batch, batch, row, row.slice(slot, span)}};
    const std::int64_t sequence = linattn::Split{span}.packed_owner(problem.key_sequences(), slot);
    const Range whole = problem.key_sequences().packed_tokens(sequence);
    const std::int64_t index = slot - sequence - whole.begin / span;
    return {{sequence, 0, whole, index < 0 ? Range{} : whole.slice(index, span)}};
  }

  LINATTN_INLINE std::int64_t slot(int span) const {
    return sequence - batch + tokens.begin / span;
  }

  // The row of Saved::states that holds the state which a sweep brings to this span, or -1 if that
  // state is empty. The rows of the boundaries between spans come first, then those of any states
  // that the caller gave.
  LINATTN_INLINE std::int64_t checkpoint(const Problem& problem, int span, Sweep sweep) const {
    const bool forward = sweep == Sweep::kForward;
    if (!opens(sweep)) return boundary_row(forward ? tokens.begin : tokens.end, span);
    const StateRows& given = forward ? problem.initial : problem.grad.final;
    return given.kv || given.z ? (problem.key_length - 1) / span + sequence - batch : -1;
  }

  // No two boundaries between spans share a row, since each has a whole span before it.
  LINATTN_INLINE static std::int64_t boundary_row(std::int64_t token, int span) {
    return token / span - 1;
  }
};

// The numbers that a sweep has worked out for a token. The first two are its TokenGates.
struct alignas(16) SavedToken {
  float log_decay;
  float weight;
  // Under "l2norm" 1 / |q| and 1 / |k|, for Mamba-2 the step size's slope and A, and else the own
  // weight and the divisor's inverse, each 1 if the call has none.
  float factors[2];
};

// All are [B, heads, rows, ...], and the arrays have an entry for each bfloat16 term.
struct Saved {
  // S before each span, or dS after it. A row is a StoredTile<1>[value tiles][key tiles] of the
  // state's transpose: a tile's row i is value channel_at(i) of its 16, and its column j is key
  // channel j.
  Rows states[3];
  // z or dz beside them, for a quotient: the padded key channels, in float32.
  Rows z;
  // For each token r, or in reverse du, with room for the padded values. Under the additive rule r
  // is V, so this is absent, or else holds Mamba-2's output before z gates it.
  Rows values[2];
  // A byte for each slot, which is 1 if the span has remainders. Both sweeps share the forward
  // one's. If it is absent, all spans have every term that is there.
  Rows has_remainders;
  // A SavedToken for each token: in reverse, with raw operands.
  Rows tokens;
  // Forward, if Format::saves_triangles(): a SavedSums for each chunk of 16 tokens. Chunks have
  // slots as spans do.
  Rows sums;
};

inline constexpr int kSavedSumsBytes = 2560;

// What a Saved holds.
struct SavedTerms {
  int states = 0;
  int values = 0;
  int first_values = 0;  // 1 if the first term lies in dv's place
  bool has_z = false;
  bool has_flags = false;
  bool has_tokens = false;
  bool has_sums = false;
};

// Calls visit(part, rows, bytes in a row) for each part of one head's Saved. `part` maps a Saved to
// that member. `sequences` are those of one row of the batch, and Int may be a symbolic integer.
template <class Int, class Visit>
void for_each_part(const SavedTerms& terms, int span, int key_dim, int value_dim, const Int& length,
                   const Int& sequences, bool is_given_state, Visit visit) {
  const Int boundaries = (length + (span - 1)) / span - 1;
  const Int checkpoints = is_given_state ? boundaries + sequences : boundaries;
  for (int n = 0; n < terms.states; ++n) {
    visit([n](Saved& of) -> Rows& { return of.states[n]; }, checkpoints,
          value_tiles(value_dim) * key_tiles(key_dim) * 512);
  }
  if (terms.has_z)
    visit([](Saved& of) -> Rows& { return of.z; }, checkpoints, key_tiles(key_dim) * 64);
  for (int n = terms.first_values; n < terms.values; ++n)
    visit([n](Saved& of) -> Rows& { return of.values[n]; }, length, value_tiles(value_dim) * 32);
  if (terms.has_flags) {
    const Int slots = (sequences + length / span + 127) / 128 * 128;
    visit([](Saved& of) -> Rows& { return of.has_remainders; }, slots, 1);
  }
  if (terms.has_tokens) {
    visit([](Saved& of) -> Rows& { return of.tokens; }, (length + 7) / 8 * 8,
          int{sizeof(SavedToken)});
  }
  if (terms.has_sums)
    visit([](Saved& of) -> Rows& { return of.sums; }, sequences + length / 16, kSavedSumsBytes);
}

// What a sweep of this call saves. Like format_of(), it reads no length.
inline SavedTerms saved_terms(const Problem& problem, Sweep sweep) {
  const Format format = format_of(problem);
  const bool forward = sweep == Sweep::kForward;
  const bool remainders = format.has_remainders() &&
                          (format.is_raw() || (problem.log_decay && !problem.decays_per_channel()));
  const bool has_values = format.erases() || (forward && problem.state_space.gate);
  const int values = remainders ? 2 : format.saved_value_terms();
  const bool fits_dv = !forward && format.is_raw() && format.dtype == DType::kBFloat16;
  return {.states = remainders ? 2 : format.state_terms(),
          .values = has_values ? values : 0,
          .first_values = has_values && fits_dv ? 1 : 0,
          .has_z = format.kind == Kind::kQuotient,
          .has_flags = remainders && format.is_raw() && forward,
          .has_tokens = format.is_raw() && !forward,
          .has_sums = format.saves_triangles() && forward};
}

// Whether a forward call can fill Problem::saved. The others' backward passes sweep forward again.
inline bool can_save(const Problem& problem) { return problem.causal && !problem.normalize; }

// The bytes of Problem::saved for each head of each row. `length` is at least 1.
template <class Int>
Int saved_bytes(const Problem& problem, const Int& length, const Int& sequences_in_row,
                bool is_given_state) {
  Int bytes = 0;
  for_each_part(saved_terms(problem, Sweep::kForward), format_of(problem).span(), problem.key_dim,
                problem.value_dim, length, sequences_in_row, is_given_state,
                [&](auto /*part*/, const Int& rows, int row_bytes) { bytes += rows * row_bytes; });
  return bytes;
}

}  // namespace linattn::cuda::attention::gated
