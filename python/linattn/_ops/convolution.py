"""The short convolution's three calls. The operators check the arguments and do the work."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.kinds import with_kind_errors
from linattn._core.serving import Integers, Serving, as_step
from linattn._core.torchscript import scripted_as
from linattn._ops import scriptable

_conv = with_kind_errors(torch.ops.linattn.causal_conv1d.default)
_conv_with_state = with_kind_errors(torch.ops.linattn.causal_conv1d_with_state.default)
_conv_step = as_step(torch.ops.linattn.causal_conv1d_step.default)


@scripted_as(scriptable.causal_conv1d)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Mix each channel's last W inputs: ``y[t] = act(bias + Σ_j weight[:, j]·x[t - (W - 1) + j])``.

    Inputs before a sequence's first token are zeros.

    Args:
        x: ``[B, T, C]``.
        weight: ``[C, W]``. The last tap is on the current token. It has x's dtype, or
            float32 beside half precision, and so has the bias.
        bias: ``[C]``.
        activation: None or ``"silu"``.
        key_padding_mask: bool ``[B, T]``, True for the tokens to ignore. Their output is 0, and the
            taps pass over them as if they were absent.
        cu_seqlens: ``[N + 1]`` offsets of N sequences packed into a batch of one.

    Returns:
        A contiguous ``[B, T, C]``, in x's dtype.
    """
    return _conv(x, weight, bias, activation, key_padding_mask, cu_seqlens)


@scripted_as(scriptable.causal_conv1d_with_state)
def causal_conv1d_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    activation: str | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Continue :func:`causal_conv1d` from ``state``; return the output and a new state.

    A state is the last inputs of N sequences, ``[N, C, W - 1]``, oldest first, in x's dtype. N is
    B, or the number of packed sequences, and None is zeros. The given state may also be float32,
    and is left as it was. Gradients pass into and out of both.
    """
    return _conv_with_state(x, weight, bias, state, activation, key_padding_mask, cu_seqlens)


@scripted_as(scriptable.causal_conv1d_step)
def causal_conv1d_step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    activation: str | None = None,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """Take T new tokens, ``[B, T, C]``, and update ``state`` in place. It is not differentiable.

    The arguments are those of :func:`causal_conv1d_with_state`. ``slots`` and the keywords after
    it are as in :func:`linattn.decode_step`. The output is like x.
    """
    return _conv_step(x, weight, bias, state, activation, key_padding_mask, slots, **serving)


def step_on_last_inputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    activation: str | None,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`causal_conv1d_step` on a state of the last W inputs, ``[N, C, W]``, as other packages
    keep it. No tap reads the oldest, but it is kept up to date."""
    return _conv_step(x, weight, bias, state, activation, key_padding_mask, slots, True, **serving)
