"""Windowed attention in plain PyTorch, a sequence at a time, with every weight formed."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from linattn._core.dtypes import widen
from linattn._ops.features import FeatureMap, is_exponential
from linattn._ops.sinks import record_sinks
from linattn._ops.states import WindowState
from linattn.reference._heads import apply_feature_map, repeat_heads


def windowed_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """See :func:`linattn.windowed_attention`."""
    for name in {"window", "sinks"} & options.keys():  # so that the state stays small
        options[name] = min(options[name], key.size(2) + 1)
    return windowed_attention_with_state(query, key, value, **options)[0]


def windowed_attention_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: WindowState | None = None,
    *,
    window: int,
    sinks: int = 0,
    feature_map: FeatureMap | None = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, WindowState]:
    """See :func:`linattn.windowed_attention_with_state`."""
    batch, value_heads, length, value_dim = value.shape
    heads = max(value_heads, query.size(1))
    spans = [(b, slice(length)) for b in range(batch)]
    if cu_seqlens is not None:
        spans = [(0, slice(a, b)) for a, b in pairwise(cu_seqlens.tolist())]

    def phi(x: Tensor, heads: int) -> Tensor:
        mapped = widen(x)[..., :0] if feature_map is None else apply_feature_map(x, feature_map)
        return repeat_heads(mapped, heads)

    if state is not None:
        state = state.in_order(sinks)
    else:
        state = WindowState.zeros(
            len(spans),
            value_heads,
            key.size(3),
            value_dim,
            window=window,
            sinks=sinks,
            num_features=phi(key[:, :, :0], heads).size(3),
            num_key_heads=key.size(1),
            dtype=key.dtype,
            device=key.device,
        )
    scale = query.size(3) ** -0.5 if softmax_scale is None else softmax_scale
    log_weight = torch.as_tensor(linear_log_weight, dtype=state.kv.dtype, device=key.device)
    weight = repeat_heads(log_weight.exp().view(1, -1, 1, 1), heads)
    if sinks + window > 0 or (is_exponential(feature_map) and eps == 1e-6):
        eps = 0.0

    out = state.kv.new_zeros(batch, heads, length, value_dim)
    final = WindowState(*(torch.zeros_like(x) for x in state))
    for n, (b, tokens) in enumerate(spans):
        q = query[b : b + 1, :, tokens]
        kept = torch.ones_like(q[0, 0, :, 0], dtype=torch.bool)
        if key_padding_mask is not None:
            kept = ~key_padding_mask[b, tokens]

        # The history: what the state holds, and then the unmasked tokens.
        held = _filled_rows(int(state.length[n]), sinks, window)
        k, v = (
            torch.cat([old[n : n + 1, :, held], widen(new[b : b + 1, :, tokens][:, :, kept])], 2)
            for old, new in ((state.key, key), (state.value, value))
        )
        # Query t sees the history's first seen[t] keys: the near ones by softmax, the far by φ.
        index, seen = torch.arange(k.size(2), device=k.device), len(held) + kept.cumsum(0)[:, None]
        is_far = (sinks <= index) & (index < seen - window)
        is_near = (index < seen) & ~is_far

        scores = repeat_heads(widen(q), heads) * scale @ repeat_heads(k, heads).mT
        scores = scores.where(is_near, -math.inf)
        padded = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf)
        shift = padded.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
        phi_q, phi_k = phi(q, heads) * weight * (-shift).exp(), phi(k.to(key.dtype), value_heads)
        near, far = (scores - shift).exp(), (phi_q @ repeat_heads(phi_k, heads).mT).where(is_far, 0)
        kv, z = state.kv[n : n + 1], state.z[n : n + 1, ..., None]
        far_total = far.sum(-1, keepdim=True) + phi_q @ repeat_heads(z, heads)
        has_far = far_total != 0  # an empty linear part has no gradient either
        far_sum = far @ repeat_heads(v, heads) + phi_q @ repeat_heads(kv, heads)
        numerator = near @ repeat_heads(v, heads) + has_far * far_sum
        total = near.sum(-1, keepdim=True) + has_far * far_total + eps
        out[b, :, tokens] = (numerator / total.masked_fill(total == 0, 1))[0]

        evicted = (sinks <= index) & (index < k.size(2) - window)
        final.kv[n] = (kv + phi_k[:, :, evicted].mT @ v[:, :, evicted])[0]
        final.z[n] = state.z[n] + phi_k[0, :, evicted].sum(1)
        final.length[n] = count = min(k.size(2), sinks + window)
        for rows, x in ((final.key, k), (final.value, v)):
            rows[n, :, _filled_rows(count, sinks, window)] = x[0, :, ~evicted]
    return out.to(query.dtype), record_sinks(final, sinks)


def _filled_rows(length: int, sinks: int, window: int) -> list[int]:
    """Of a state that holds ``length`` tokens, oldest first."""
    in_window = max(length - sinks, 0)
    return [*range(length - in_window), *range(sinks + window - in_window, sinks + window)]
