#include "ops/scan/adapter.h"

#include <ATen/ops/empty.h>

#include "ops/aliases.h"
#include "ops/check.h"
#include "ops/scan/call.h"
#include "ops/views.h"

namespace linattn::ops::scan {
namespace {

using namespace linattn::scan;

class Adapter {
 public:
  explicit Adapter(const ScanCall& call) : call_(call), views_(call.x, 1, 1) {
    describe_sizes();
    view_inputs();
  }

  void forward(const Backend& backend) {
    const bool is_step = call_.form == Form::kStep;
    problem_.is_invariant = call_.is_invariant;
    problem_.tokens[kOut] = result(call_.out);
    problem_.final = written_planes(channels_first(is_step ? call_.state : call_.final_state));
    problem_.initial = is_step ? problem_.final : input_state(call_.state);
    run(backend, backend.plan_for(problem_));
  }

  void backward(const Backend& backend) {
    problem_.backward = true;
    problem_.tokens[kGradOut] = input(call_.grad_out);
    problem_.tokens[kGradX] = result(call_.grad_x);
    problem_.tokens[kGradGate] = result(call_.grad_gate);
    problem_.tokens[kGradZ] = result(call_.grad_z);
    problem_.initial = input_state(call_.state);
    problem_.grad.initial =
        written_planes(channels_first(written_in_state_dtype(call_.grad_state)));
    problem_.grad.final = input_state(call_.grad_final_state);
    if (problem_.grad.final) problem_.final = input_state(call_.final_state);

    const Plan plan = backend.plan_for(problem_);
    const int groups = problem_.groups;
    const at::Tensor weight_shares =
        shares({plan.walks, problem_.weight_planes(), groups, plan.bands_per_group * plan.width},
               problem_.grad.weight_shares);
    const at::Tensor basis_shares =
        shares({problem_.batch, groups, plan.bands_per_group, problem_.has_bases() ? kBases : 0,
                problem_.planes, problem_.sequences.length},
               problem_.grad.basis_shares);
    run(backend, plan);
    if (problem_.weight_planes() > 0) sum_weight_shares(weight_shares);
    if (problem_.has_bases()) sum_basis_shares(basis_shares);
  }

 private:
  void describe_sizes() {
    problem_.kind = call_.kind;
    problem_.dtype = call_.state_dtype == at::kDouble ? DType::kFloat64 : DType::kFloat32;
    problem_.channels = c10::checked_convert<int>(call_.x.size(2), "a number of channels");
    if (call_.kind == Kind::kRwkv4) problem_.planes = 3;
    if (problem_.has_bases()) {
      problem_.groups = c10::checked_convert<int>(call_.B.size(2), "a number of groups");
      problem_.planes = static_cast<int>(call_.B.size(3));
    }
    problem_.batch = call_.x.size(0);
    const std::int64_t length = call_.x.size(1);
    const std::int64_t sequences =
        call_.cu_seqlens.defined() ? call_.cu_seqlens.size(0) - 1 : problem_.batch;
    problem_.sequences = {view_integers(call_.cu_seqlens), sequences, length};
    problem_.pool = call_.pool(call_.state);
    problem_.mask = view_mask(call_.key_padding_mask);
    problem_.step_size = {call_.dt_softplus, call_.dt_min, call_.dt_max.value_or(StepSize{}.high)};
  }

  void view_inputs() {
    problem_.tokens[kX] = input(call_.x);
    problem_.tokens[kGate] = input(call_.gate);
    problem_.tokens[kZ] = input(call_.z);
    problem_.bases[kB] = input(call_.B);
    problem_.bases[kC] = input(call_.C);
    problem_.rate = input_planes(in_state_dtype(call_.rate));
    problem_.bias = input_planes(readable(call_.bias));
    problem_.skip = input_planes(readable(call_.skip));
  }

  void run(const Backend& backend, const Plan& plan) {
    if (plan.workspace_bytes > 0) problem_.workspace = views_.workspace(plan.workspace_bytes);
    backend.run(problem_, plan);
    for (const auto& [wanted, written] : converted_results_) wanted.copy_(written);
  }

  // Kernels take float64 tensors beside a float64 state, and all others beside a float32 one.
  bool fits(const at::Tensor& x) const {
    return !x.defined() || state_dtype_for(x) == call_.state_dtype;
  }

  at::Tensor in_state_dtype(const at::Tensor& x) {
    if (!x.defined() || x.scalar_type() == call_.state_dtype) return x;
    return converted_inputs_.emplace_back(x.to(call_.state_dtype));
  }

  at::Tensor readable(const at::Tensor& x) { return fits(x) ? x : in_state_dtype(x); }

