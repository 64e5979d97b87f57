"""What four of flash-linear-attention's layers import, without linattn: that package's plain
recurrences, and its modules in torch. They take one whole sequence, with no mask and no cache."""

import fla_cases
import torch
from torch import nn
from torch.nn.functional import conv1d, elu, logsigmoid, pad, silu

ACT2FN = {"swish": silu, "silu": silu, "sigmoid": torch.sigmoid, "relu": torch.relu}
ACT2FN |= {"logsigmoid": logsigmoid, "sqrelu": lambda x: x.relu() ** 2, "gelu": nn.GELU("tanh")}
fused_chunk_gla = None


def elu_p1(x):
    return elu(x) + 1


def get_layer_cache(module, past_key_values, **states):
    assert past_key_values is None


def unpad_hidden_states(hidden_states, cu_seqlens, attention_mask, q_len):
    assert cu_seqlens is attention_mask is None
    return hidden_states, None, None


def repad_hidden_states(hidden_states, indices, batch_size, q_len):
    return hidden_states


def causal_conv1d(x, weight, bias, activation, backend=None):
    y = conv1d(pad(x.mT, (weight.size(1) - 1, 0)), weight[:, None], bias, groups=x.size(2)).mT
    return silu(y) if activation else y, None


class ShortConvolution(nn.Conv1d):
    backend = None

    def __init__(self, hidden_size, kernel_size, bias, activation):
        super().__init__(hidden_size, hidden_size, kernel_size, groups=hidden_size, bias=bias)
        self.activation = activation

    def forward(self, x, **unset):
        return causal_conv1d(x, self.weight[:, 0], self.bias, self.activation)


class RMSNorm(nn.RMSNorm):
    def __init__(self, hidden_size, eps, elementwise_affine=True, dtype=None):
        super().__init__(hidden_size, eps, elementwise_affine, dtype=dtype)


class FusedRMSNormGated(RMSNorm):
    def __init__(self, hidden_size, eps, elementwise_affine=True, activation="swish"):
        super().__init__(hidden_size, eps, elementwise_affine)
        self.activation = ACT2FN[activation]

    def forward(self, x, g):
        return super().forward(x) * self.activation(g)


def chunk_gated_delta_rule(q, k, v, g, beta, A_log, dt_bias, allow_neg_eigval, **unset):
    g = fla_cases.gate(g[..., None], A_log, dt_bias)[..., 0]
    beta = beta.sigmoid() * (1 + allow_neg_eigval)
    return fla_cases.gated_delta(fla_cases.unit(q), fla_cases.unit(k), v, g, beta, state=None)


def chunk_kda(q, k, v, g, beta, A_log, dt_bias, allow_neg_eigval, lower_bound, **unset):
    g, beta = (
        fla_cases.gate(g, A_log, dt_bias, lower_bound),
        beta.sigmoid() * (1 + allow_neg_eigval),
    )
    return fla_cases.kda(fla_cases.unit(q), fla_cases.unit(k), v, g, beta, state=None)


def chunk_delta_rule(q, k, v, beta, use_qk_l2norm_in_kernel, **unset):
    if use_qk_l2norm_in_kernel:
        q, k = fla_cases.unit(q), fla_cases.unit(k)
    return fla_cases.delta(q, k, v, beta, None, None)


def chunk_gla(q, k, v, g=None, gk=None, **unset):
    return fla_cases.gla(q, k, v, gk if g is None else g, None, None)


update_layer_cache = get_layer_cache
fused_recurrent_gated_delta_rule, fused_recurrent_kda = chunk_gated_delta_rule, chunk_kda
fused_recurrent_delta_rule, fused_recurrent_gla = chunk_delta_rule, chunk_gla
