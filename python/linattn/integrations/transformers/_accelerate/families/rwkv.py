"""The blocks of RWKV-4 in ``transformers``, on ``models.rwkv4`` and the convolution.

The model's ``state`` is five tensors of ``[B, C, layers]``, which each call updates in place: the
last input of the channel mixing and of the time mixing, then the recurrence's numerator,
denominator and exponent.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from linattn import models
from linattn._core.dtypes import state_dtype, without_autocast
from linattn._ops.convolution import causal_conv1d_step, causal_conv1d_with_state

from ..family import Family
from ..layer_call import LayerCall, layer_call
from ..submodules import on_each_document, plain

State = Sequence[Tensor] | None


def block(
    layer: Any,
    hidden: Tensor,
    state: State = None,
    use_cache: bool = False,
    output_attentions: bool = False,
    **options: Any,
) -> tuple[Tensor, State, Tensor | None]:
    """``RwkvBlock.forward``, which hands the call on to its two halves."""
    is_checkpointed = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    if is_checkpointed and state is not None:  # the block would run again from its final state
        raise ValueError("linattn: gradient checkpointing needs use_cache=False and no state")
    if layer.layer_id == 0:
        hidden = layer.pre_ln(hidden)
    attention = layer.attention(layer.ln1(hidden), state=state, use_cache=use_cache, **options)[0]
    hidden = hidden + attention
    hidden = hidden + layer.feed_forward(layer.ln2(hidden), state=state, **options)[0]
    return hidden, state, attention if output_attentions else None


def time_mixing(
    layer: Any, hidden: Tensor, state: State = None, use_cache: bool = False, **options: Any
) -> tuple[Tensor, State]:
    """``RwkvSelfAttention.forward``."""
    call = layer_call(options)
    mixes = (layer.time_mix_key, layer.time_mix_value, layer.time_mix_receptance)
    last = None if state is None else state[1][..., layer.layer_id]
    for_key, for_value, for_gate = _mixed(layer, hidden, mixes, last, call)
    stored = None if state is None else [x[..., layer.layer_id] for x in state[2:]]
    mean = _weighted_mean(layer, layer.key(for_key), layer.value(for_value), stored, call)
    return layer.output(layer.receptance(for_gate).sigmoid() * mean), state


def channel_mixing(
    layer: Any, hidden: Tensor, state: State = None, **options: Any
) -> tuple[Tensor, State]:
    """``RwkvFeedForward.forward``."""
    mixes = (layer.time_mix_key, layer.time_mix_receptance)
    last = None if state is None else state[0][..., layer.layer_id]
    for_key, for_gate = _mixed(layer, hidden, mixes, last, layer_call(options))
    value = layer.value(layer.key(for_key).relu().square())
    return layer.receptance(for_gate).sigmoid() * value, state


def _mixed(
    layer: Any, x: Tensor, mixes: tuple[Tensor, ...], last: Tensor | None, call: LayerCall
) -> list[Tensor]:
    """``mix·x[t] + (1 - mix)·x[t - 1]`` for each mix. ``last``, ``[B, C]``, is the token before
    the first, and is overwritten with this call's last."""
    previous = _shifted(layer, x, None if last is None else last.unsqueeze(2), call)
    difference = x - previous
    return [torch.addcmul(previous, mix, difference) for mix in mixes]


def _shifted(layer: Any, x: Tensor, last: Tensor | None, call: LayerCall) -> Tensor:
    """x[t - 1], from a convolution with the taps (1, 0), which skips padding and stays within each
    document, unless the layer's ``time_shift`` is hooked or replaced. ``last`` is its state."""
    shift = torch.eye(1, 2, dtype=x.dtype, device=x.device).expand(x.size(2), 2)
    is_plain = plain(layer.time_shift, nn.ZeroPad2d) is not None
    with without_autocast(x):
        if is_plain and last is not None and call.can_step_convolution(x, last):
            return causal_conv1d_step(x, shift, None, last, key_padding_mask=call.padding)
        start = call.start(None if last is None else last.to(x.dtype))
        convolution = partial(causal_conv1d_with_state, weight=shift, bias=None, state=start)
        previous, final = call.run(convolution, x)
    if not is_plain:
        past = None if start is None else start.mT
        previous = on_each_document(layer.time_shift, x, past, 1, call)
    if last is not None:
        last.copy_(final)
    return previous


def _weighted_mean(layer: Any, k: Tensor, v: Tensor, stored: State, call: LayerCall) -> Tensor:
    dtype = state_dtype(v.dtype)
    w, u = -layer.time_decay.to(dtype).exp(), layer.time_first.to(dtype)
    state: Any = None if stored is None else torch.stack(list(stored), 1).to(dtype)
    if state is not None and call.can_step(v, state):
        mean = models.rwkv4_step(k, v, w, u, state, key_padding_mask=call.padding)
    else:
        recurrence = partial(
            models.rwkv4,
            w=w,
            u=u,
            initial_state=call.start(state),
            output_final_state=stored is not None,
        )
        mean, state = call.run(recurrence, k, v)
    for i, part in enumerate(stored or ()):
        part.copy_(state[:, i])
    return mean


def reorder_state(_model: Any, state: Sequence[Tensor], beam_idx: Tensor) -> list[Tensor]:
    """``_reorder_cache``, which beam search calls for a cache that is no ``Cache``."""
    return [x.index_select(0, beam_idx.to(x.device)) for x in state]


FAMILY = Family(
    layers={"RwkvBlock": block},
    parts={"RwkvSelfAttention": time_mixing, "RwkvFeedForward": channel_mixing},
    bypassed={"RwkvSelfAttention": "extract_key_value"},
    # These two drop the mask as well as the keywords.
    carriers={"RwkvForCausalLM": "output_attentions", "RwkvModel": "output_attentions"},
    heads={"RwkvModel": "RwkvForCausalLM"},
    methods={"RwkvForCausalLM": {"_reorder_cache": reorder_state}},
)
