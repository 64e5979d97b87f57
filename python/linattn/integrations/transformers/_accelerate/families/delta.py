"""Gated DeltaNet and KDA, as in Qwen3.5 and Kimi Linear, on ``models.gated_delta_rule``.

Spare keyword arguments are whatever the model was called with. The untouched functions ignore
them, and so does ours.
"""

from functools import partial
from typing import Any

from torch import Tensor

from linattn import models
from linattn._core.dtypes import state_dtype
from linattn._core.torch_private import member
from linattn._pickles import pickled

from ..convolution import convolve_tokens
from ..family import Family, Slot
from ..layer_call import Result, decode_call, layer_call

_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_LIKE_QWEN3_5 = ("Qwen3_5", "Qwen3_5Moe", "Qwen4Text", "Qwen4MoeText", "Qwen4ExpText", "LaraMini")


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> Result:
    """Gated DeltaNet, or KDA if g has a decay per channel.

    The layer copies the returned state into its cache, which costs nothing after a step in place.
    """
    call, dtype, is_kda = layer_call(options), state_dtype(value.dtype), g.dim() == 4
    tokens = (query, key, value, g.to(dtype), beta.to(dtype))
    if initial_state is not None and call.can_step(value, initial_state):
        step = models.kda_step if is_kda else models.gated_delta_rule_step
        out = step(
            *tokens,
            initial_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            key_padding_mask=call.padding,
        )
        return out, initial_state
    rule = partial(
        models.kda if is_kda else models.gated_delta_rule,
        initial_state=call.start(initial_state),
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )
    return call.run_next(rule, *tokens)


def gated_delta_step(
    layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **options: Any
) -> Tensor | None:
    """Qwen3.5's whole layer as an in-place step, whose gates the kernel computes."""
    found = decode_call(layer, hidden_states, cache, attention_mask, options)
    if found is None:
        return None
    (call, state), (rows, length, _) = found, hidden_states.shape
    mixed, z, b, a = (member(layer, name)(hidden_states) for name in _PROJECTIONS)
    conv = member(layer, "conv1d")
    mixed = convolve_tokens(conv, mixed, cache, layer.layer_idx, layer.activation, call)
    q, k, v = mixed.split_with_sizes((layer.key_dim, layer.key_dim, layer.value_dim), 2)
    keys, size = (rows, length, layer.num_k_heads, layer.head_k_dim), layer.head_v_dim
    out = models.gated_delta_rule_step(
        q.view(keys),
        k.view(keys),
        v.view(rows, length, layer.num_v_heads, size),
        a,
        b,
        state,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        A_log=member(layer, "A_log"),
        dt_bias=member(layer, "dt_bias"),
        use_beta_sigmoid_in_kernel=True,
        key_padding_mask=call.padding,
    )
    out = member(layer, "norm")(out.reshape(-1, size), z.reshape(-1, size))
    return member(layer, "out_proj")(out.reshape(rows, length, layer.value_dim))


@pickled
class DeltaRule(Slot):
    set_by_the_layer = (
        "g",
        "beta",
        "initial_state",
        "output_final_state",
        "use_qk_l2norm_in_kernel",
    )

    def forward(self, *args: Any, **kwargs: Any) -> Result:
        return delta_rule(*args, **kwargs)


FAMILY = Family(
    slots={
        "chunk_gated_delta_rule": DeltaRule,
        "fused_recurrent_gated_delta_rule": DeltaRule,
        "chunk_kda": DeltaRule,
        "fused_recurrent_kda": DeltaRule,
    },
    shortcuts={f"{name}GatedDeltaNet": gated_delta_step for name in _LIKE_QWEN3_5},
)
