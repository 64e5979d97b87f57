#include "cuda/attention/gated/plan.h"

#include <numeric>

namespace linattn::cuda::attention::gated {
namespace {

// Estimates times, in units of a block's time for one token. The host does not know the gates, so
// it expects that nothing is forgotten, and takes all packed sequences to be equally long. In a
// step it expects one prompt instead, since the other sequences are usually stepped.
class Estimate {
  static constexpr double kLaunch = 150;
  static constexpr double kChainStep = 40;

 public:
  Estimate(const Problem& problem, const Device& device)
      : problem_(problem),
        multiprocessors_(device.multiprocessors),
        sequences_(problem.in_place && problem.offsets ? 1 : problem.sequences),
        tokens_(problem.batch * problem.key_length),
        state_blocks_(std::int64_t{problem.heads} * ceil_div(problem.value_dim, kBlockColumns)),
        transition_blocks_(erases(problem) ? std::int64_t{problem.heads} *
                                                 ceil_div(problem.key_dim, kBlockColumns)
                                           : 0) {}

  // The most segments that this many waves of blocks hold.
  std::int64_t segments_in(int waves) const { return waves * multiprocessors_ / state_blocks_; }

  // With a segment for each sequence. One packed sequence may well have half of all tokens.
  double unsplit() const {
    const double usual = waves(sequences_ * state_blocks_) * usual_length();
    return problem_.offsets ? greater(usual, static_cast<double>(tokens_) / 2) : usual;
  }

  double split(const Segments& segments) const {
    const auto stretch = static_cast<double>(segments.stretch_length);
    const double sweep = waves(segments.count * state_blocks_) * stretch * segments.stretches;
    if (segments.count == 1) return sweep;
    // Cuts between the rows of a batch need no carry, and a sequence's first stretch no transition.
    const bool cuts_at_rows = !problem_.offsets && segments.count % problem_.batch == 0;
    const std::int64_t cuts = segments.count - (cuts_at_rows ? problem_.batch : 1);
    const double length = lesser(stretch, usual_length());
    const std::int64_t used = cuts * (usual_length() > stretch ? segments.stretches : 1);
    const std::int64_t continuing = used - lesser(cuts, sequences_);
    const double summaries =
        waves(used * state_blocks_ + continuing * transition_blocks_) * summary_share() * length;
    return sweep + summaries + 2 * kLaunch + kChainStep * static_cast<double>(segments.summaries());
  }

 private:
  double waves(std::int64_t blocks) const {
    return static_cast<double>(ceil_div(blocks, multiprocessors_));
  }
  // Of a token's time, which a summary takes without the queries.
  double summary_share() const { return format_of(problem_).is_raw() ? 0.75 : 0.9; }
  double usual_length() const {
    return static_cast<double>(tokens_) / static_cast<double>(sequences_);
  }

  const Problem& problem_;
  const std::int64_t multiprocessors_;
  const std::int64_t sequences_;
  const std::int64_t tokens_;
  const std::int64_t state_blocks_;  // of all heads, for one segment
  const std::int64_t transition_blocks_;
};

}  // namespace

Segments plan_segments(const Problem& problem, const Device& device) {
  constexpr int kMostWaves = 4;
  const int span = format_of(problem).span();
  Segments best{.count = problem.sequences, .span = span};

  const Estimate estimate(problem, device);
  const std::int64_t tokens = problem.batch * problem.key_length;
  // A block for each sequence of a packed step would mostly find nothing to do.
  if (problem.in_place && problem.offsets)
    best.count = clamped<std::int64_t>(estimate.segments_in(kMostWaves), 1, problem.sequences);

  double least = estimate.unsplit();
  const auto consider = [&](std::int64_t count) {
    if (problem.is_invariant && !problem.backward) return;
    for (const int stretches : {1, 2}) {
      if (count == 0 || tokens < count * stretches * span) return;
      const Segments segments{count, stretches, ceil_div(tokens, count * stretches), span};
      // A finer plan takes more workspace, so it must be clearly faster.
      if (const double time = estimate.split(segments); time < 0.97 * least) {
        best = segments;
        least = time;
      }
    }
  };
  // With very few heads, the chain makes a full wave of segments slower than half of one.
  for (const int share : {8, 4, 2}) consider(estimate.segments_in(1) / share);
  for (int waves = 1; waves <= kMostWaves; ++waves) consider(estimate.segments_in(waves));

  // In most models only a few heads remember a whole stretch, and their summaries take longest. So
  // stretches are halved while that costs little even if all heads remember. A transition doubles
  // a summary's memory.
  const int most_stretches = erases(problem) ? 2 : 4;
  while (best.have_carries() && can_forget(problem) && best.stretches < most_stretches) {
    const int stretches = 2 * best.stretches;
    const Segments finer{best.count, stretches, ceil_div(tokens, best.count * stretches), span};
    if (finer.stretch_length < span || estimate.split(finer) > 1.05 * least) break;
    best = finer;
  }

  // With computed operands, the sweeping and the preparing warps wait for shared memory. A long
  // call that leaves half of the card idle therefore has half as many columns in each block.
  constexpr int kLongCall = 1024;
  const bool has_room = 2 * best.count <= estimate.segments_in(1);
  if (!format_of(problem).is_raw() && has_room && problem.key_length >= kLongCall)
    best.block_tiles /= 2;
  return best;
}

int plan_summed_heads(const Problem& problem, const Device& device) {
  const Format format = format_of(problem);
  if (!format.is_raw()) return 1;
  const int sharing = std::gcd(problem.query.sharing, problem.key.sharing);
  const std::int64_t blocks =
      problem.batch * Span::slots_in_row(problem, format.span()) * problem.heads;
  // In units of one head's time. A block takes one more to start and to end. Any partial sums must
  // be read again, in a launch of their own.
  const auto time = [&](int summed) {
    const auto waves =
        static_cast<double>(ceil_div<std::int64_t>(blocks / summed, device.multiprocessors));
    return waves * (summed + 1) + (summed < sharing ? 2 + waves / 2 : 0);
  };
  int best = sharing;
  for (int summed = sharing / 2; summed > 0; --summed) {
    if (sharing % summed == 0 && time(summed) < time(best)) best = summed;
  }
  return best;
}

}  // namespace linattn::cuda::attention::gated
