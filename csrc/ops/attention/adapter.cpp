#include "ops/attention/adapter.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "attention/rules.h"
#include "ops/aliases.h"
#include "ops/attention/call.h"
#include "ops/check.h"
#include "ops/views.h"

namespace linattn::ops::attention {
namespace {

// The options and sizes.
Problem make_problem(const AttentionCall& call) {
  const Checked& checked = call.checked;
  Problem problem;
  problem.dtype = checked.dtype;
  problem.feature_map = checked.feature_map;
  problem.causal = call.is_causal;
  problem.normalize = call.normalize;
  problem.ignores_queries = call.ignores_queries;
  problem.raw_gates = call.raw_gates;
  problem.batch = call.query.size(0);
  problem.sequences = call.cu_seqlens.defined() ? call.cu_seqlens.size(0) - 1 : problem.batch;
  problem.is_invariant = call.is_invariant;
  problem.query_length = call.query.size(2);
  problem.key_length = call.key.size(2);
  problem.heads = count_kernel_heads(call.query, call.value);
  problem.key_dim = static_cast<int>(call.key.size(3));
  problem.value_dim = static_cast<int>(call.value.size(3));
  problem.eps = call.eps;
  problem.scale = call.scale.value_or(call.normalize ? 1 : 1 / std::sqrt(problem.key_dim));
  return problem;
}

void view_inputs(const AttentionCall& call, Views& views, Problem& problem) {
  problem.offsets = view_integers(call.cu_seqlens);
  problem.mask = view_mask(call.key_padding_mask);
  problem.query = views.tokens(call.query);
  problem.key = views.tokens(call.key);
  problem.value = views.tokens(call.value);
  problem.log_decay = views.gates(call.log_decay);
  problem.beta = views.gates(call.beta);
  problem.raw_gates.log_rate = views.gates(call.raw_weights.log_rate);
  problem.raw_gates.bias = views.gates(call.raw_weights.bias);
  problem.low_rank = {views.tokens(call.low_rank_a), views.tokens(call.low_rank_b)};
  const StateSpaceTensors& space = call.state_space;
  problem.state_space = {views.gates(space.dt),      views.gates(space.rate),
                         views.gates(space.bias),    call.step_size,
                         views.gates(space.skip),    views.tokens(space.gate),
                         call.rate_is_log,           views.gates(space.own),
                         views.gates(space.divisor), static_cast<int>(call.rank)};
  problem.bonus = views.gates(call.bonus);
  problem.denominators = views.result(call.denominators);
}

void view_step(const AttentionCall& call, Views& views, Problem& problem) {
  problem.out = views.result(call.out);
  problem.in_place = true;
  problem.pool = call.pool(call.kv);
  problem.pool_dtype = kernel_dtype("state.kv", call.kv);
  problem.values_first = call.kv.stride(3) != 1 && call.kv.stride(2) == 1;
  problem.final = {views.in_place(problem.values_first ? transposed(call.kv, 2, 3) : call.kv),
                   call.z.defined() ? views.in_place(call.z) : Rows{}};
  problem.initial = problem.final;
}

void view_forward(const AttentionCall& call, Views& views, Problem& problem) {
  problem.initial = {views.input(call.kv), views.input(call.z)};
  problem.out = views.result(call.out);
  problem.final = {views.result(call.final_kv), views.result(call.final_z)};
  (call.checked.has_checkpoints ? problem.saved : problem.centre) = views.result(call.saved);
}

void view_backward(const Backend& backend, const AttentionCall& call, Views& views,
                   Problem& problem) {
  const std::int64_t batch = problem.batch;
  const std::int64_t length = problem.query_length;
  problem.backward = true;
  problem.initial = {views.input(call.kv), views.input(call.z)};
  if (call.checked.has_checkpoints) {
    problem.saved = views.tokens(call.saved);
  } else {
    problem.centre = views.input(call.saved);
  }
  auto& grad = problem.grad;
  grad.out = views.tokens(call.grad_out);
  grad.blends = views.input(call.blends);
  grad.final = {views.input(call.grad_final_kv), views.input(call.grad_final_z)};
  const int summed = backend.summed_heads != nullptr ? backend.summed_heads(problem) : 1;
  grad.query = views.gradient(call.grad_query, summed);
  grad.key = views.gradient(call.grad_key, summed);
  grad.value = views.gradient(call.grad_value);
  grad.low_rank = {views.gradient(call.grad_low_rank_a), views.gradient(call.grad_low_rank_b)};
  grad.initial = {views.gradient(call.grad_kv), views.gradient(call.grad_z)};
  grad.log_decay = problem.raw_gates.has_decay()
                       ? views.scratch(batch, length, problem.log_decay.width)
                       : views.gate_gradient(call.grad_log_decay, batch, length);
  grad.beta = problem.raw_gates.has_beta() ? views.scratch(batch, length, 1)
                                           : views.gate_gradient(call.grad_beta, batch, length);
  if (problem.state_space.has_rate()) return;  // then StateSpaceShares has the rest
  grad.state_space.dt = views.gate_gradient(call.grad_state_space.dt, batch, length);
  grad.state_space.own = views.gate_gradient(call.grad_state_space.own, batch, length);
  grad.state_space.divisor = views.gate_gradient(call.grad_state_space.divisor, batch, length);
}

RawGateTotals view_raw_totals(const AttentionCall& call, const Views& views) {
  return {call.raw_gates.has_decay() ? views.gate_result(call.grad_log_decay) : Gates{},
          call.raw_gates.has_beta() ? views.gate_result(call.grad_beta) : Gates{},
          views.gate_result(call.grad_raw_weights.log_rate),
          views.gate_result(call.grad_raw_weights.bias)};
}

// What the kernels store for the gradients of Mamba-2's dt, A, bias and D.
class StateSpaceShares {
 public:
  StateSpaceShares(const Backend& backend, const AttentionCall& call, const Views& views,
                   Problem& problem)
      : totals_(call.grad_state_space),
        log_rate_(call.rate_is_log ? call.state_space.rate : at::Tensor()),
        dt_(empty_in_state_dtype(call.query,
                                 {problem.batch, problem.heads, problem.key_length, 1})),
        rate_(empty_like_given(dt_)) {
    if (totals_.skip.defined()) {
      skip_ =
          at::zeros({problem.batch, problem.heads, backend.skip_shares(problem), problem.value_dim},
                    dt_.options());
    }
    problem.grad.state_space = {views.result(dt_), views.result(rate_), views.result(skip_),
                                views.result(totals_.gate)};
  }

