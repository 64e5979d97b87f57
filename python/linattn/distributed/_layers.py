"""Each layer's ``forward`` on one rank's slice.

All follow one plan. A rank runs the tokens that it hands on from an empty state, the ranks fold
those states, and each then runs its whole slice from the state before it. What looks back only a
few tokens, as a convolution or a window does, gets those tokens instead.
"""

from typing import Any

import torch
from torch import Tensor

from linattn._core.dtypes import state_dtype, widen, without_autocast
from linattn._core.padding import ignored_tokens, zeroed
from linattn._ops.states import WindowState
from linattn._ops.window import windowed_attention_with_state
from linattn.distributed._attention import attend, operands, summarize
from linattn.distributed._exchange import state_before, tokens_before
from linattn.distributed._slices import Slice
from linattn.models import gated_delta_rule, gated_scan, mamba3, ssd
from linattn.nn import GatedDeltaNet, LinearAttention, Mamba2, Mamba3, WindowedAttention
from linattn.nn._mamba3 import in_range, undecayed
from linattn.nn._options import merge_heads, split_heads
from linattn.nn._other_convolution import count_taps


def run_linear(layer: LinearAttention, x: Tensor, mask: Tensor | None, part: Slice) -> Tensor:
    q, k, v = layer._project(x)
    names = ("feature_map", "normalize", "eps", "scale")
    options = {name: getattr(layer, name) for name in names}
    tokens, options, per_key = operands(q, k, v, options | _ungated(mask), part.cu_seqlens)
    return layer._merge(attend(*tokens, layer.is_causal, options, per_key, part).to(q.dtype))


def run_windowed(layer: WindowedAttention, x: Tensor, mask: Tensor | None, part: Slice) -> Tensor:
    """The linear state is the sum, over earlier ranks, of the tokens that left the window there."""
    q, k, v = layer._project(x)
    run = layer._with_options(windowed_attention_with_state)
    held, unfilled = tokens_before(
        part, [merge_heads(k), merge_heads(v)], mask, first=layer.sinks, last=layer.window
    )
    keys, values = (split_heads(y, layer.head_dim) for y in held)
    no_query = q.new_zeros(*q.shape[:2], *keys.shape[2:])
    window = run(no_query, keys, values, key_padding_mask=unfilled)[1]

    # The history of the sequence that is handed on: the held tokens, if they are its, and its own.
    keys, values = (torch.cat([a, part.handed_on(b, 2)], 2) for a, b in ((keys, k), (values, v)))
    own = x.new_zeros(x.shape[:2], dtype=torch.bool) if mask is None else mask
    ignored = torch.cat([unfilled | (not part.is_crossed), part.handed_on(own)], 1)
    before = state_before(part, _sum_beyond_window(layer, keys, values, ignored))
    fields = (before[..., :-1], before[..., -1], *window[2:])
    state = WindowState(*map(part.with_later_sequences, fields))
    out = run(q, k, v, state, key_padding_mask=mask, cu_seqlens=part.cu_seqlens)[0]
    return layer._merge(out.to(q.dtype))


def _sum_beyond_window(layer: WindowedAttention, k: Tensor, v: Tensor, ignored: Tensor) -> Tensor:
    """The linear state of the tokens that are neither sinks nor in the last token's window."""
    counts = (~ignored).cumsum(1)
    ignored = ignored | (counts <= layer.sinks) | (counts > counts[:, -1:] - layer.window)
    options = {"feature_map": layer.feature_map, "normalize": True, "eps": layer.eps, "scale": None}
    tokens, options, per_key = operands(k[:, :, :0], k, v, options | _ungated(ignored), None)
    return summarize(*tokens, options, per_key)[0]


def _ungated(mask: Tensor | None) -> dict[str, Any]:
    return {"key_padding_mask": mask, "log_decay": None, "beta": None}


