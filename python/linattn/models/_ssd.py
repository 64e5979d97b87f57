"""Mamba-2's scan. The operator does the work, once the arguments are in the forms that it takes."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu
from typing_extensions import Unpack

from linattn._core.checks import check_floating, check_layout, check_operand, check_state
from linattn._core.dtypes import (
    autocast_dtype,
    beside,
    cast,
    common_dtype,
    device_type,
    is_autocasting,
    state_dtype,
    without_autocast,
)
from linattn._core.kinds import check_tensors, dt_limits, with_kind_errors
from linattn._core.padding import ignored_tokens, skipped_tokens, zeroed
from linattn._core.serving import Integers, Serving, as_step, as_vector

_ssd = with_kind_errors(torch.ops.linattn.ssd.default)
_ssd_with_state = with_kind_errors(torch.ops.linattn.ssd_with_state.default)
_ssd_step = as_step(torch.ops.linattn.ssd_step.default)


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
    """Mamba-2's selective state space: ``h ← exp(dt·A)·h + dt·xBᵀ`` and ``y = hC + D·x``.

    B and C name tensors here, so the batch is written out. V is the size of a head, and K that
    of the state, Mamba-2's P and N.

    Args:
        x: ``[batch, T, H, V]``.
        dt: the step size, ``[batch, T, H]``.
        A: ``[H]``, not positive.
        B, C: ``[batch, T, groups, K]``, where the groups divide H.
        D: ``[H]`` or ``[H, V]``.
        z: ``[batch, T, H, V]``. It multiplies y by ``silu(z)``.
        dt_bias: ``[H]``, added to dt.
        dt_softplus: whether dt then goes through softplus.
        dt_limit: the range that dt is then clamped to.
        initial_states: h before the first token, ``[N, H, V, K]``. None is zeros.
        return_final_states: whether to return h after the last token too.
        key_padding_mask: bool ``[batch, T]``, True for the tokens to ignore. Their y is 0.
        cu_seqlens: ``[N + 1]``, the offsets of N sequences packed into a batch of one.
        A_is_log: whether ``A`` holds a layer's ``A_log``, of which the kernels form ``-exp``.

    Returns:
        y, ``[batch, T, H, V]``, or y and the ``[N, H, V, K]`` state.
    """
    is_plain = initial_states is None and not return_final_states
    if is_plain and _are_operands(x, dt, A, B, C, D, z, dt_bias) and C.size(2) <= x.size(2):
        step_size = (dt_bias, bool(dt_softplus), *dt_limits(dt_limit))
        return _ssd(x, dt, A, B, C, D, z, *step_size, key_padding_mask, cu_seqlens, A_is_log)
    _check(x, dt, A, B, C, D, z, dt_bias, is_step=False)
    if initial_states is not None:
        check_state("initial_states", initial_states)
    skips_after = _varies_by_token(D)
    (*writers, C), weights = _operands(x, dt, A, B, C, D, z, dt_bias, skips_after)
    options = (*weights, bool(dt_softplus), *dt_limits(dt_limit), key_padding_mask, cu_seqlens)
    start = None if initial_states is None else cast(initial_states, state_dtype(C.dtype))

    def read(C: Tensor) -> tuple[Tensor, Any]:
        with without_autocast(x):
            if is_plain:
                return _ssd(*writers, C, *options, A_is_log), None
            return _ssd_with_state(*writers, C, start, *options, A_is_log)

    if 0 < x.size(2) < C.size(2) and C.size(2) % x.size(2) == 0:  # several read each head's state
        outs, states = zip(*map(read, C.unflatten(2, (x.size(2), -1)).unbind(3)), strict=True)
        y, state = torch.stack(outs, 3).flatten(2, 3), states[0]
    else:
        y, state = read(C)
    if skips_after:
        y = _skip_and_gate(y, x, D, z, ignored_tokens(x, key_padding_mask, cu_seqlens))
    y = cast(y, _result_dtype(x, D, z))
    return (y, state) if return_final_states else y


def ssd_step(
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
    A_is_log: bool = False,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`ssd` in place: it updates ``state``, ``[N, H, V, K]``."""
    check_state("state", state)
    low, high = dt_limits(dt_limit)
    options = (bool(dt_softplus), low, high, key_padding_mask, slots, A_is_log)
    if _are_operands(x, dt, A, B, C, D, z, dt_bias):
        return _ssd_step(x, dt, A, B, C, state, D, z, dt_bias, *options, **serving)
    _check(x, dt, A, B, C, D, z, dt_bias, is_step=True)
    skips_after = _varies_by_token(D)
    operands, weights = _operands(x, dt, A, B, C, D, z, dt_bias, skips_after)
    with without_autocast(x):
        y = _ssd_step(*operands, state, *weights, *options, **serving)
    if skips_after and serving.get("accepted") is None:
        offsets = as_vector("cu_seqlens", serving.get("cu_seqlens"), x)
        skipped = skipped_tokens(x, key_padding_mask, as_vector("slots", slots, x), offsets)
        y = _skip_and_gate(y, x, D, z, skipped)
    return cast(y, _result_dtype(x, D, z))


