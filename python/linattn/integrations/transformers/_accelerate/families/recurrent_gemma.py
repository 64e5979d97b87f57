"""RecurrentGemma's recurrent block, on ``models.gated_scan`` and the convolution.

The untouched modules keep the states in attributes. Ours keep them in the cache, as every other
hybrid does, so that they follow its beams and belong to one conversation.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from linattn import models
from linattn._core.dtypes import state_dtype, without_autocast

from ..._calls.caches import RecurrentCache, cached_layer_idx, find_cache, holds_tokens
from ..convolution import convolve
from ..family import Family
from ..layer_call import LayerCall, Result, layer_call
from ..scan import scan_through_cache

_DECAY_POWER = 8  # c in Griffin's a = sigmoid(Λ) ** (c·r)


def number_blocks(model: Any) -> None:
    """Give each recurrent block of a ``RecurrentGemmaModel`` the number of its cache layer."""
    for index, layer in enumerate(model.layers):
        for module in layer.modules():
            if hasattr(module, "conv_1d"):
                module.layer_idx = index


def prepare_call(model: Any, cache: Any) -> None:
    """Refuse a cache that holds keys but no recurrent states, as an untouched model leaves it."""
    if model._linattn_layer_idx is None:  # the blocks in a pickle of 0.2.0 have no numbers
        number_blocks(model)
        model._linattn_layer_idx = model.config.layer_types.index("linear_attention")
    if cache is None or holds_tokens(cache, model._linattn_layer_idx):
        return
    if any(x.get_seq_length() > 0 for x in cache.layers if not hasattr(x, "conv_states")):
        raise ValueError(
            "linattn: cannot continue from this cache, since the RecurrentGemma that filled it "
            "kept the recurrent states in its modules; run the tokens again with a new cache"
        )


def recurrent_block(
    layer: Any,
    input_states: Tensor,
    position_ids: Tensor,
    attention_mask: Any,
    use_cache: bool = True,
    **options: Any,
) -> tuple[Tensor, None]:
    """``RecurrentGemmaRecurrentBlock.forward``."""
    cache, layer_idx = find_cache(options), cached_layer_idx(layer)
    if cache is not None and layer_idx is None:
        raise ValueError(
            "linattn: a block of RecurrentGemma can use a cache only in a model that was "
            "accelerated as a whole"
        )
    options |= {"cache": cache, "layer_idx": layer_idx, "activation": None}
    x = convolve(layer.conv_1d, layer.linear_x(input_states).mT, **options).mT
    gate = layer.act_fn(layer.linear_y(input_states))
    return layer.linear_out(layer.rg_lru(x, position_ids, **options) * gate), None


def rg_lru(
    layer: Any,
    activations: Tensor,
    position_ids: Tensor,
    cache: RecurrentCache | None = None,
    layer_idx: int = 0,
    **options: Any,
) -> Tensor:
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

    state = None if cache is None else cache.get_recurrent_state(layer_idx)
    with without_autocast(x):  # which would round x
        if state is not None and call.can_step(x, state):
            h = models.gated_scan_step(x, log_a, state, key_padding_mask=call.padding)
        else:
            h = scan_through_cache(_scan, (x, log_a), cache, layer_idx, call)
    return h.to(activations.dtype)


def _scan(
    x: Tensor,
    log_a: Tensor,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    **options: Any,
) -> Result:
    return models.gated_scan(
        x, log_a, initial_state=initial_states, output_final_state=return_final_states, **options
    )


def _is_first(position_ids: Tensor, call: LayerCall) -> Tensor:
    """``[B or 1, T]``: the first token of each sequence and of each document."""
    first = position_ids == 0
    if call.documents is not None:
        first = first | (call.documents.positions(call.padding) == 0)
    return first if call.padding is None else first & ~call.padding


FAMILY = Family(
    layers={"RecurrentGemmaRecurrentBlock": recurrent_block},
    parts={"RecurrentGemmaRglru": rg_lru},
    bypassed={"RecurrentGemmaRglru": "_rnn_scan"},
    read_directly={"RecurrentGemmaRecurrentBlock": "conv_1d"},
)
