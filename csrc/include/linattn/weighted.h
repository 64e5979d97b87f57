// The operators that linattn.models composes Mamba-3 and the mLSTM from; docs/architecture.md says
// how. Tokens and states are as in models.h, and gates and weights are [B, T, H].
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "linattn/export.h"
#include "linattn/serving.h"

namespace linattn {

// New options are only ever added at the end. An undefined tensor means none.
struct WeightedOptions {
  std::optional<double> scale = std::nullopt;  // by default 1 / sqrt(K)
  at::Tensor divisor = {};                     // of each output, [B, T, max(Hq, H)]
  // In place of a divisor, and not for the step: the weight under which a token reads its own
  // write. With it, `rank` positions may be one token, and each reads all of that token's writes.
  // The rank must divide 16, and the length of every sequence. A GPU cannot check packed ones.
  at::Tensor own_weight = {};
  std::int64_t rank = 1;
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};  // only for the step
  Serving serving = {};
};

// S <- exp(g) S + weight k v^T, and out = scale q^T S.
LINATTN_API at::Tensor weighted_attention(const at::Tensor& q, const at::Tensor& k,
                                          const at::Tensor& v, const at::Tensor& g,
                                          const at::Tensor& weight,
                                          const WeightedOptions& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> weighted_attention_with_state(
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& g,
    const at::Tensor& weight, const at::Tensor& state = {}, const WeightedOptions& options = {});
LINATTN_API at::Tensor weighted_attention_step(const at::Tensor& q, const at::Tensor& k,
                                               const at::Tensor& v, const at::Tensor& g,
                                               const at::Tensor& weight, const at::Tensor& state,
                                               const WeightedOptions& options = {});

struct MlstmGatesOptions {
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};
  Serving serving = {};
};

// Each token's stabiliser, log decay and weight. Their gradients treat the scale exp(-m) of
// attention's states as a constant, so only an output's gradient is complete.
struct MlstmGates {
  at::Tensor m, g, weight;
};

// i and f are logits. The state is the last m, [N, H].
LINATTN_API MlstmGates mlstm_gates(const at::Tensor& i, const at::Tensor& f,
                                   const MlstmGatesOptions& options = {});
LINATTN_API std::tuple<MlstmGates, at::Tensor> mlstm_gates_with_state(
    const at::Tensor& i, const at::Tensor& f, const at::Tensor& state = {},
    const MlstmGatesOptions& options = {});
LINATTN_API MlstmGates mlstm_gates_step(const at::Tensor& i, const at::Tensor& f,
                                        const at::Tensor& state,
                                        const MlstmGatesOptions& options = {});

// max(|denominator|, exp(-m)) + eps
LINATTN_API at::Tensor mlstm_divisor(const at::Tensor& denominator, const at::Tensor& m,
                                     double eps = 1e-6);

}  // namespace linattn
