"""The diagonal scans in plain PyTorch, one token at a time, for :mod:`linattn.reference`."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu

_Pair = tuple[Tensor, Tensor]


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """See :func:`linattn.models.selective_scan`."""
    group_size = x.size(2) // B.size(2)

    def step(h: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, *z: Tensor) -> _Pair:
        dt = dt if dt_bias is None else dt + dt_bias.to(h.dtype)
        dt = (torch.logaddexp(dt, torch.zeros_like(dt)) if dt_softplus else dt).clamp(*dt_limit)
        B, C = B.repeat_interleave(group_size, 0), C.repeat_interleave(group_size, 0)
        h = (dt[:, None] * A.to(h.dtype)).exp() * h + (dt * x)[:, None] * B
        y = (h * C).sum(1) if D is None else (h * C).sum(1) + D.to(h.dtype) * x
        return y * silu(z[0]) if z else y, h

    tokens = [x, dt, B, C] if z is None else [x, dt, B, C, z]
    empty = x.new_zeros(A.shape, dtype=common_state_dtype(x, B, C))
    y, state = scan_tokens(step, tokens, empty, initial_states, key_padding_mask, cu_seqlens)
    return (y, state) if return_final_states else y


def gated_scan(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """See :func:`linattn.models.gated_scan`."""

    def step(h: Tensor, x: Tensor, g: Tensor) -> _Pair:
        h = g.exp() * h + x
        return h, h

    empty = x.new_zeros(x.size(2), dtype=common_state_dtype(x))
    out, state = scan_tokens(step, [x, g], empty, initial_state, key_padding_mask, cu_seqlens)
    return out, state if output_final_state else None


def rwkv4(
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """See :func:`linattn.models.rwkv4`."""

    def add(n: Tensor, d: Tensor, m: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add ``exp(k)·v`` to the numerator ``exp(m)·n``, and ``exp(k)`` to ``exp(m)·d``."""
        top = torch.where(m > k, m, k)
        past, new = (m - top).exp(), (k - top).exp()
        return past * n + new * v, past * d + new, top

    def step(state: Tensor, v: Tensor, k: Tensor) -> _Pair:
        n, d, m = state
        numerator, denominator, _ = add(n, d, m, k + u.to(k.dtype), v)
        return numerator / denominator, torch.stack(add(n, d, m + w.to(k.dtype), k, v))

    empty = v.new_tensor([[0], [0], [-math.inf]], dtype=common_state_dtype(k, v)).expand(
        3, v.size(2)
    )
    out, state = scan_tokens(step, [v, k], empty, initial_state, key_padding_mask, cu_seqlens)
    return out, state if output_final_state else None


def common_state_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32


def scan_tokens(
    step: Callable[..., _Pair],
    tokens: Sequence[Tensor],
    empty: Tensor,
    initial: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
) -> _Pair:
    """``y, state = step(state, *token)`` along each sequence. The output is like ``tokens[0]``."""
    batch, length, channels = tokens[0].shape
    offsets = [b * length for b in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    states = empty.expand(len(offsets) - 1, *empty.shape) if initial is None else initial
    states = states.to(empty.dtype)
    rows = list(zip(*(x.to(empty.dtype).flatten(0, 1) for x in tokens), strict=True))
    ignored = [False] * len(rows) if mask is None else mask.flatten().tolist()
    out, finals = [empty.new_zeros(channels)] * len(rows), []
    for state, (begin, end) in zip(states, pairwise(offsets), strict=True):
        for t in range(begin, end):
            if not ignored[t]:
                out[t], state = step(state, *rows[t])
        finals.append(state)
    y = torch.stack(out).view(tokens[0].shape) if out else tokens[0]
    return y.to(tokens[0].dtype), torch.stack(finals) if finals else states
