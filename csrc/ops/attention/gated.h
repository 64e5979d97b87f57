// One call of gated_attention. docs/gates.md describes the arguments.
#pragma once

#include "ops/attention/call.h"

namespace linattn::ops::attention {

// Tokens come before heads in these members. Attention's own become views of them.
struct GatedCall : AttentionCall {
  at::Tensor q, k, v, g, b, A_log, dt_bias;
  bool l2norm = false;
  bool raw_decay = false;
  std::optional<double> lower_bound;
  bool raw_beta = false;
  bool doubles_beta = false;
  at::Tensor y;
  at::Tensor grad_y, grad_q, grad_k, grad_v, grad_g, grad_b, grad_A_log, grad_dt_bias;

  void check() override;
  void allocate_results() override;

 protected:
  const char* q_name = "q";  // in messages
  const char* g_name = "g";

  // The sweeps store a gate's gradient with heads first. A raw gate's goes on to a projection.
  static at::Tensor empty_gate_grad(const at::Tensor& gate, bool is_raw);

 private:
  void check_tokens() const;
  void check_gates() const;
  void check_raw_gates();
  void view_as_attention();
};

}  // namespace linattn::ops::attention
