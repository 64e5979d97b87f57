#include "cuda/attention/gated/passes.h"

#include <optional>

#include "cuda/attention/gated/launchers.h"

namespace linattn::cuda::attention::gated {
namespace {

constexpr std::int64_t kFloat = sizeof(float);

// One forward or backward call that is swept causally.
class CausalCall {
 public:
  CausalCall(const Problem& problem, const Device& device, const Segments& segments,
             Workspace& workspace)
      : device_(device),
        format_(format_of(problem)),
        work_{.problem = problem},
        segments_(segments) {
    work_.problem.ignores_queries = problem.masks_queries() && problem.mask.data != nullptr;
    // With raw operands, a sweep without queries runs other code, which may round otherwise.
    if (!problem.pool.needs_outputs() && !problem.is_invariant) work_.problem.query = {};
    if (problem.in_place) take_pool(workspace);
    if (segments_.have_carries()) take_summaries(workspace);
    const bool has_tokens = problem.key_length > 0;
    if (has_tokens && (problem.saved || problem.backward))
      work_.forward = place(Sweep::kForward, problem.saved, workspace);
    if (!has_tokens || !problem.backward) return;
    work_.reverse = place(Sweep::kReverse, {}, workspace);
    const auto take_tokens = [&](std::int64_t row_bytes) {
      return workspace.take(problem.batch, problem.heads, problem.key_length, row_bytes);
    };
    if (problem.normalize) work_.dots = take_tokens((value_tiles(problem.value_dim) + 1) * kFloat);
    if (problem.state_space.gate)
      ungated_ = take_tokens(problem.value_dim * size_of(problem.dtype));
  }

  void run(cudaStream_t stream) {
    Problem& problem = work_.problem;
    launch_open_pool(problem, pool_, stream);
    if (!problem.backward) return sweep(Sweep::kForward, problem.out, stream);
    if (!problem.saved) sweep(Sweep::kForward, {}, stream);
    if (ungated_) {
      launch_ungate(work_, ungated_, device_, stream);
      problem.grad.out = ungated_;
    }
    const bool leaves_du = format_.is_raw() && work_.reverse.values[0];
    sweep(Sweep::kReverse, leaves_du ? Rows{} : problem.grad.value, stream);
    gradients_launcher(format_)(work_, stream);
  }

 private:
  void sweep(Sweep direction, const Rows& results, cudaStream_t stream) const {
    const auto launch = sweep_launcher(format_, work_.problem.key_dim);
    if (segments_.have_carries()) {
      SweepWork summaries{
          {.problem = work_.problem, .dots = work_.dots}, segments_, summaries_, true, {}, pool_};
      if (direction == Sweep::kReverse) summaries.forward.sums = work_.forward.sums;
      launch(summaries, direction, stream);
      launch_chain(summaries, stream);
    }
    launch({work_, segments_, summaries_, false, results, pool_}, direction, stream);
  }

  void take_pool(Workspace& workspace) {
    const Problem& problem = work_.problem;
    const std::int64_t segment = segments_.stretches * segments_.stretch_length;
    pool_ = plan_copies(problem,
                        {.segment = segments_.have_carries() ? segment : 0,
                         .splits_columns = problem.value_dim > 16 * segments_.block_tiles},
                        workspace);
    plan_swept(problem, pool_, workspace);
  }

  void take_summaries(Workspace& workspace) {
    const Problem& problem = work_.problem;
    const std::int64_t column = key_tiles(problem.key_dim) * 16 * kFloat;
    const auto take = [&](std::int64_t bytes) {
      return workspace.take(1, problem.heads, segments_.summaries(), bytes);
    };
    summaries_ = {.states = take(value_tiles(problem.value_dim) * 16 * column),
                  .z = problem.normalize ? take(column) : Rows{},
                  .transitions = take(erases(problem) ? column / kFloat * column : column),
                  .links = take(sizeof(Link)),
                  .lacks_carry = take(1)};
  }

