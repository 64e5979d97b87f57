"""The recurrences of well-known models, each in its own conventions.

Tokens are ``[B, T, heads, D]``. ``cu_seqlens`` packs sequences, as in :func:`linear_attention`. All
but :func:`ssd` return ``(out, state)``, where ``state`` is ``[N, H, K, V]`` in float32 (float64 for
float64 inputs) if ``output_final_state``, and else None. A ``scale`` of None is ``K ** -0.5``.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from linattn._functional import linear_attention, linear_attention_with_state

__all__ = ["gated_delta_rule", "gla", "retention", "rwkv6", "ssd"]

_Result = tuple[Tensor, Tensor | None]


def retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    gamma: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> _Result:
    """RetNet: ``S ← gamma·S + kvᵀ``, with ``gamma[h] = 1 - 2 ** (-5 - h)`` by default.

    q and k come already rotated, and the group norm is the caller's.
    """
    _check_layout(q=q, k=k, v=v)
    heads = torch.arange(v.size(2), dtype=_exact(v), device=v.device)
    g = torch.log1p(-torch.exp2(-5 - heads)) if gamma is None else gamma.to(heads.dtype).log()
    return _attend(
        q, k, v, g, initial_state, output_final_state, scale=scale, cu_seqlens=cu_seqlens
    )


def gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> _Result:
    """Gated linear attention: ``S ← diag(exp g)·S + kvᵀ``, with g ``[B, T, H, K]``."""
    _check_layout(q=q, k=k, v=v, g=g)
    return _attend(
        q, k, v, g, initial_state, output_final_state, scale=scale, cu_seqlens=cu_seqlens
    )


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> _Result:
    """Gated DeltaNet, with flash-linear-attention's arguments: ``S ← exp(g)·S``, and then
    ``S ← S + beta·k(v - Sᵀk)ᵀ``. g and beta are ``[B, T, H]``; q and k may have fewer heads than v.
    """
    _check_layout(q=q, k=k, v=v)
    return _attend(
        q, k, v, g, initial_state, output_final_state, scale=scale, cu_seqlens=cu_seqlens,
        beta=_heads_first(beta), feature_map="l2norm" if use_qk_l2norm_in_kernel else "identity",
    )  # fmt: skip


def rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> _Result:
    """RWKV-6: ``out = rᵀ(S + diag(u)·kvᵀ)``, and then ``S ← diag(exp w)·S + kvᵀ``.

    w is the log decay, ``[B, T, H, K]``: ``-exp`` of what the layer computes. u is the ``[H, K]``
    bonus. The model itself has no scale, so that is 1 by default.
    """
    _check_layout(r=r, k=k, v=v, w=w)
    if u.shape != r.shape[2:]:
        raise ValueError(f"linattn: u must have shape {list(r.shape[2:])}, got {list(u.shape)}")
    scale = r.size(3) ** -0.5 if scale is None else scale
    r, k, v = (_without_tail(x, cu_seqlens) for x in (r, k, v))
    bonus = scale * (r * u * k).sum(3, keepdim=True) * v

    # A token reads before it writes, so each r reads one place early. The first of each sequence
    # reads the initial state instead. One row more stands in for the first of an empty sequence.
    batch, length = r.shape[:2]
    offsets = (
        torch.arange(batch + 1, device=r.device) * length if cu_seqlens is None else cu_seqlens
    )
    firsts = torch.where(offsets[1:] > offsets[:-1], offsets[:-1], batch * length).long()
    rows = pad(r.flatten(0, 1), (0, 0, 0, 0, 0, 1))
    early, state = _attend(
        rows.index_fill(0, firsts, 0)[1:].view(r.shape), k, v, w, initial_state, output_final_state,
        scale=scale, cu_seqlens=cu_seqlens,
    )  # fmt: skip
    read = early.new_zeros(len(firsts), *early.shape[2:])
    if initial_state is not None:
        read = (scale * (rows[firsts, :, :, None].to(_exact(r)) * initial_state).sum(2)).to(read)
    out = pad(early.flatten(0, 1), (0, 0, 0, 0, 1, 0)).index_copy(0, firsts, read)[:-1]
    return _without_tail(out.view(early.shape) + bonus, cu_seqlens).to(early.dtype), state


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
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba-2's selective state space: ``h ← exp(dt·A)·h + dt·xBᵀ`` and ``y = hC + D·x``.

    Args:
        x: ``[batch, T, H, P]``, as is z, which multiplies y by ``silu(z)``.
        dt: ``[batch, T, H]``. It goes through ``dt_bias`` ``[H]``, softplus and ``dt_limit``.
        A: ``[H]``, not positive.
        B, C: ``[batch, T, groups, N]``, where the groups divide H.
        D: ``[H]`` or ``[H, P]``.
        initial_states: ``[sequences, H, P, N]``.

    Returns:
        y, or with ``return_final_states`` also the last h.
    """
    _check_layout(x=x, B=B, C=C)
    if dt.shape != x.shape[:3] or A.shape != x.shape[2:3]:
        raise ValueError(
            f"linattn: dt and A must have shapes {list(x.shape[:3])} and {[x.size(2)]}, "
            f"got {list(dt.shape)} and {list(A.shape)}"
        )
    x, dt = _without_tail(x, cu_seqlens), _without_tail(dt, cu_seqlens)
    dt = dt.to(_exact(x)) if dt_bias is None else dt.to(_exact(x)) + dt_bias
    dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    y, state = _attend(
        C, B, (x * dt[..., None]).to(x.dtype), dt * A,
        None if initial_states is None else initial_states.mT, return_final_states,
        scale=1.0, cu_seqlens=cu_seqlens,
    )  # fmt: skip
    if D is not None:
        y = y.addcmul(x, (D[:, None] if D.dim() == 1 else D).to(x.dtype))
    if z is not None:
        y = y * silu(_without_tail(z, cu_seqlens))
    return y if state is None else (y, state.mT)


def _exact(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _check_layout(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.dim() != 4:
            raise ValueError(f"linattn: {name} must be [B, T, heads, D], got {list(x.shape)}")


def _without_tail(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Zeros for the tokens past the last packed sequence, whatever they hold."""
    if cu_seqlens is None:
        return x
    tail = torch.arange(x.size(1), device=x.device) >= cu_seqlens[-1]
    return x.masked_fill(tail.view(-1, *[1] * (x.dim() - 2)), 0)


def _heads_first(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.dim() < 3 else x.transpose(1, 2)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    state: Tensor | None,
    returns_state: bool,
    **options: Any,
) -> _Result:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    options = {
        "feature_map": "identity",
        "normalize": False,
        "log_decay": _heads_first(g),
        **options,
    }
    if state is None and not returns_state:
        return linear_attention(q, k, v, is_causal=True, **options).transpose(1, 2), None
    kv = None if state is None else state.to(_exact(v))
    start = None if kv is None else (kv, kv.new_zeros(*kv.shape[:2], 0))
    out, final = linear_attention_with_state(q, k, v, start, **options)
    return out.transpose(1, 2), final.kv if returns_state else None
