"""RetNet and gated linear attention: the state decays, and each token adds to it."""

import math

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import check_layout
from linattn._core.dtypes import common_dtype, state_dtype
from linattn._core.serving import Integers, Serving
from linattn.models._attend import Result, attend, attend_step


def retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    gamma: Tensor | float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """RetNet: ``S ← gamma·S + kvᵀ`` and ``out = scale·qᵀS``. The group norm is the caller's.

    Args:
        q: ``[B, T, Hq, K]``, already rotated.
        k: ``[B, T, Hk, K]``, already rotated.
        v: ``[B, T, H, V]``.
        gamma: ``[H]``, or one number for all heads. By default ``1 - 2 ** (-5 - h)`` for head h.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the ``[N, H, K, V]`` state or None.
    """
    check_layout(q=q, k=k, v=v)
    return attend(
        q,
        k,
        v,
        _log_gamma(gamma, q, k, v),
        initial_state,
        output_final_state,
        scale=scale,
        key_padding_mask=key_padding_mask,
        cu_seqlens=cu_seqlens,
    )


def retention_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    scale: float | None = None,
    *,
    gamma: Tensor | float | None = None,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`retention` in place: it updates ``state``, ``[N, H, K, V]``."""
    check_layout(q=q, k=k, v=v)
    return attend_step(
        q,
        k,
        v,
        _log_gamma(gamma, q, k, v),
        state,
        scale=scale,
        key_padding_mask=key_padding_mask,
        slots=slots,
        serving=serving,
    )


def _log_gamma(gamma: Tensor | float | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """``[H]``. The log is taken before any rounding, which would spoil a gamma near 1."""
    heads, dtype = v.size(2), state_dtype(common_dtype(q, k, v))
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
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """Gated linear attention: ``S ← diag(exp g)·S + kvᵀ`` and ``out = scale·qᵀS``.

    Args:
        q: ``[B, T, Hq, K]``.
        k: ``[B, T, Hk, K]``.
        v: ``[B, T, H, V]``.
        g: the log decay, ``[B, T, H, K]``.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the ``[N, H, K, V]`` state or None.
    """
    check_layout(g=g)
    return attend(
        q,
        k,
        v,
        g,
        initial_state,
        output_final_state,
        scale=scale,
        key_padding_mask=key_padding_mask,
        cu_seqlens=cu_seqlens,
    )


def gla_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    state: Tensor,
    scale: float | None = None,
    *,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`gla` in place: it updates ``state``, ``[N, H, K, V]``."""
    check_layout(g=g)
    return attend_step(
        q,
        k,
        v,
        g,
        state,
        scale=scale,
        key_padding_mask=key_padding_mask,
        slots=slots,
        serving=serving,
    )
