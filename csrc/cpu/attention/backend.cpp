// Plans a call and spreads its passes over threads.
#include "cpu/attention/backend.h"

#include <cstring>
#include <memory>
#include <optional>

#include "attention/passes.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/read_rows.h"
#include "cpu/tiles/sizes.h"

namespace linattn::cpu::attention {
namespace {

// Products of a key and a value channel that are worth waking a thread for.
constexpr std::int64_t kChunkedWorkPerThread = 1 << 18;
constexpr std::int64_t kStepWorkPerThread = 1 << 15;

// `tokens` are those in a row of the batch.
int worker_count(const Threads& threads, const Problem& problem, std::int64_t tokens,
                 std::int64_t work_per_thread) {
  const std::int64_t work = problem.batch * problem.heads * tokens *
                            greater(problem.key_dim, kChunk) * greater(problem.value_dim, kChunk);
  return static_cast<int>(clamped<std::int64_t>(work / work_per_thread, 1, threads.count));
}

// Stores zeros for the tokens past the last packed sequence.
void clear_tail(const Problem& problem) {
  if (!problem.offsets) return;
  const Range tail = problem.key_sequences().packed_tail();
  for_each_token_result(problem, [&](const Rows& rows, std::size_t bytes) {
    for (int head = 0; rows && head < problem.heads; ++head) {
      for (std::int64_t token = tail.begin; token < tail.end; ++token) {
        std::memset(rows.at(0, head, token), 0, bytes);
      }
    }
  });
}

void run_steps(const Problem& problem, bool starts_state, const Threads& threads,
               const Kernels& kernels) {
  const std::int64_t tokens = problem.key_length + (starts_state ? 1 : 0);
  const std::int64_t states = problem.sequences * (problem.heads / problem.value.sharing);
  share_tasks(
      threads, worker_count(threads, problem, tokens, kStepWorkPerThread),
      ceil_div<std::int64_t>(states, states_per_task(problem)),
      [&](Queue& queue) { kernels.step(problem, starts_state, queue); }, Stealing::kReluctant);
}

// Whether the call returns a state after so few tokens that steps on it cost less than a chunk.
bool is_short(const Problem& problem) {
  if (!problem.final.kv || !problem.causal || problem.in_place) return false;
  if (problem.state_space.own) return false;  // which the step kernel does not take
  const std::int64_t most = problem.is_invariant ? 0 : most_steps(problem);
  if (!problem.offsets) return problem.key_length <= most;
  for (std::int64_t n = 0; n < problem.sequences; ++n) {
    if (positions_of(problem, n).size() > most) return false;
  }
  return true;
}

// Gives a backward call's reverse sums entries of their own, since a sweep in pairs needs both
// directions' at once. A rule that erases always has them.
void keep_forward_sums(const Problem& problem, Plan& plan) {
  if (!problem.backward || problem.normalize || plan.has_transitions) return;
  plan.first_reverse_sum = plan.sums;
  plan.entries += plan.sums;
  plan.sums *= 2;
}

// The tokens that the chunked kernels work on, padding included, in an average row of the batch.
std::int64_t chunked_tokens(const Problem& problem) {
  if (!problem.in_place) {
    const std::int64_t longest = greater(problem.key_length, problem.query_length);
    return round_up<std::int64_t>(greater<std::int64_t>(longest, 1), kChunk);
  }
  std::int64_t tokens = 0;
  for (std::int64_t n = 0; n < problem.sequences; ++n) {
    const PoolRows rows = rows_of(problem, n);
    if (!is_stepped(problem, rows)) tokens += round_up<std::int64_t>(rows.tokens, kChunk);
  }
  return ceil_div(tokens, greater<std::int64_t>(problem.batch, 1));
}

void run_chunks(Problem problem, const Threads& threads, const Kernels& kernels,
                const PairGemm& gemm) {
  constexpr std::int64_t kMinSegment = 128;
  const std::int64_t tokens = chunked_tokens(problem);
  if (tokens == 0) return clear_tail(problem);
  const int workers = worker_count(threads, problem, tokens, kChunkedWorkPerThread);
  Plan plan = make_plan(problem, workers, kMinSegment, kChunk, /*can_use_transitions=*/true);
  if (problem.dtype == DType::kBFloat16) keep_forward_sums(problem, plan);
  const auto workspace =
      std::make_unique_for_overwrite<std::byte[]>(workspace_bytes(problem, plan));
  attach_workspace(problem, plan, workspace.get());
  std::optional<ReadRowCopies> copies;
  if (problem.in_place && !problem.pool.dry_run &&
      (plan.split.splits() || problem.value.sharing > 1))
    copies.emplace(problem, threads, workers);

  run_passes(problem, plan, [&](Pass pass) {
    if (pass == Pass::kClearTail) return clear_tail(problem);
    const auto worker = [&](Queue& queue) { kernels.pass(pass, problem, plan, gemm, queue); };
    share_tasks(threads, workers, task_count(problem, plan, pass), std::cref(worker));
  });
}

// The query heads that share a value head read one state, so it is summed once for all of them: a
// call without queries leaves it, and a call without keys reads it.
void run_shared_heads(const Problem& problem, const Threads& threads, const Kernels& kernels,
                      const PairGemm& gemm) {
  const int sharing = problem.value.sharing;
  Problem sums = problem;
  sums.heads /= sharing;
  sums.key.sharing /= sharing;
  sums.value.sharing = sums.initial.kv.sharing = sums.initial.z.sharing = 1;
  sums.query = sums.out = sums.centre = {};
  sums.query_length = 0;
  const std::int64_t row = std::int64_t{problem.value_dim} * size_of(state_dtype(problem.dtype));
  const std::int64_t kv = row * problem.key_dim;
  const std::int64_t head = kv + kv / problem.value_dim;
  const auto memory =
      std::make_unique_for_overwrite<std::byte[]>(problem.sequences * sums.heads * head);
  sums.final = {{memory.get(), sums.heads * head, head, row},
                {memory.get() + kv, sums.heads * head, head, 0}};
  run_chunks(sums, threads, kernels, gemm);

  Problem reads = problem;
  reads.key = reads.value = {};
  reads.initial = sums.final;
  reads.initial.kv.sharing = reads.initial.z.sharing = sharing;
  run_chunks(reads, threads, kernels, gemm);
}

}  // namespace

void attend(const Problem& given, const Threads& threads, const Kernels& kernels,
            const PairGemm& gemm) {
  const Problem problem = StateSpaceRule::for_passes(given);
  if (is_short(problem)) {
    run_steps(problem, true, threads, kernels);
    clear_tail(problem);
  } else if (!problem.causal && !problem.backward && problem.value.sharing > 1) {
    run_shared_heads(problem, threads, kernels, gemm);
  } else {
    run_chunks(problem, threads, kernels, gemm);
  }
}

void finish_raw_gates(const Problem& problem, const RawGateTotals& totals, const Threads& threads,
                      const Kernels& kernels) {
  share_tasks(threads, worker_count(threads, problem, problem.key_length, kChunkedWorkPerThread),
              problem.heads / problem.value.sharing,
              [&](Queue& queue) { kernels.finish_raw_gates(problem, totals, queue); });
}

void run_shift(const Problem& problem, const Shift& shift, ShiftPass pass, const Threads& threads,
               const Kernels& kernels) {
  share_tasks(threads, worker_count(threads, problem, problem.key_length, kChunkedWorkPerThread),
              Shift::segments(problem),
              [&](Queue& queue) { kernels.shift(pass, problem, shift, queue); });
  if (pass == ShiftPass::kAfter) clear_tail(problem);
}

// Two groups of tokens. float64 has no groups.
std::int64_t most_steps(const Problem& problem) { return problem.dtype == DType::kFloat64 ? 6 : 8; }

void step(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  run_steps(problem, false, threads, kernels);
  if (!may_chunk(problem)) clear_tail(problem);
}

}  // namespace linattn::cpu::attention