def _are_operands(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
) -> bool:
    """Whether the arguments need no cast and no broadcast. The operator then checks the rest."""
    if not (isinstance(x, Tensor) and isinstance(A, Tensor)) or is_autocasting(device_type(x)):
        return False
    dtype, heads = x.dtype, A.shape
    for tokens in (x, B, C) if z is None else (x, B, C, z):
        if not (isinstance(tokens, Tensor) and tokens.dtype == dtype and tokens.dim() == 4):
            return False
    dtypes = (dtype, state_dtype(dtype))
    for weight in (D, dt_bias):
        if weight is not None and not (
            isinstance(weight, Tensor) and weight.dtype in dtypes and weight.shape == heads
        ):
            return False
    has_gates = isinstance(dt, Tensor) and dt.dtype in dtypes and A.dtype in dtypes
    return has_gates and dtype.is_floating_point and (z is None or z.shape == x.shape)


def _result_dtype(x: Tensor, D: Tensor | None, z: Tensor | None) -> torch.dtype:
    dtype = autocast_dtype(x)
    if D is not None and x.dtype != dtype:
        dtype = torch.promote_types(dtype, x.dtype)
    return dtype if z is None or z.dtype == dtype else torch.promote_types(dtype, z.dtype)


def _operands(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | float | None,
    skips_after: bool,
) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]:
    """x, dt, A, B and C as the operator takes them, and then D, z and dt_bias."""
    dtype = common_dtype(x, B, C)
    if dtype == torch.float16:  # which has too little range for wider inputs, or for y before z
        tokens = (x, B, C) if z is None else (x, B, C, z)
        if skips_after or any(y.dtype != dtype for y in tokens):
            dtype = torch.float32
    if skips_after:
        D = z = None
    heads = x.shape[2:3]
    if not (dt_bias is None or (isinstance(dt_bias, Tensor) and dt_bias.shape == heads)):
        dt, dt_bias = cast(dt, state_dtype(dtype)) + dt_bias, None
    if D is not None and D.shape != heads:
        D = D.to(x.device).expand(heads) if D.dim() < 2 else D.flatten(0, -2).expand(x.shape[2:])
    if z is not None:
        z = cast(z if z.shape == x.shape else z.to(x.device).expand(x.shape), dtype)
    x, B, C = cast(x, dtype), cast(B, dtype), cast(C, dtype)
    operands = (x, beside(dt, dtype), beside(A, dtype), B, C)
    return operands, (beside(D, dtype), z, beside(dt_bias, dtype))


def _varies_by_token(D: Tensor | None) -> bool:
    """The operator takes no such D, which then follows it, and so does z."""
    return D is not None and D.dim() > 2 and any(size != 1 for size in D.shape[:-2])


def _skip_and_gate(
    y: Tensor, x: Tensor, D: Any, z: Tensor | None, ignored: Tensor | None
) -> Tensor:
    """``(y + D·x)·silu(z)``."""
    y = y + D * zeroed(x, ignored).to(state_dtype(y.dtype))
    if z is not None:
        y = y * silu(zeroed(z.to(y).expand(x.shape), ignored))
    return zeroed(y, ignored)


def _check(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    *,
    is_step: bool,
) -> None:
    check_layout(x=x, B=B, C=C)
    check_floating(x=x, B=B, C=C)
    check_tensors(dt=dt, A=A)
    shape = tuple(x.shape)
    if dt.shape != shape[:3] or A.shape != shape[2:3]:
        raise ValueError(
            f"linattn: dt and A must have shapes {list(shape[:3])} and {[shape[2]]}, "
            f"got {list(dt.shape)} and {list(A.shape)}"
        )
    if dt_bias is not None and not isinstance(dt_bias, (int, float)):
        check_operand("dt_bias", dt_bias, x, is_step=is_step)
        _check_broadcasts("dt_bias", dt_bias, shape[:3])
    if D is not None:
        check_operand("D", D, x, is_step=is_step)
        _check_broadcasts("D", D, shape[2:3] if D.dim() == 1 else shape)
    if z is not None:
        check_operand("z", z, x, is_step=is_step)
        _check_broadcasts("z", z, shape)


def _check_broadcasts(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape == shape[-x.dim() :]:
        return
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.dim() > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"linattn: {name} must broadcast to {list(shape)}, got {list(x.shape)}")
