"""The recurrences of well-known models, each in its own conventions.

Shapes use B for the batch, T for the length, H for the value heads, and K and V for the sizes of
keys and values. Hq and Hk are the query and key heads, shared as in
:func:`linattn.linear_attention`. N counts the sequences: B, or those packed by ``cu_seqlens``.

All but :func:`ssd` have these arguments:

- ``scale``: a float that multiplies the query. None is ``K ** -0.5``.
- ``initial_state``: S before the first token, ``[N, H, K, V]``. None is zeros.
- ``output_final_state``: whether to return S after the last token.
- ``cu_seqlens``: int32 or int64 ``[N + 1]``, the offsets of sequences packed into a batch of one.

They return the output in the tokens' dtype, and the final state or None. The state is float32, or
float64 for float64 inputs.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from linattn._functional import linear_attention, linear_attention_with_state
from linattn._state import state_dtype, widen
from linattn._transforms import autocast, without_autocast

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
    gamma: Tensor | float | None = None,
    cu_seqlens: Tensor | None = None,
) -> _Result:
    """RetNet: ``S ← gamma·S + kvᵀ`` and ``out = scale·qᵀS``. The group norm is the caller's.

    Args:
        q: ``[B, T, Hq, K]``, already rotated.
        k: ``[B, T, Hk, K]``, already rotated.
        v: ``[B, T, H, V]``.
        gamma: ``[H]``, or one number for all heads. By default ``1 - 2 ** (-5 - h)`` for head h.
        scale, initial_state, output_final_state, cu_seqlens: see :mod:`linattn.models`.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the ``[N, H, K, V]`` state or None.
    """
    _check_layout(q=q, k=k, v=v)
    return _attend(
        q, k, v, _log_gamma(gamma, v), initial_state, output_final_state, scale=scale,
        cu_seqlens=cu_seqlens,
    )  # fmt: skip


def _log_gamma(gamma: Tensor | float | None, v: Tensor) -> Tensor:
    """``[H]``. The log is taken before any rounding, which would spoil a gamma near 1."""
    heads, dtype = v.size(2), state_dtype(v.dtype)
    if gamma is None:
        return torch.log1p(-torch.exp2(-5 - torch.arange(heads, dtype=dtype, device=v.device)))
    if isinstance(gamma, Tensor):
        log_gamma = gamma.to(torch.promote_types(gamma.dtype, dtype)).log().to(dtype)
        if gamma.dim() == 1 and gamma.size(0) != heads:
            raise ValueError(f"linattn: gamma must have shape [{heads}], got {list(gamma.shape)}")
        return log_gamma.expand(heads) if gamma.dim() == 0 else log_gamma
    if not isinstance(gamma, int | float):
        raise TypeError(f"linattn: gamma must be a float or a tensor, got {type(gamma).__name__}")
    if not gamma >= 0:
        raise ValueError(f"linattn: gamma must not be negative, got {gamma}")
    return v.new_full([heads], math.log(gamma) if gamma else -math.inf, dtype=dtype)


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
    """Gated linear attention: ``S ← diag(exp g)·S + kvᵀ`` and ``out = scale·qᵀS``.

    Args:
        q: ``[B, T, Hq, K]``.
        k: ``[B, T, Hk, K]``.
        v: ``[B, T, H, V]``.
        g: the log decay, ``[B, T, H, K]``.
        scale, initial_state, output_final_state, cu_seqlens: see :mod:`linattn.models`.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the ``[N, H, K, V]`` state or None.
    """
    _check_layout(q=q, k=k, v=v, g=g)
    return _attend(
        q, k, v, g, initial_state, output_final_state, scale=scale, cu_seqlens=cu_seqlens
    )


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> _Result:
    """Gated DeltaNet, with flash-linear-attention's arguments: ``S ← exp(g)·S``, then
    ``S ← S + beta·k(v - Sᵀk)ᵀ``, and ``out = scale·qᵀS``.

    Args:
        q: ``[B, T, Hq, K]``.
        k: ``[B, T, Hk, K]``.
        v: ``[B, T, H, V]``.
        g: the log decay, ``[B, T, H]``. None is no decay.
        beta: ``[B, T, H]``. None is 1.
        use_qk_l2norm_in_kernel: scale q and k to length 1 first.
        scale, initial_state, output_final_state, cu_seqlens: see :mod:`linattn.models`.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the ``[N, H, K, V]`` state or None.
    """
    _check_layout(q=q, k=k, v=v)
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    return _attend(
        q, k, v, g, initial_state, output_final_state, scale=scale, cu_seqlens=cu_seqlens,
        beta=beta, feature_map="l2norm" if use_qk_l2norm_in_kernel else "identity",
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
    """RWKV-6: ``out = scale·rᵀ(S + diag(u)·kvᵀ)``, and then ``S ← diag(exp w)·S + kvᵀ``.

    Args:
        r, k: ``[B, T, H, K]``.
        v: ``[B, T, H, V]``.
        w: the log decay, ``[B, T, H, K]``: ``-exp`` of what the layer computes.
        u: the bonus of a token's own key, ``[H, K]``.
        scale: the model itself has none, so it is 1 by default.
        initial_state, output_final_state, cu_seqlens: see :mod:`linattn.models`.

    Returns:
        The output, ``[B, T, H, V]``, and the ``[N, H, K, V]`` state or None.
    """
    _check_layout(r=r, k=k, v=v, w=w)
    if u.shape != r.shape[2:]:
        raise ValueError(f"linattn: u must have shape {list(r.shape[2:])}, got {list(u.shape)}")
    if any(x.size(2) not in (1, max(r.size(2), v.size(2))) for x in (r, k, v)):
        raise ValueError(
            "linattn: r, k and v must have the same number of heads, "
            f"got {r.size(2)}, {k.size(2)} and {v.size(2)}"
        )
    scale = r.size(3) ** -0.5 if scale is None else scale
    r, k, v = (_without_tail(x, cu_seqlens) for x in (r, k, v))

    # The operator reads after a token's write, and RWKV before it. So r[t + 1] is the query of
    # token t, and the outputs are shifted back. The first token of a sequence reads the initial
    # state instead. Empty sequences point at a spare last row.
    batch, length = r.shape[:2]
    spare = batch * length
    offsets = (
        torch.arange(batch + 1, device=r.device) * length if cu_seqlens is None else cu_seqlens
    )
    # The clamp keeps bad offsets in bounds until the operator reports them.
    firsts = torch.where(offsets[1:] > offsets[:-1], offsets[:-1], spare).long().clamp(0, spare)
    rows = pad(r.flatten(0, 1), (0, 0, 0, 0, 0, 1))
    shifted, state = _attend(
        rows.index_fill(0, firsts, 0)[1:].view(r.shape), k, v, w, initial_state, output_final_state,
        scale=scale, cu_seqlens=cu_seqlens,
    )  # fmt: skip
    first_out = shifted.new_zeros(len(firsts), *shifted.shape[2:])
    if initial_state is not None:
        first_out = (scale * (widen(rows[firsts, :, :, None]) * initial_state).sum(2)).to(shifted)
    out = pad(shifted.flatten(0, 1), (0, 0, 0, 0, 1, 0)).index_copy(0, firsts, first_out)[:-1]
    bonus = scale * (widen(r) * u * k).sum(3, keepdim=True) * v  # r·u·k may not fit in float16
    return _without_tail(out.view(shifted.shape) + bonus, cu_seqlens).to(shifted.dtype), state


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

    Shapes use Mamba-2's letters: P is the size of a head, and N that of the state.

    Args:
        x: ``[batch, T, H, P]``.
        dt: the step size, ``[batch, T, H]``.
        A: ``[H]``, not positive.
        B, C: ``[batch, T, groups, N]``, where the groups divide H.
        D: ``[H]`` or ``[H, P]``.
        z: ``[batch, T, H, P]``. It multiplies y by ``silu(z)``.
        dt_bias: ``[H]``, added to dt.
        dt_softplus: whether dt then goes through softplus.
        dt_limit: the range that dt is then clamped to.
        initial_states: h before the first token, ``[sequences, H, P, N]``. None is zeros.
        return_final_states: whether to return h after the last token too.
        cu_seqlens: ``[sequences + 1]``, the offsets of sequences packed into a batch of one.

    Returns:
        y, ``[batch, T, H, P]``, or y and the ``[sequences, H, P, N]`` state.
    """
    _check_layout(x=x, B=B, C=C)
    if dt.shape != x.shape[:3] or A.shape != x.shape[2:3]:
        raise ValueError(
            f"linattn: dt and A must have shapes {list(x.shape[:3])} and {[x.size(2)]}, "
            f"got {list(dt.shape)} and {list(A.shape)}"
        )
    _check_broadcasts("dt_bias", dt_bias, dt.shape)
    _check_broadcasts("D", D, x.shape[2:3] if D is not None and D.dim() == 1 else x.shape)
    _check_broadcasts("z", z, x.shape)
    _check_state("initial_states", initial_states)

    x, dt = _without_tail(x, cu_seqlens), _without_tail(dt, cu_seqlens).to(state_dtype(x.dtype))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    dtype = autocast(x.new_empty(0)).dtype
    if dtype == torch.float16:  # too little range for dt·x, and for y before z scales it
        C, B, value = widen(C), widen(B), (x * dt[..., None]).float()
    else:
        C, B, value = autocast(C), autocast(B), (x * dt[..., None]).to(dtype)
    with without_autocast(x):
        y, state = _attend(
            C, B, value, dt * A,
            None if initial_states is None else initial_states.mT, return_final_states,
            scale=1.0, cu_seqlens=cu_seqlens,
        )  # fmt: skip
    if D is not None:
        y = y.addcmul(x, (D[:, None] if D.dim() == 1 else D).to(y.dtype))
        dtype = torch.promote_types(dtype, x.dtype)
    if z is not None:
        y = y * silu(_without_tail(z, cu_seqlens).to(torch.promote_types(y.dtype, z.dtype)))
        dtype = torch.promote_types(dtype, z.dtype)
    return y.to(dtype) if state is None else (y.to(dtype), state.mT)


