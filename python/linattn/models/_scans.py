"""The diagonal scans. The operators check the arguments and do the work."""

import math

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.kinds import dt_limits, with_kind_errors
from linattn._core.serving import Integers, Serving, as_step

_ops = torch.ops.linattn
_selective = with_kind_errors(_ops.selective_scan.default)
_selective_with_state = with_kind_errors(_ops.selective_scan_with_state.default)
_selective_step = as_step(_ops.selective_scan_step.default)
_gated = with_kind_errors(_ops.gated_scan.default)
_gated_with_state = with_kind_errors(_ops.gated_scan_with_state.default)
_gated_step = as_step(_ops.gated_scan_step.default)
_rwkv4 = with_kind_errors(_ops.rwkv4.default)
_rwkv4_with_state = with_kind_errors(_ops.rwkv4_with_state.default)
_rwkv4_step = as_step(_ops.rwkv4_step.default)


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
    """Mamba-1's selective scan: ``h ← exp(dt·A) ⊙ h + dt·xBᵀ`` and ``y = hC + D·x``.

    Args:
        x: ``[batch, T, channels]``.
        dt: the step size, like x.
        A: ``[channels, S]``, not positive.
        B, C: ``[batch, T, groups, S]``, where the groups divide the channels.
        D: ``[channels]``.
        z: like x. It multiplies y by ``silu(z)``.
        dt_bias: ``[channels]``, added to dt.
        dt_softplus: whether dt then goes through softplus.
        dt_limit: the range that dt is then clamped to.
        initial_states: h before the first token, ``[sequences, channels, S]``. None is zeros.
        return_final_states: whether to return h after the last token too.
        key_padding_mask: bool ``[batch, T]``, True for the tokens to ignore. Their y is 0.
        cu_seqlens: ``[sequences + 1]``, the offsets of sequences packed into a batch of one.

    Returns:
        y, like x and in its dtype, or y and the state. That is float32, or float64 if x, B or C is.
    """
    options = (D, z, dt_bias, dt_softplus, *dt_limits(dt_limit), key_padding_mask, cu_seqlens)
    if initial_states is None and not return_final_states:
        return _selective(x, dt, A, B, C, *options)
    y, state = _selective_with_state(x, dt, A, B, C, initial_states, *options)
    return (y, state) if return_final_states else y


def selective_scan_step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`selective_scan` in place: it updates ``state``, ``[sequences, channels, S]``."""
    return _selective_step(
        x,
        dt,
        A,
        B,
        C,
        state,
        D,
        z,
        dt_bias,
        dt_softplus,
        *dt_limits(dt_limit),
        key_padding_mask,
        slots,
        **serving,
    )


def gated_scan(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The recurrence of HGRN and RG-LRU: ``h ← exp(g) ⊙ h + x``, and the output is h.

    Args:
        x: ``[B, T, C]``.
        g: the log decay, ``[B, T, C]``, not positive. -inf forgets all earlier tokens.
        initial_state: h before the first token, ``[N, C]``. None is zeros.

    Returns:
        Like x and in its dtype, and the final state or None. That is float32, or float64 if x is.
    """
    if initial_state is None and not output_final_state:
        return _gated(x, g, key_padding_mask, cu_seqlens), None
    out, state = _gated_with_state(x, g, initial_state, key_padding_mask, cu_seqlens)
    return out, state if output_final_state else None


def gated_scan_step(
    x: Tensor,
    g: Tensor,
    state: Tensor,
    *,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`gated_scan` in place: it updates ``state``, ``[N, C]``."""
    return _gated_step(x, g, state, key_padding_mask, slots, **serving)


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
    """RWKV-4's weighted mean of the values, for each channel.

    At token t, an earlier token s weighs ``exp(k[s] + (t - 1 - s)·w)``, and t itself
    ``exp(k[t] + u)``.

    Args:
        k, v: ``[B, T, C]``.
        w: the log decay, ``[C]``, not positive. A checkpoint's ``time_decay`` is ``log(-w)``.
        u: the bonus, ``[C]``.
        initial_state: ``[N, 3, C]``: the numerator and the denominator, both divided by exp(m), and
            that exponent m. None is the empty state, ``(0, 0, -inf)``.

    Returns:
        ``[B, T, C]`` in v's dtype, and the final state or None. That is float32, or float64 if k or
        v is.
    """
    if initial_state is None and not output_final_state:
        return _rwkv4(k, v, w, u, key_padding_mask, cu_seqlens), None
    out, state = _rwkv4_with_state(k, v, w, u, initial_state, key_padding_mask, cu_seqlens)
    if output_final_state and state.requires_grad:
        state = state.clone()  # the backward pass reads it, and a step may overwrite it first
    return out, state if output_final_state else None


def rwkv4_step(
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    state: Tensor,
    *,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`rwkv4` in place: it updates ``state``, ``[N, 3, C]``."""
    return _rwkv4_step(k, v, w, u, state, key_padding_mask, slots, **serving)
