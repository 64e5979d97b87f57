"""Mamba-2's scan. It is linear attention with query C, key B, value dt·x and log decay dt·A, whose
state is the transpose of h."""

import math

import torch
from torch import Tensor
from torch.nn.functional import silu

from linattn._core.checks import check_floating, check_layout, check_operand, check_state
from linattn._core.dtypes import autocast_dtype, cast, common_dtype, state_dtype, without_autocast
from linattn._core.in_place import may_reuse_temporaries
from linattn._core.kinds import dt_limits
from linattn._core.padding import ignored_tokens, skipped_tokens, zeroed, zeroed_in_backward
from linattn._core.torch_private import transforms_are_active
from linattn.models._attend import attend, attend_step, gate_softplus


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

    Returns:
        y, ``[batch, T, H, V]``, or y and the ``[N, H, V, K]`` state.
    """
    _check(x, dt, A, B, C, D, z, dt_bias, is_step=False)
    if initial_states is not None:
        check_state("initial_states", initial_states)
    ignored = ignored_tokens(x, key_padding_mask, cu_seqlens)
    if ignored is not None:  # 0·NaN would reach the gradients of A, D and dt_bias
        x, dt = zeroed(x, ignored), zeroed(dt, ignored)
        z = None if z is None else zeroed(z.expand(x.shape), ignored)
    q, k, v, g = _operands(x, dt, A, B, C, dt_bias, dt_softplus, dt_limit)
    with without_autocast(x):
        y, state = attend(
            q,
            k,
            v,
            g,
            None if initial_states is None else initial_states.mT,
            return_final_states,
            scale=1.0,
            key_padding_mask=key_padding_mask,
            cu_seqlens=cu_seqlens,
        )
    y = zeroed_in_backward(_skip_and_gate(y, x, D, z, v), ignored)
    return y if state is None else (y, state.mT)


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
    slots: Tensor | None = None,
) -> Tensor:
    """:func:`ssd` for T = 1. It updates ``state``, ``[N, H, V, K]``, in place."""
    _check(x, dt, A, B, C, D, z, dt_bias, is_step=True)
    check_state("state", state)
    q, k, v, g = _operands(x, dt, A, B, C, dt_bias, dt_softplus, dt_limit)
    with without_autocast(x):
        y = attend_step(
            q,
            k,
            v,
            g,
            state.mT,
            scale=1.0,
            key_padding_mask=key_padding_mask,
            slots=slots,
            masked_queries_read=True,
        )
    return zeroed(_skip_and_gate(y, x, D, z, v), skipped_tokens(key_padding_mask, slots))


def _operands(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Query, key, value and log decay, for a call with autocast off."""
    dtype = common_dtype(x, B, C)
    if dtype == torch.float16:  # too little range for dt·x, and for y before z scales it
        dtype = torch.float32
    dt = cast(dt, state_dtype(dtype))
    if dt_bias is not None:
        dt = dt + dt_bias
    if dt_softplus:
        dt = gate_softplus(dt)
    low, high = dt_limits(dt_limit)
    if not dt_softplus or low > 0 or high is not None:
        dt = dt.clamp(low, high)
    return cast(C, dtype), cast(B, dtype), cast(x * dt.unsqueeze(3), dtype), dt * A


def _skip_and_gate(
    y: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None, value: Tensor
) -> Tensor:
    """``(y + D·x)·silu(z)``. Without gradients it may overwrite y and the operator's ``value``."""
    dtype = autocast_dtype(x)
    is_eager = not (torch.compiler.is_compiling() or transforms_are_active())
    reuses_memory = may_reuse_temporaries()
    if D is not None:
        # With one group, y has its heads first. The sum takes x's order, which saves the layer a
        # copy of it.
        D = cast(D.unsqueeze(1) if D.dim() == 1 else D, y.dtype)
        if reuses_memory and x.dtype in (y.dtype, torch.float16):
            y = torch.addcmul(y, x, D, out=value)
        elif is_eager and x.dtype == y.dtype != torch.bfloat16:  # which would round D·x
            y = (x * D).add_(y)
        else:
            y = y.addcmul(x, D)
        dtype = dtype if dtype == x.dtype else torch.promote_types(dtype, x.dtype)
    if z is not None:
        gate = silu(cast(z, torch.promote_types(y.dtype, z.dtype)))
        y = y.mul_(gate) if reuses_memory and gate.dtype == y.dtype else y * gate
        dtype = torch.promote_types(dtype, z.dtype)
    return cast(y, dtype)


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
    check_operand("dt", dt, x, is_step=is_step)
    check_operand("A", A, x, is_step=is_step)
    shape = tuple(x.shape)
    if dt.shape != shape[:3] or A.shape != shape[2:3]:
        raise ValueError(
            f"linattn: dt and A must have shapes {list(shape[:3])} and {[shape[2]]}, "
            f"got {list(dt.shape)} and {list(A.shape)}"
        )
    if is_step and C.size(2) > shape[2]:
        raise ValueError(f"linattn: C's groups must divide x's {shape[2]} heads, got {C.size(2)}")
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
