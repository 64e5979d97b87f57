"""The short convolution on ``[B, T, C]``, with states as other packages keep them.

Such a state, a history, is ``[N, C, L]``: the last L inputs, oldest first. L is usually W, though
only the last W - 1 are read again.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from linattn._core.checks import check_shape
from linattn._core.dtypes import state_dtype, without_autocast
from linattn._core.in_place import may_step
from linattn._core.indices import are_out_of_order, refused_or_nan
from linattn._ops.convolution import (
    causal_conv1d,
    causal_conv1d_step,
    causal_conv1d_with_state,
    step_on_last_inputs,
)
from linattn.compat._checks import check_dims
from linattn.compat._in_place import check_slots, update_rows


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    history: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The output has x's dtype, also under autocast, since callers keep x and y in one cache."""
    weight, bias, activation = _operands(x, weight, bias, activation)
    with without_autocast(x):
        if history is None:
            return causal_conv1d(
                x, weight, bias, activation=activation, cu_seqlens=cu_seqlens, key_padding_mask=mask
            )
        state = _cast_for(x, history[..., _count_unread(history, weight) :])
        return causal_conv1d_with_state(
            x,
            weight,
            bias,
            state,
            activation=activation,
            cu_seqlens=cu_seqlens,
            key_padding_mask=mask,
        )[0]


def last_inputs(
    x: Tensor, history: Tensor | None, count: int, cu_seqlens: Tensor | None = None
) -> Tensor:
    """The history of ``count`` inputs after x, given that before it. None is zeros."""
    if cu_seqlens is None:
        recent = x[:, max(x.size(1) - count, 0) :].mT
        if history is None:
            return pad(recent, (count - recent.size(2), 0)).contiguous()
        return torch.cat([history[..., recent.size(2) :].to(x.dtype), recent], 2).contiguous()
    # Column j holds the token `count - j` before its sequence's end, if the sequence has one.
    columns = torch.arange(count, device=x.device) + cu_seqlens.diff()[:, None]
    rows = x[0] if x.size(1) else x.new_zeros(1, x.size(2))
    recent = rows[(cu_seqlens[:-1, None] + columns - count).clamp(0, rows.size(0) - 1)].mT
    columns = columns[:, None].expand(recent.shape)
    older = 0 if history is None else history.gather(2, columns.clamp(0, count - 1)).to(x.dtype)
    return refused_or_nan(
        recent.where(columns >= count, older).contiguous(),
        are_out_of_order(cu_seqlens, x.size(1)),
        "linattn: cu_seqlens must rise from 0 to at most the number of tokens",
    )


def advance(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    history: Tensor,
    slots: Tensor | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Convolve, and update ``history`` in place. With ``positions``, ``[B]``, each of its rows is a
    ring whose oldest input is at that position."""
    weight, bias, activation = _operands(x, weight, bias, activation)
    unread, length = _count_unread(history, weight), history.size(2)
    check_slots("conv_state_indices", slots, x.size(0), history)
    is_one_token = x.size(1) == 1
    fits = positions is None and (unread <= 1 or (is_one_token and slots is None))
    dtype = history.dtype if _is_accepted_dtype(x, history) else x.dtype
    if fits and may_step(history, dtype, is_one_token, x, weight, bias):
        with without_autocast(x):
            return _step(x, weight, bias, activation, history, unread, slots)

    def run(rows: Tensor) -> tuple[Tensor, Tensor]:
        if positions is not None:
            rows = _rotated(rows, positions)
        y = convolve(x, weight, bias, activation, rows)
        rows = last_inputs(x.to(rows.dtype), rows, length)
        return y, rows if positions is None else _rotated(rows, -positions - x.size(1))

    return update_rows(history, slots, run)


def check_activation(activation: str | None) -> None:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(
            f"linattn: activation must be None, 'silu' or 'swish', got {activation!r}"
        )


def _step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    history: Tensor,
    unread: int,
    slots: Tensor | None,
) -> Tensor:
    """The operator moves the history's last W inputs at most. Older ones move by one token."""
    if unread == 0:
        return causal_conv1d_step(x, weight, bias, history, activation=activation, slots=slots)
    if unread == 1:
        return step_on_last_inputs(x, weight, bias, history, activation, None, slots)
    older = history[..., 1:unread].clone()
    y = step_on_last_inputs(x, weight, bias, history[..., unread - 1 :], activation)
    history[..., : unread - 1] = older
    return y


def _rotated(rows: Tensor, first: Tensor) -> Tensor:
    """Each row from its column ``first`` on, wrapping round."""
    columns = torch.arange(rows.size(2), device=rows.device) + first[:, None, None]
    return rows.gather(2, (columns % max(rows.size(2), 1)).expand(rows.shape))


def _operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> tuple[Tensor, Tensor | None, str | None]:
    check_dims("weight", weight, "C, W")
    if bias is not None:
        check_shape(weight.shape[:1], bias=bias)
    check_activation(activation)
    return _cast_for(x, weight), None if bias is None else _cast_for(x, bias), activation and "silu"


def _count_unread(history: Tensor, weight: Tensor) -> int:
    """How many of the history's oldest inputs no tap reaches: ``L - (W - 1)``."""
    check_dims("the state", history, "N, C, L")
    if history.size(2) < weight.size(1) - 1:
        raise ValueError(
            f"linattn: the state must hold at least {weight.size(1) - 1} inputs for a weight of "
            f"shape {list(weight.shape)}, got shape {list(history.shape)}"
        )
    return history.size(2) - weight.size(1) + 1


def _is_accepted_dtype(x: Tensor, operand: Tensor) -> bool:
    """Whether the operator takes the operand's dtype beside x."""
    return operand.dtype == x.dtype or operand.dtype == state_dtype(x.dtype)


def _cast_for(x: Tensor, operand: Tensor) -> Tensor:
    """The operand in a dtype that the operator takes. One that is not floating is left for the
    operator to report."""
    if _is_accepted_dtype(x, operand) or not operand.is_floating_point():
        return operand
    return operand.to(state_dtype(x.dtype))
