// How the sweeps divide a call's tokens among blocks.
//
// All sequences, laid end to end, are cut into segments of about equal length, and a block takes
// one segment of one head. So packed batches are balanced without the host knowing their lengths.
// Only a sequence that crosses a cut needs the state there, its carry. Two launches find them:
//
//   summaries   For each stretch of tokens before a cut: the state U that it leaves if it starts
//               from zero, and its transition P. Under the additive rule P is the total decay.
//               Otherwise it is what the identity matrix becomes as a state if all values are 0.
//   chain       S = P S + U, from one stretch to the next.
#pragma once

#include "attention/rules.h"

namespace linattn::cuda::attention::gated {

// Whether a summary may leave out the tokens that have decayed; see sweep/horizon.cuh.
LINATTN_INLINE bool can_forget(const linattn::attention::Problem& problem) {
  using namespace linattn::attention;
  const bool has_decay = problem.log_decay || problem.state_space;
  return has_decay && !problem.decays_per_channel() &&
         (!erases(problem) || problem.feature_map == FeatureMap::kL2Norm);
}

// A place among all tokens. It is always at the start of a span. In a step, a block's Task counts
// only the sequences in PoolWork::swept.
struct Cut {
  std::int64_t sequence;
  std::int64_t offset;  // from the sequence's first token
};

struct Segments {
  std::int64_t count = 0;
  int stretches = 1;                // in each segment
  std::int64_t stretch_length = 0;  // 0 if each segment is a sequence, or in a step several
  int span = 1;                     // a power of two
  int block_tiles = 4;              // of 16 columns of the state, that a block sweeps: 4 or 2

  LINATTN_INLINE bool have_carries() const { return stretch_length != 0 && count > 1; }

  // The stretches before the last cut, or in reverse those after the first.
  LINATTN_INLINE std::int64_t summaries() const {
    return have_carries() ? (count - 1) * stretches : 0;
  }

  // The start of a stretch, or for the one after the last the end of all sequences.
  LINATTN_INLINE Cut cut(const Sequences& sequences, std::int64_t stretch) const {
    if (stretch_length == 0 || stretch == 0) return {stretch, 0};
    const Cut end{sequences.count, 0};
    if (stretch >= count * stretches) return end;
    const std::int64_t token = stretch * stretch_length;
    const std::int64_t sequence =
        sequences.offsets ? last_starting_by(sequences, token) : token / sequences.length;
    if (sequence >= sequences.count) return end;
    const std::int64_t begin =
        sequences.offsets ? sequences.offset(sequence) : sequence * sequences.length;
    return {sequence, greater<std::int64_t>(token - begin, 0) & -span};
  }

 private:
  LINATTN_INLINE static std::int64_t last_starting_by(const Sequences& sequences,
                                                      std::int64_t token) {
    std::int64_t low = 0;
    for (std::int64_t high = sequences.count; low < high;) {
      const std::int64_t middle = (low + high + 1) / 2;
      if (sequences.offset(middle) <= token) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// How a summary depends on the state before its stretch.
enum class Link : std::uint8_t {
  kUnused,     // no carry depends on the stretch
  kStarts,     // U is the whole state: the sequence starts here, or has forgotten all before
  kContinues,  // the state is P S + U
};

// Each is [1, heads, summaries, ...], in the order of the sweep. Tiles are a Floats for each lane.
struct Summaries {
  Rows states;       // U as [value tiles][key tiles]; the chain leaves the carries in their place
  Rows z;            // when normalising, z or dz beside U, for each padded channel
  Rows transitions;  // P as [key tiles][key tiles], or a total log decay for each padded channel
  Rows links;        // a Link
  // A byte, which is 1 where there is no carry. If a matrix P expands, P S and U could overflow or
  // cancel although the true state is small. So the block before such a cut sweeps on through it.
  Rows lacks_carry;
};

}  // namespace linattn::cuda::attention::gated
