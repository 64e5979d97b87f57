"""Mamba-2's scan in plain PyTorch, one token at a time."""

import math

import torch
from torch import Tensor
from torch.nn.functional import silu

from linattn.reference._scans import common_state_dtype, scan_tokens


def ssd(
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
    A_is_log: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See :func:`linattn.models.ssd`."""
    heads, value_dim, key_dim = *x.shape[2:], B.size(3)

    def step(h: Tensor, x: Tensor, dt: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        B, C = (y.view(-1, 1, key_dim) for y in rest[:2])
        B, C = (y.repeat_interleave(heads // y.size(0), 0) for y in (B, C))
        x = x.view(heads, value_dim)
        dt = dt if dt_bias is None else dt + dt_bias.to(h.dtype)
        dt = (torch.logaddexp(dt, torch.zeros_like(dt)) if dt_softplus else dt).clamp(*dt_limit)
        rate = -A.to(h.dtype).exp() if A_is_log else A.to(h.dtype)
        h = (dt * rate).exp()[:, None, None] * h + (dt[:, None] * x)[:, :, None] * B
        y = (h * C).sum(2) if D is None else (h * C).sum(2) + D.to(h.dtype).reshape(heads, -1) * x
        return y.flatten() if z is None else y.flatten() * silu(rest[2]), h

    tokens = [y.flatten(2).contiguous() for y in (x, dt, B, C, z) if y is not None]
    empty = x.new_zeros(heads, value_dim, key_dim, dtype=common_state_dtype(x, B, C))
    y, state = scan_tokens(step, tokens, empty, initial_states, key_padding_mask, cu_seqlens)
    return (y.view(x.shape), state) if return_final_states else y.view(x.shape)
