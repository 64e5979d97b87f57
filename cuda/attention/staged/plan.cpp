#include "cuda/attention/staged/plan.h"

#include <algorithm>

#include "attention/rules.h"

namespace linattn::cuda::attention::staged {
namespace {

constexpr int kFloat = sizeof(float);

Format format_of(const Problem& problem) {
  const Kind additive = problem.backward && problem.normalize ? Kind::kQuotient : Kind::kAdditive;
  const Kind erasing = problem.low_rank ? Kind::kTwoWrites : Kind::kDelta;
  return {problem.dtype, erases(problem) ? erasing : additive, problem.decays_per_channel()};
}

Layout layout_of(const Problem& problem, const Format& format) {
  Layout layout{};
  const int width = round_up(problem.key_dim, kWidthStep);
  layout.key_tiles = width / 16;
  layout.value_tiles = ceil_div(problem.value_dim, 16);
  const auto take = [&](int bytes) { return (layout.bytes += bytes) - bytes; };
  const auto take_features = [&](int terms) {
    return take(layout.key_tiles * format.token_tiles() * Format::tile_bytes(terms));
  };
  take_features(format.input_terms());
  layout.decays = take(width * kFloat);
  layout.readers = layout.writers = take_features(format.key_terms());
  if (format.erases() && format.per_channel) layout.readers = take_features(format.key_terms());
  if (format.writes() == 2) layout.second_writers = take_features(format.key_terms());
  layout.matrices = take(format.matrices_bytes());
  if (problem.normalize) {
    layout.z = take(2 * width * kFloat);
    layout.dots = take((layout.value_tiles + 1) * format.chunk() * kFloat);
  }
  if (problem.backward) {
    layout.values = take(layout.value_tiles * format.value_operands_bytes());
    const int states =
        layout.value_tiles * 2 * layout.key_tiles * Format::tile_bytes(format.state_terms());
    layout.states = take(states);
    if (format.has_remainders() && problem.grad.log_decay) layout.remainders = take(states);
  }
  return layout;
}

// Enough for any offsets, and one for an empty sequence's states.
std::int64_t slots_of(const Problem& problem, int chunk) {
  if (!problem.offsets) return std::max<std::int64_t>(1, Timeline::of(problem, chunk, 0).slots.end);
  return (problem.causal ? 1 : 2) * (problem.sequences + problem.key_length / chunk);
}

// The workspace to aim at: less than the inputs, unless a slab would then not fill the card.
std::int64_t wanted_bytes(const Problem& problem, const Device& device) {
  const auto row_bytes = [&](const Rows& rows, int width, DType dtype) {
    return std::int64_t{problem.heads} / rows.sharing * width * size_of(dtype);
  };
  const Gates& decay = problem.log_decay;
  const int keys = problem.low_rank ? 3 : 1;  // a and b are like the key
  const std::int64_t inputs =
      problem.query_length * row_bytes(problem.query, problem.key_dim, problem.dtype) +
      problem.key_length * (keys * row_bytes(problem.key, problem.key_dim, problem.dtype) +
                            row_bytes(problem.value, problem.value_dim, problem.dtype) +
                            row_bytes(decay.rows, decay.width, decay.dtype));
  return std::max(problem.batch * inputs / 16 * 15, std::int64_t{device.multiprocessors} << 20);
}

}  // namespace

Plan::Plan(const Problem& problem, const Device& device)
    : format(format_of(problem)),
      layout(layout_of(problem, format)),
      slots(slots_of(problem, format.chunk())),
      slab_slots(slots),
      backward_(problem.backward),
      heads_(problem.heads),
      state_bytes_(std::int64_t{problem.key_dim} * (problem.value_dim + 1) * kFloat) {
  // Taking the batch's rows in groups costs nothing, as long as a group's sweeps fill the card,
  // which takes nearly two blocks for each multiprocessor.
  const std::int64_t wanted = wanted_bytes(problem, device);
  const std::int64_t blocks_per_row =
      heads_ * ceil_div(layout.value_tiles, kBlockWarps) * (backward_ ? 2 : 1);
  const std::int64_t fitting = wanted / (heads_ * slots * layout.bytes);
  const std::int64_t filling =
      ceil_div<std::int64_t>(device.multiprocessors * 15 / 8, blocks_per_row);
  const std::int64_t groups = ceil_div(problem.batch, std::max(fitting, filling));
  slab_rows = ceil_div(problem.batch, groups);

  // Slabs along the tokens need carries, and a backward pass must first sweep forward to fill them.
  for (std::int64_t count = 2; workspace_bytes() > wanted && count <= slots; ++count) {
    Plan finer = *this;
    finer.slab_slots = ceil_div(slots, count);
    if (finer.carries() * carry_bytes() > workspace_bytes()) break;
    if (finer.workspace_bytes() < workspace_bytes()) *this = finer;
  }

  // A launch of a block for each chunk should end on a full wave of them. A multiprocessor holds 2
  // or 3 blocks of the gradients' kernel.
  const std::int64_t lines = slab_rows * heads_;
  const std::int64_t wave = 6 * std::int64_t{device.multiprocessors};
  Plan whole = *this;
  whole.slab_slots = slab_slots * lines / wave * wave / lines;
  if (slabs() > 2 && whole.slab_slots > 0 && whole.workspace_bytes() <= wanted) *this = whole;
}

// A sweep reads one carry while it writes the next, so it alternates between two. A backward pass
// also keeps the forward state at each boundary between slabs.
std::int64_t Plan::carries() const {
  const std::int64_t between = slabs() - 1;
  return std::min<std::int64_t>(between, 2) + (backward_ ? between : 0);
}

Work Plan::slab(const Problem& problem, std::byte* workspace, std::int64_t first_row,
                std::int64_t n) const {
  const std::int64_t between = slabs() - 1;
  // The state after slab `before`.
  const auto carry = [&](std::int64_t before, bool kept) -> StateRows {
    if (before < 0 || before == between) return {};
    const std::int64_t index = kept ? std::min<std::int64_t>(between, 2) + before : before % 2;
    std::byte* kv = workspace + records_bytes() + index * carry_bytes();
    std::byte* z = kv + problem.key_dim * problem.value_dim * kFloat;
    return {{kv, heads_ * state_bytes_, state_bytes_, problem.value_dim * kFloat},
            {z, heads_ * state_bytes_, state_bytes_, 0}};
  };
  // Any short slab comes first, since a backward pass sweeps all but the last twice.
  const std::int64_t end = slots - (between - n) * slab_slots;
  return {.problem = problem,
          .layout = layout,
          .rows = Range{first_row, problem.batch}.slice(0, slab_rows),
          .slots = {std::max<std::int64_t>(0, end - slab_slots), end},
          .records = workspace,
          .forward = {carry(n - 1, backward_), carry(n, backward_)},
          .reverse = {carry(n, false), carry(n - 1, false)},
          .has_queries = true};
}

}  // namespace linattn::cuda::attention::staged