  at::Tensor written_in_state_dtype(const at::Tensor& x) {
    if (!x.defined() || x.scalar_type() == call_.state_dtype) return x;
    const at::Tensor written = at::empty(x.sizes(), x.options().dtype(call_.state_dtype));
    return converted_results_.emplace_back(x, written).second;
  }

  // x is [B, T, C] or [B, T, groups, S].
  Tokens input(const at::Tensor& x) {
    if (!x.defined()) return {};
    const at::Tensor source = readable(x);
    return {views_.input(x.dim() == 3 ? unsqueezed(source, 1) : transposed(source, 1, 2)),
            kernel_dtype("an operand", source)};
  }

  Tokens result(const at::Tensor& x) {
    if (!x.defined()) return {};
    const at::Tensor target = fits(x) ? x : written_in_state_dtype(x);
    return {views_.result(unsqueezed(target, 1)), kernel_dtype("a result", target)};
  }

  // Any recurrence's state as [N, C, planes].
  at::Tensor channels_first(const at::Tensor& state) const {
    if (!state.defined() || call_.kind == Kind::kSelective) return state;
    return call_.kind == Kind::kGated ? unsqueezed(state, 2) : transposed(state, 1, 2);
  }

  Planes input_state(const at::Tensor& state) {
    return input_planes(channels_first(in_state_dtype(state)));
  }

  at::Tensor shares(at::IntArrayRef sizes, std::byte*& data) const {
    at::Tensor tensor = at::empty(sizes, call_.x.options().dtype(call_.state_dtype));
    data = static_cast<std::byte*>(tensor.mutable_data_ptr());
    return tensor;
  }

  void sum_weight_shares(const at::Tensor& shares) const {
    const at::Tensor totals =
        shares.narrow(3, 0, problem_.channels / problem_.groups).sum(0).flatten(1);
    if (call_.grad_bias.defined()) call_.grad_bias.copy_(totals[kBiasPlane]);
    if (call_.grad_skip.defined()) call_.grad_skip.copy_(totals[kSkipPlane]);
    call_.grad_rate.copy_(totals.slice(0, kRatePlanes).t().view_as(call_.grad_rate));
  }

  void sum_basis_shares(const at::Tensor& shares) const {
    const at::Tensor totals = shares.sum(2).permute({2, 0, 4, 1, 3});
    call_.grad_B.copy_(totals[kB]);
    call_.grad_C.copy_(totals[kC]);
  }

  const ScanCall& call_;
  Views views_;
  Problem problem_;
  std::vector<at::Tensor> converted_inputs_;
  std::vector<std::pair<at::Tensor, at::Tensor>> converted_results_;
};

void run_whole(const Backend& backend, const ScanCall& call) {
  Adapter adapter(call);
  call.form == Form::kBackward ? adapter.backward(backend) : adapter.forward(backend);
}

// Runs a selective scan on kMaxPlanes of its planes at a time. The planes are independent and the
// output is linear in them, so the parts' outputs add up. Only the first part has D.
void run_in_parts(const Backend& backend, const ScanCall& call) {
  using S = ScanCall;
  constexpr std::array kByPlane{
      &S::rate,      &S::B,      &S::C,      &S::state,     &S::final_state, &S::grad_final_state,
      &S::grad_rate, &S::grad_B, &S::grad_C, &S::grad_state};
  constexpr std::array kSummed{&S::out, &S::grad_x, &S::grad_gate, &S::grad_z, &S::grad_bias};
  const std::int64_t planes = call.rate.size(1);
  std::array<at::Tensor, kSummed.size()> totals;
  for (std::int64_t first = 0; first < planes; first += kMaxPlanes) {
    ScanCall part = call;
    if (first > 0) part.skip = part.grad_skip = at::Tensor();
    for (const auto member : kByPlane) {
      at::Tensor& x = part.*member;
      if (x.defined()) x = x.slice(-1, first, first + kMaxPlanes);
    }
    for (const auto member : kSummed) {
      at::Tensor& x = part.*member;
      if (x.defined()) x = at::empty(x.sizes(), x.options().dtype(call.state_dtype));
    }
    run_whole(backend, part);
    for (std::size_t i = 0; i < kSummed.size(); ++i)
      totals[i] = totals[i].defined() ? totals[i].add_(part.*kSummed[i]) : part.*kSummed[i];
  }
  for (std::size_t i = 0; i < kSummed.size(); ++i) {
    if (totals[i].defined()) (call.*kSummed[i]).copy_(totals[i]);
  }
}

}  // namespace

void run_on(const Backend& backend, const Call& any_call) {
  const auto& call = static_cast<const ScanCall&>(any_call);
  const bool fits = call.kind != Kind::kSelective || call.rate.size(1) <= kMaxPlanes;
  fits ? run_whole(backend, call) : run_in_parts(backend, call);
}

}  // namespace linattn::ops::scan