def _check_layout(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"linattn: {name} must be a tensor, got {type(x).__name__}")
        if x.dim() != 4:
            raise ValueError(f"linattn: {name} must be [B, T, heads, D], got {list(x.shape)}")


def _check_state(name: str, state: Tensor | None) -> None:
    if state is not None and not (isinstance(state, Tensor) and state.dim() == 4):
        raise ValueError(
            f"linattn: {name} must be a tensor of 4 dimensions, got {_describe(state)}"
        )


def _check_broadcasts(name: str, x: Tensor | None, shape: torch.Size) -> None:
    if not isinstance(x, Tensor):
        return
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.dim() > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"linattn: {name} must broadcast to {list(shape)}, got {list(x.shape)}")


def _describe(x: object) -> str:
    return f"shape {list(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__


def _without_tail(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """``x``, ``[1, T, ...]``, with zeros for the tokens past the last packed sequence."""
    if cu_seqlens is None:
        return x
    is_vector = isinstance(cu_seqlens, Tensor) and cu_seqlens.dim() == 1 and cu_seqlens.size(0) > 0
    if not is_vector or cu_seqlens.device != x.device:
        raise ValueError(
            f"linattn: cu_seqlens must be a tensor of shape [N + 1] on {x.device}, "
            f"got {_describe(cu_seqlens)}"
        )
    tail = torch.arange(x.size(1), device=x.device) >= cu_seqlens[-1]
    return x.masked_fill(tail.view(-1, *[1] * (x.dim() - 2)), 0)


def _heads_first(name: str, gates: Tensor | None) -> Tensor | None:
    if gates is not None and not isinstance(gates, Tensor):
        raise TypeError(f"linattn: {name} must be a tensor or None, got {type(gates).__name__}")
    return gates if gates is None or gates.dim() < 3 else gates.transpose(1, 2)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    state: Tensor | None,
    returns_state: bool,
    *,
    scale: float | None,
    cu_seqlens: Tensor | None,
    beta: Tensor | None = None,
    feature_map: str = "identity",
) -> _Result:
    """Causal linear attention without a normaliser, on ``[B, T, heads, ...]`` tensors."""
    _check_state("initial_state", state)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    options: dict[str, Any] = {
        "feature_map": feature_map,
        "normalize": False,
        "scale": scale,
        "cu_seqlens": cu_seqlens,
        "log_decay": _heads_first("g", g),
        "beta": _heads_first("beta", beta),
    }
    if state is None and not returns_state:
        return linear_attention(q, k, v, is_causal=True, **options).transpose(1, 2), None
    kv = None if state is None else state.to(state_dtype(v.dtype))
    start = None if kv is None else (kv, kv.new_zeros(*kv.shape[:2], 0))
    out, final = linear_attention_with_state(q, k, v, start, **options)
    return out.transpose(1, 2), final.kv if returns_state else None