  // Lays out what a sweep saves in `memory`, or in the workspace if that is absent.
  Saved place(Sweep direction, Rows memory, Workspace& workspace) const {
    const Problem& problem = work_.problem;
    const SavedTerms terms = saved_terms(problem, direction);
    const StateRows& given = direction == Sweep::kForward ? problem.initial : problem.grad.final;
    const auto for_each = [&](auto visit) {
      for_each_part<std::int64_t>(terms, format_.span(), problem.key_dim, problem.value_dim,
                                  problem.key_length, problem.offsets ? problem.sequences : 1,
                                  given.kv || given.z, visit);
    };
    if (!memory) {
      std::int64_t bytes = 0;
      for_each([&](auto /*part*/, std::int64_t rows, int row_bytes) { bytes += rows * row_bytes; });
      memory = workspace.take(problem.batch, problem.heads, 1, bytes);
    }
    Saved saved;
    if (workspace.only_counts()) return saved;
    for_each([&](auto part, std::int64_t rows, int row_bytes) {
      part(saved) = {memory.data, memory.batch_stride, memory.head_stride, row_bytes};
      memory.data += rows * row_bytes;
    });
    if (terms.first_values == 1) saved.values[0] = problem.grad.value;
    return saved;
  }

  const Device& device_;
  const Format format_;
  Work work_;
  const Segments segments_;
  Summaries summaries_;
  PoolWork pool_;
  Rows ungated_;  // d(out) before Mamba-2's gate
};

// The half of a non-causal call that writes all keys into `state`.
Problem keys_half(Problem problem, const StateRows& state, const StateRows& state_grad) {
  problem.query_length = problem.key_length;
  problem.query = problem.out = problem.centre = problem.denominators = {};
  problem.grad.out = problem.grad.query = problem.grad.blends = {};
  problem.final = state;
  problem.grad.final = state_grad;
  return problem;
}

// The half in which all queries then read it.
Problem queries_half(Problem problem, const StateRows& state, const StateRows& state_grad) {
  problem.key_length = problem.query_length;
  problem.key = problem.value = problem.grad.key = problem.grad.value = {};
  problem.mask = {};
  problem.initial = state;
  problem.grad.initial = state_grad;
  return problem;
}

// Calls visit(call) for the causal calls that make up this one, in order. Returns the bytes of
// `memory` that they need.
template <class Visit>
std::int64_t for_each_call(const Problem& problem, const Device& device, const Planner& plan,
                           std::optional<std::byte*> memory, Visit visit) {
  // A sweep counts a piece's tokens in an int, and looks a few chunks ahead.
  constexpr std::int64_t kMostTokens = std::numeric_limits<int>::max() - 255;
  if (const auto tokens = greater(problem.query_length, problem.key_length); tokens > kMostTokens) {
    throw std::invalid_argument("linattn: on a GPU this call takes at most " +
                                std::to_string(kMostTokens) + " tokens in a row, got " +
                                std::to_string(tokens) + "; continue from a state instead");
  }
  Workspace workspace(memory);
  std::int64_t bytes = 0;
  const auto take_turn = [&](const Problem& part) {
    Workspace rest = workspace;  // each call reuses that of the last
    CausalCall call(part, device, plan(part, device), rest);
    bytes = greater(bytes, rest.bytes());
    visit(call);
  };
  if (problem.causal) {
    take_turn(problem);
    return bytes;
  }
  const auto take_state = [&] {
    const auto take = [&](int rows, int width) {
      return workspace.take(problem.sequences, problem.heads, rows, width * kFloat);
    };
    return StateRows{take(problem.key_dim, problem.value_dim),
                     problem.normalize ? take(1, problem.key_dim) : Rows{}};
  };
  const StateRows state = take_state();
  const StateRows state_grad = problem.backward ? take_state() : StateRows{};
  Problem keys = keys_half(problem, state, {});
  keys.backward = false;
  take_turn(keys);
  take_turn(queries_half(problem, state, state_grad));
  if (problem.backward) take_turn(keys_half(problem, {}, state_grad));
  return bytes;
}

}  // namespace

std::int64_t workspace_bytes(const Problem& problem, const Device& device, const Planner& plan) {
  return for_each_call(problem, device, plan, std::nullopt, [](const CausalCall& /*call*/) {});
}

void attend(const Problem& problem, const Device& device, std::byte* workspace, cudaStream_t stream,
            const Planner& plan) {
  for_each_call(problem, device, plan, workspace, [&](CausalCall& call) { call.run(stream); });
}

}  // namespace linattn::cuda::attention::gated
