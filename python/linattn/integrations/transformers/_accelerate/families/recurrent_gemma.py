"""RecurrentGemma's recurrent block, on ``models.gated_scan`` and the convolution.

The states are attributes of the modules, not part of the cache: ``conv1d_state``,
``[B, C, W - 1]``, and ``recurrent_states``, ``[B, C]``. A token at position 0 starts afresh.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from linattn import models
from linattn._core.dtypes import state_dtype, without_autocast
from linattn._ops.convolution import causal_conv1d_step

from ..convolution import continue_convolution, weight_and_bias
from ..family import Family
from ..layer_call import LayerCall, layer_call
from ..relay import PADDING

_DECAY_POWER = 8  # c in Griffin's a = sigmoid(Λ) ** (c·r)


def for_padding(given: dict[str, Any], padding: Tensor) -> dict[str, Any]:
    """The arguments to change in a padded call of the model. Its blocks are given only the softmax
    layers' mask, and its own positions would count the padding."""
    mask = given["attention_mask"]
    if given.get("position_ids") is not None or not isinstance(mask, Tensor):
        return {PADDING: padding}
    positions = ((mask != 0).cumsum(1) - 1).clamp(min=0)[:, -padding.size(1) :]
    return {PADDING: padding, "position_ids": positions.to(padding.device)}


def recurrent_block(
    layer: Any,
    input_states: Tensor,
    position_ids: Tensor,
    attention_mask: Any,
    use_cache: bool = True,
    **options: Any,
) -> tuple[Tensor, None]:
    """``RecurrentGemmaRecurrentBlock.forward``."""
    call, x = layer_call(options), layer.linear_x(input_states)
    state = layer.conv1d_state
    if not use_cache or state is None or state.shape[:2] != (x.size(0), x.size(2)):
        state = layer.rg_lru.recurrent_states = None
    x, state = _convolve(layer.conv_1d, x, state, _is_first(position_ids, call), call)
    layer.conv1d_state = state if use_cache else None
    gate = layer.act_fn(layer.linear_y(input_states))
    return layer.linear_out(layer.rg_lru(x, position_ids, **options) * gate), None


def rg_lru(layer: Any, activations: Tensor, position_ids: Tensor, **options: Any) -> Tensor:
    """``RecurrentGemmaRglru.forward``: ``h ← a·h + sqrt(1 - a²)·i·x``, and ``h = i·x`` at first."""
    from transformers.models.recurrent_gemma.modeling_recurrent_gemma import SqrtBoundDerivative

    call, dtype = layer_call(options), state_dtype(activations.dtype)
    heads = activations.unflatten(2, (layer.num_attention_heads, -1))

    def gate(weight: Tensor, bias: Tensor) -> Tensor:
        return (torch.einsum("bthi,hio->btho", heads, weight) + bias).flatten(2).to(dtype).sigmoid()

    rate = -_DECAY_POWER * softplus(layer.recurrent_param.to(dtype))
    log_a = rate * gate(layer.recurrent_gate_weight, layer.recurrent_gate_bias)
    log_a = log_a.masked_fill(_is_first(position_ids, call).unsqueeze(2), -torch.inf)
    x = activations * gate(layer.input_gate_weight, layer.input_gate_bias)
    x = x * SqrtBoundDerivative.apply(1 - (2 * log_a).exp())

    state = layer.recurrent_states
    with without_autocast(x):  # which would round x
        if state is not None and call.can_step(x, state):
            h = models.gated_scan_step(x, log_a, state, key_padding_mask=call.padding)
        else:
            start = call.start(None if state is None else state.to(x.device, dtype))
            scan = partial(models.gated_scan, initial_state=start, output_final_state=True)
            h, layer.recurrent_states = call.run(scan, x, log_a)
    return h.to(activations.dtype)


def _is_first(position_ids: Tensor, call: LayerCall) -> Tensor:
    """``[B or 1, T]``: the first token of each sequence and of each document."""
    first = position_ids == 0
    if call.documents is not None:
        first = first | (call.documents.positions(call.padding) == 0)
    return first if call.padding is None else first & ~call.padding


def _convolve(
    conv: Any, x: Tensor, state: Tensor | None, first: Tensor, call: LayerCall
) -> tuple[Tensor, Tensor]:
    weight, bias = weight_and_bias(conv, x)
    if state is None:
        return continue_convolution(x, weight, bias, None, call)
    restarts = first.any(1).view(-1, 1, 1)
    if call.can_step_convolution(x, state):
        state.masked_fill_(restarts, 0)
        with without_autocast(x):
            return causal_conv1d_step(x, weight, bias, state, key_padding_mask=call.padding), state
    return continue_convolution(x, weight, bias, state.to(x.device).masked_fill(restarts, 0), call)


FAMILY = Family(
    layers={"RecurrentGemmaRecurrentBlock": recurrent_block},
    parts={"RecurrentGemmaRglru": rg_lru},
    read_directly={"RecurrentGemmaRecurrentBlock": "conv_1d"},
)