def run_block(layer: GatedDeltaNet | Mamba2, x: Tensor, mask: Tensor | None, part: Slice) -> Tensor:
    options: Any = {"key_padding_mask": mask, "cu_seqlens": part.cu_seqlens}
    ignored = ignored_tokens(x, **options)
    mixed, z, gates = layer._project(zeroed(x, ignored))

    conv = layer._convolution()
    reach = count_taps(layer.conv1d, layer.conv_size) - 1
    (inputs,), unfilled = tokens_before(part, [mixed], mask, last=reach)
    history = part.with_later_sequences(conv.step(inputs, None, unfilled, None, activation=None)[1])
    mixed = conv.step(mixed, history, activation="silu", **options)[0]

    own, own_mask, *own_gates = map(part.handed_on, (mixed, mask, *gates))
    local = layer._recur_in_range(own, tuple(own_gates), None, True, key_padding_mask=own_mask)[1]
    assert local is not None
    crossed = map(part.crossed, (mixed, mask, *gates))
    if isinstance(layer, Mamba2):
        transition = _total_decay(layer, *crossed).expand(*local.shape[:3], 1)
    else:
        transition = _delta_transition(layer, *crossed)
    kv = part.with_later_sequences(state_before(part, local, transition))
    out = layer._recur_in_range(mixed, gates, kv, False, **options)[0]
    return layer._project_back(layer._normalize(out, z), ignored)


def run_mamba3(layer: Mamba3, x: Tensor, mask: Tensor | None, part: Slice) -> Tensor:
    """The angles come first, since they rotate the keys. Then the last key and value before this
    rank are known, which its first token writes once more."""
    options: Any = {"key_padding_mask": mask, "cu_seqlens": part.cu_seqlens}
    ignored = ignored_tokens(x, **options)
    tokens = layer._project(zeroed(x, ignored))

    turned = _sum_of_kept(*map(part.handed_on, (tokens.turns, mask)))
    start = part.with_later_sequences(state_before(part, turned[:, None, None])[:, 0, 0])
    q, k, v = layer._operands(tokens, gated_scan(*undecayed(tokens.turns), start, **options)[0])

    ends = tokens_before(part, [k.flatten(2), v.flatten(2)], mask, last=1)[0]
    key, value = (
        widen(y[:, 0]).unflatten(1, z.shape[2:]) for y, z in zip(ends, (k, v), strict=True)
    )
    empty = key.new_zeros(key.size(0), *key.shape[-2:], value.size(-1))
    first = (empty, key, value) if part.is_crossed else None
    own = map(part.handed_on, (q.detach(), k, v, *tokens.gates))
    local = in_range(mamba3, *own, 1.0, first, True, key_padding_mask=part.handed_on(mask))[1]
    assert local is not None
    decay = _sum_of_kept(*map(part.crossed, (tokens.gates[0], mask))).exp()
    kv = state_before(part, local.kv, decay[..., None, None].expand(*empty.shape[:3], 1))
    state = tuple(map(part.with_later_sequences, (kv, key, value)))
    out = in_range(mamba3, q, k, v, *tokens.gates, 1.0, state, **options)[0]
    return layer._project_back(layer._gate(out, v, tokens.z), ignored)


def _sum_of_kept(x: Tensor, mask: Tensor | None) -> Tensor:
    return zeroed(x, mask).sum(1)


def _delta_transition(
    layer: GatedDeltaNet, mixed: Tensor, mask: Tensor | None, *gates: Tensor
) -> Tensor:
    """``[B, H, K, K]``: what becomes of the identity as a state, if all values are 0."""
    q, k, v = layer._split(mixed)
    size = k.size(3)
    identity = torch.eye(size, dtype=state_dtype(v.dtype), device=v.device)
    transition = gated_delta_rule(
        q.detach(),
        k,
        v.new_zeros(*v.shape[:3], size),
        gates[0],
        gates[1],
        initial_state=identity.expand(v.size(0), v.size(2), size, size),
        output_final_state=True,
        key_padding_mask=mask,
        **layer._rule_options(),
    )[1]
    assert transition is not None
    return transition


def _total_decay(layer: Mamba2, mixed: Tensor, mask: Tensor | None, *gates: Tensor) -> Tensor:
    """``[B, H, 1, 1]``: what becomes of a state of one 1 for each head, if all inputs are 0."""
    dt, A_log = map(widen, gates)
    zeros = dt.new_zeros(*dt.shape, 1)
    options: Any = layer._scan_options() | {"D": None}
    with without_autocast(mixed):
        return ssd(
            zeros,
            dt,
            A_log,
            zeros,
            zeros,
            initial_states=dt.new_ones(dt.size(0), dt.size(2), 1, 1),
            return_final_states=True,
            key_padding_mask=mask,
            **options,
        )[1]
