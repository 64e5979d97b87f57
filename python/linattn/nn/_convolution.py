"""The blocks' ``conv1d``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from linattn._core.checks import check_counts
from linattn._core.dtypes import autocast_dtype
from linattn._core.kinds import check_sizes
from linattn._ops.convolution import causal_conv1d, causal_conv1d_step, causal_conv1d_with_state
from linattn._pickles import pickled
from linattn.nn._serving import Pending, Vector, given_vectors, read_pending


@pickled
class CausalConv1d(nn.Conv1d):
    """An ``nn.Conv1d`` of any groups that is causal and has its channels last."""

    def forward(self, x: Tensor) -> Tensor:
        return convolve_causally(self, super().forward, x)


class _Adaptable(nn.Conv1d):
    """peft makes LoRA's two factors by calling the adapted layer's class with ``nn.Conv1d``'s
    arguments, and adds their output to the layer's. They must therefore share its layout."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return CausalConv1d(*args, **kwargs) if len(args) > 3 else super().__new__(cls)


class ShortConvolution(_Adaptable):
    """:func:`linattn.causal_conv1d` with learned taps, from ``[B, T, channels]`` to the same.

    Its parameters and their initialisation are those of a depthwise ``nn.Conv1d``: ``weight`` is
    ``[channels, 1, conv_size]``, and ``bias`` is ``[channels]``. Hooks run in every call that
    has an output.

    Args:
        channels: C.
        conv_size: the number of taps.
        bias: whether to add a bias.
    """

    def __init__(
        self,
        channels: int,
        conv_size: int = 4,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_counts(channels=channels, conv_size=conv_size)
        options: Any = {"groups": channels, "bias": bias, "device": device, "dtype": dtype}
        super().__init__(channels, channels, conv_size, padding=conv_size - 1, **options)

    def forward(
        self,
        x: Tensor,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        state: Tensor | None = None,
        *,
        activation: str | None = None,
        _operator: Callable[..., Tensor] = causal_conv1d,
    ) -> Any:
        """Convolve x. The arguments are those of :func:`linattn.causal_conv1d`. With a ``state``,
        as for :meth:`step`, the result is ``(y, new_state)``."""
        # The steps pass their state inside `_operator`. A hook then always sees one tensor go in
        # and one come out, and none that casts its arguments can take an update with it.
        options: Any = {"activation": activation, "key_padding_mask": key_padding_mask}
        if cu_seqlens is not None:
            options["cu_seqlens"] = cu_seqlens
        if state is not None:
            return causal_conv1d_with_state(x, self.weight.squeeze(1), self.bias, state, **options)
        return _operator(x, self.weight.squeeze(1), self.bias, **options)

    def step(
        self,
        x: Tensor,
        state: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        activation: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Continue from ``state``, ``[N, channels, conv_size - 1]``, over any number of tokens;
        return the output and a new state. None is the state before any token."""
        new_states = []

        def operator(x: Tensor, taps: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
            y, new_state = causal_conv1d_with_state(x, taps, bias, state, **options)
            new_states.append(new_state)
            return y

        masks = {"key_padding_mask": key_padding_mask, "cu_seqlens": cu_seqlens}
        y = self(x, **masks, activation=activation, _operator=operator)
        return y, new_states[0]

    def step_(
        self,
        x: Tensor,
        state: Tensor,
        key_padding_mask: Tensor | None = None,
        slots: Vector | None = None,
        cu_seqlens: Vector | None = None,
        read_slots: Vector | None = None,
        snapshot_at: Vector | None = None,
        snapshot_slots: Vector | None = None,
        *,
        activation: str | None = None,
    ) -> Tensor:
        """Take any number of tokens, and update ``state`` in place. Not differentiable.

        The arguments are those of :func:`linattn.causal_conv1d_step`.
        """
        vectors = given_vectors(x, slots, cu_seqlens, read_slots, snapshot_at, snapshot_slots)
        operator = partial(causal_conv1d_step, state=state, **vectors)
        return self(x, key_padding_mask=key_padding_mask, activation=activation, _operator=operator)

    def verify(
        self,
        x: Tensor,
        state: Tensor,
        slots: Vector | None = None,
        *,
        key_padding_mask: Tensor | None = None,
        activation: str | None = None,
    ) -> tuple[Tensor, Pending]:
        """The output of :meth:`step_` without its update, and what :meth:`commit_` needs."""
        pending = []

        def operator(x: Tensor, taps: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
            pending.append(Pending((x,), options["key_padding_mask"]))  # as the hooks left them
            return causal_conv1d_step(x, taps, bias, state, slots=slots, dry_run=True, **options)

        y = self(x, key_padding_mask=key_padding_mask, activation=activation, _operator=operator)
        return y, pending[0]

    def commit_(
        self, pending: Pending, state: Tensor, accepted: Vector, slots: Vector | None = None
    ) -> None:
        """Advance sequence b's state by the first ``accepted[b]`` tokens of :meth:`verify`."""
        (x,), options = read_pending(pending, 1, accepted, slots)
        keep_inputs_(x, state, reach(self) + 1, **options)

    def init_state(self, n: int) -> Tensor:
        """The state of ``n`` sequences before any token, on the module's device."""
        check_sizes(n=n)
        dtype = torch.promote_types(self.weight.dtype, autocast_dtype(self.weight))
        return torch.zeros(n, self.in_channels, reach(self), dtype=dtype, device=self.weight.device)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.kernel_size[0]}, bias={self.bias is not None}"


def keep_inputs_(x: Tensor, state: Tensor, conv_size: int, **options: Any) -> None:
    """Update the state as a step of any convolution of that size would. It needs no weights."""
    causal_conv1d_step(x, x.new_zeros(x.size(-1), conv_size), None, state, **options)


def reach(conv: nn.Conv1d) -> int:
    """How many earlier tokens the convolution reads, if it is causal."""
    return conv.dilation[0] * (conv.kernel_size[0] - 1)


def convolve_causally(conv: nn.Conv1d, call: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run ``call``, torch's form of ``conv``, on ``[B, T, C]``, with its last tap on the current
    token whatever its padding."""
    if conv.stride != (1,):
        raise ValueError(f"linattn: conv1d must have a stride of 1, got {conv.stride[0]}")
    named = {"valid": 0, "same": reach(conv) // 2}
    first = named[conv.padding] if isinstance(conv.padding, str) else conv.padding[0]
    y = call(pad(x.mT, (reach(conv), 1)))  # the one at the end allows T = 0
    return y[..., first : first + x.size(1)].mT