  void sum(const Backend& backend, const Views& views, const Problem& problem) const {
    if (backend.finish_state_space) {
      return backend.finish_state_space(
          problem, {views.gate_result(totals_.dt), views.gate_result(totals_.rate),
                    views.gate_result(totals_.bias), views.gate_result(totals_.skip)});
    }
    totals_.dt.copy_(dt_.squeeze(3));
    const at::Tensor rate = rate_.sum({0, 2, 3});
    totals_.rate.copy_(log_rate_.defined() ? rate.mul(log_rate_.to(rate.dtype()).exp().neg())
                                           : rate);
    if (totals_.bias.defined()) totals_.bias.copy_(dt_.sum({0, 2, 3}));
    if (!skip_.defined()) return;
    totals_.skip.copy_(totals_.skip.dim() == 1 ? skip_.sum({0, 2, 3})
                                               : skip_.sum(at::IntArrayRef{0, 2}, true));
  }

 private:
  const StateSpaceTensors& totals_;
  at::Tensor log_rate_, dt_, rate_, skip_;
};

// A back end with a workspace keeps its scratch there.
std::byte* lend_memory(const Backend& backend, Views& views, Problem& problem) {
  if (backend.workspace_bytes != nullptr) return views.workspace(backend.workspace_bytes(problem));
  if (!problem.backward) return nullptr;
  linattn::attention::for_each_scratch(problem, [&](Rows& rows, int width) {
    rows = views.scratch(problem.batch, problem.query_length, width);
  });
  return nullptr;
}

// Runs a call with a bonus on kernels that have none; see attention/shift.h.
void attend_shifted(const Backend& backend, const AttentionCall& call, Views& views,
                    const Problem& problem) {
  const auto empty_tokens = [&](int width) {
    return empty_in_dtype_of(call.query, {problem.batch, problem.heads, problem.key_length, width});
  };
  const at::Tensor query = empty_tokens(problem.key_dim);
  const at::Tensor out = empty_tokens(problem.value_dim);
  at::Tensor query_grad;
  at::Tensor bonus_grads;
  if (problem.backward) {
    query_grad = empty_tokens(problem.key_dim);
    bonus_grads = at::zeros({Shift::segments(problem), problem.heads, problem.key_dim},
                            query.options().dtype(state_dtype_for(query)));
  }
  const Shift shift{views.result(query), views.result(out), views.result(query_grad),
                    views.result(bonus_grads)};
  backend.run_shift(problem, shift, ShiftPass::kBefore);
  Problem shifted = shift.shifted(problem);
  std::byte* workspace = lend_memory(backend, views, shifted);
  backend.attend(shifted, workspace);
  backend.run_shift(problem, shift, ShiftPass::kAfter);
  if (!problem.backward) return;
  const bool is_shared = call.grad_bonus.size(0) == 1;
  call.grad_bonus.copy_(is_shared ? bonus_grads.sum(at::IntArrayRef{0, 1}) : bonus_grads.sum(0));
}

bool needs_shift(const Backend& backend, const Problem& problem) {
  return problem.bonus && (problem.backward || !backend.takes_bonus_forward);
}

void attend(const Backend& backend, const AttentionCall& call, Views& views, Problem& problem) {
  if (needs_shift(backend, problem)) {
    if (problem.pool.needs_outputs()) return attend_shifted(backend, call, views, problem);
    problem.bonus = {};  // which changes only the outputs
  }
  std::optional<StateSpaceShares> shares;
  if (problem.backward && problem.state_space.has_rate())
    shares.emplace(backend, call, views, problem);
  std::byte* workspace = lend_memory(backend, views, problem);
  backend.attend(problem, workspace);
  if (shares) shares->sum(backend, views, problem);
  if (problem.backward && problem.raw_gates)
    backend.finish_raw_gates(problem, view_raw_totals(call, views), workspace);
}

// Whether a call goes token by token at any length. The shift computes a call's first output unlike
// the others, so its bits would depend on where a sequence is cut.
bool steps_throughout(const Backend& backend, const Problem& problem) {
  return problem.is_invariant && !problem.backward && needs_shift(backend, problem);
}

void step(const Backend& backend, const AttentionCall& call, Views& views, Problem& problem) {
  problem.most_steps = problem.is_invariant ? 0 : backend.most_steps(problem);
  if (steps_throughout(backend, problem)) problem.most_steps = problem.key_length;
  backend.step(problem);
  if (may_chunk(problem)) attend(backend, call, views, problem);
}

// Runs a forward call as a step on a copy of its initial state.
void attend_as_step(const Backend& backend, const AttentionCall& call, Views& views,
                    Problem& problem) {
  if (problem.saved) attend(backend, call, views, problem);  // for the checkpoints alone
  const at::Tensor state =
      call.final_kv.defined() ? call.final_kv : empty_in_state_dtype(call.query, call.checked.kv);
  call.kv.defined() ? state.copy_(call.kv) : state.zero_();
  problem.in_place = true;
  problem.initial = problem.final = {views.result(state), {}};
  step(backend, call, views, problem);
}

}  // namespace

int count_kernel_heads(const at::Tensor& query, const at::Tensor& value) {
  const std::int64_t query_heads = query.numel() == 0 ? 0 : query.size(1);
  return c10::checked_convert<int>(std::max(query_heads, value.size(1)), "a number of heads");
}

void run_on(const Backend& backend, const Call& any_call) {
  const auto& call = static_cast<const AttentionCall&>(any_call);
  Problem problem = make_problem(call);
  Views views(call.query, problem.heads, backend.row_alignment);
  view_inputs(call, views, problem);
  if (call.form == Form::kStep) {
    view_step(call, views, problem);
    step(backend, call, views, problem);
  } else if (call.form == Form::kBackward) {
    view_backward(backend, call, views, problem);
    attend(backend, call, views, problem);
  } else {
    view_forward(call, views, problem);
    (steps_throughout(backend, problem) ? attend_as_step : attend)(backend, call, views, problem);
  }
  views.finish();
}

}  // namespace linattn::ops::attention
