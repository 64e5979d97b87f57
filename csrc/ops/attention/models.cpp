// The public C++ calls of the recurrences that gated_attention runs.
#include "linattn/models.h"

#include <ATen/ops/arange.h>

#include "ops/attention/gated.h"
#include "ops/attention/operator.h"
#include "ops/check.h"
#include "ops/public_call.h"
#include "ops/signature.h"

namespace linattn {
namespace {

using ops::Form, ops::attention::GatedCall;

struct Tokens {
  const at::Tensor &q, &k, &v;
};

// Runs `call`, whose gates are set, with the options that all these recurrences have.
template <class ModelOptions>
GatedCall run_gated(GatedCall call, Form form, const Tokens& tokens, const at::Tensor& state,
                    const ModelOptions& options) {
  call.q = tokens.q;
  call.k = tokens.k;
  call.v = tokens.v;
  call.take(state, options);
  ops::dispatch_recurrent(ops::attention::gated_operator()[form], call, options);
  return call;
}

std::tuple<at::Tensor, at::Tensor> out_and_state(const GatedCall& call) {
  return {call.y, call.final_kv};
}

void check_has_heads(const char* name, const at::Tensor& x, const char* layout) {
  LINATTN_REQUIRE_TYPE(x.defined(), name, " must be a tensor, got None");
  ops::check_rank(name, x, layout, 4);
}

// The log is taken before any rounding, which would spoil a gamma near 1.
at::Tensor log_gamma(const at::Tensor& gamma, const at::Tensor& v) {
  check_has_heads("v", v, "[B, T, H, V]");
  const at::ScalarType dtype = ops::state_dtype_for(v);
  if (!gamma.defined())
    return at::arange(v.size(2), v.options().dtype(dtype)).add_(5).neg_().exp2_().neg_().log1p_();
  ops::check_shape("gamma", gamma, "[H]", {v.sym_size(2)});
  return gamma.to(c10::promoteTypes(gamma.scalar_type(), dtype)).log().to(dtype);
}

GatedCall call_retention(Form form, const Tokens& tokens, const at::Tensor& state,
                         const RetentionOptions& options) {
  GatedCall call;
  call.g = log_gamma(options.gamma, tokens.v);
  return run_gated(std::move(call), form, tokens, state, options);
}

GatedCall call_gla(Form form, const Tokens& tokens, const at::Tensor& g, const at::Tensor& state,
                   const GlaOptions& options) {
  check_has_heads("g", g, "[B, T, H, K]");
  GatedCall call;
  call.g = g;
  return run_gated(std::move(call), form, tokens, state, options);
}

GatedCall call_delta(Form form, const Tokens& tokens, const at::Tensor& g, const at::Tensor& beta,
                     const at::Tensor& state, const DeltaOptions& options) {
  check_has_heads("v", tokens.v, "[B, T, H, V]");
  GatedCall call;
  call.g = g;
  call.b = beta.defined() ? beta : tokens.v.new_ones(tokens.v.sizes().slice(0, 3));
  call.l2norm = options.use_qk_l2norm_in_kernel;
  call.raw_decay = options.use_gate_in_kernel;
  call.A_log = options.A_log;
  call.dt_bias = options.dt_bias;
  call.lower_bound = options.lower_bound;
  call.raw_beta = options.use_beta_sigmoid_in_kernel;
  call.doubles_beta = options.allow_neg_eigval;
  return run_gated(std::move(call), form, tokens, state, options);
}

}  // namespace

at::Tensor retention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                     const RetentionOptions& options) {
  return call_retention(Form::kPlain, {q, k, v}, {}, options).y;
}

std::tuple<at::Tensor, at::Tensor> retention_with_state(const at::Tensor& q, const at::Tensor& k,
                                                        const at::Tensor& v,
                                                        const at::Tensor& state,
                                                        const RetentionOptions& options) {
  return out_and_state(call_retention(Form::kWithState, {q, k, v}, state, options));
}

at::Tensor retention_step(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                          const at::Tensor& state, const RetentionOptions& options) {
  return call_retention(Form::kStep, {q, k, v}, state, options).y;
}

at::Tensor gla(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& g,
               const GlaOptions& options) {
  return call_gla(Form::kPlain, {q, k, v}, g, {}, options).y;
}

std::tuple<at::Tensor, at::Tensor> gla_with_state(const at::Tensor& q, const at::Tensor& k,
                                                  const at::Tensor& v, const at::Tensor& g,
                                                  const at::Tensor& state,
                                                  const GlaOptions& options) {
  return out_and_state(call_gla(Form::kWithState, {q, k, v}, g, state, options));
}

at::Tensor gla_step(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                    const at::Tensor& g, const at::Tensor& state, const GlaOptions& options) {
  return call_gla(Form::kStep, {q, k, v}, g, state, options).y;
}

at::Tensor gated_delta_rule(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            const at::Tensor& g, const at::Tensor& beta,
                            const DeltaOptions& options) {
  return call_delta(Form::kPlain, {q, k, v}, g, beta, {}, options).y;
}

std::tuple<at::Tensor, at::Tensor> gated_delta_rule_with_state(
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& g,
    const at::Tensor& beta, const at::Tensor& state, const DeltaOptions& options) {
  return out_and_state(call_delta(Form::kWithState, {q, k, v}, g, beta, state, options));
}

at::Tensor gated_delta_rule_step(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                 const at::Tensor& g, const at::Tensor& beta,
                                 const at::Tensor& state, const DeltaOptions& options) {
  return call_delta(Form::kStep, {q, k, v}, g, beta, state, options).y;
}

at::Tensor kda(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& g,
               const at::Tensor& beta, const DeltaOptions& options) {
  check_has_heads("g", g, "[B, T, H, K]");
  return gated_delta_rule(q, k, v, g, beta, options);
}

std::tuple<at::Tensor, at::Tensor> kda_with_state(const at::Tensor& q, const at::Tensor& k,
                                                  const at::Tensor& v, const at::Tensor& g,
                                                  const at::Tensor& beta, const at::Tensor& state,
                                                  const DeltaOptions& options) {
  check_has_heads("g", g, "[B, T, H, K]");
  return gated_delta_rule_with_state(q, k, v, g, beta, state, options);
}

at::Tensor kda_step(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                    const at::Tensor& g, const at::Tensor& beta, const at::Tensor& state,
                    const DeltaOptions& options) {
  check_has_heads("g", g, "[B, T, H, K]");
  return gated_delta_rule_step(q, k, v, g, beta, state, options);
}

}  // namespace linattn
