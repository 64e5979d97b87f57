"""The layers' parameters: which stay in float32 and out of weight decay, and how they start."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from linattn._core.dtypes import state_dtype, widen
from linattn._core.fsdp import fill_

_Self = TypeVar("_Self", bound="KeepsFloat32")
_Gated = TypeVar("_Gated", bound="WithGates")
_HALF = (torch.float16, torch.bfloat16)


class KeepsFloat32(nn.Module):
    """A module whose ``_float32_names`` are parameters that stay float32 beside half precision,
    through casts and loading. They are of size 1 or more, where half precision would round an
    optimiser's step away."""

    _float32_names: ClassVar[tuple[str, ...]] = ()

    def _float32_parameters(self) -> list[Tensor]:
        return [
            x
            for name, x in self._parameters.items()
            if name in self._float32_names and x is not None
        ]

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        kept = [y for x in self._float32_parameters() for y in (x, x.grad)]

        def convert(x: Tensor) -> Tensor:
            y = fn(x)
            is_rounded = y.dtype in _HALF and y.dtype != x.dtype
            return x.to(y.device, torch.float32) if is_rounded and any(x is z for z in kept) else y

        return super()._apply(convert, recurse)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for key in (prefix + name for name in self._float32_names):
            if getattr(state_dict.get(key), "dtype", None) in _HALF:  # assign=True would keep it
                state_dict[key] = widen(state_dict[key])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for x in self._float32_parameters():
            if x.dtype in _HALF:  # as in a pickle of 0.2.0
                x.data = widen(x.data)


class WithGates(KeepsFloat32):
    """A layer whose ``_float32_names`` are its gates' parameters. They set its time scales, which
    weight decay would pull together, so they carry ``_no_weight_decay = True``.

    torch drops a parameter's attributes whenever it copies or replaces the parameter, so each of
    those ways sets the flag again.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP2 writes straight into `_parameters`, unless the class has its own `__setattr__`.
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._flag_gates()

    def _apply(self: _Gated, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Gated:
        super()._apply(fn, recurse)
        self._flag_gates()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._flag_gates()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._flag_gates()

    def _flag_gates(self) -> None:
        for x in self._float32_parameters():
            vars(x)["_no_weight_decay"] = True


def draw_log_rates_(A_log: Tensor, smallest: float) -> None:
    """Mamba-2's start: ``exp(A_log)`` is uniform from ``smallest`` to 16, and never 0."""
    fraction = torch.rand(A_log.shape, dtype=torch.float32, device=A_log.device)
    fill_(A_log, (16 - (16 - smallest) * fraction).log())


def draw_step_bias_(dt_bias: Tensor) -> None:
    """Mamba-2's start: ``softplus(dt_bias)`` is log-uniform from 0.001 to 0.1."""
    log_step = torch.empty(dt_bias.shape, dtype=torch.float32, device=dt_bias.device)
    step = log_step.uniform_(math.log(0.001), math.log(0.1)).exp()
    fill_(dt_bias, step.expm1().log())


def wide_parameter(
    size: int | tuple[int, ...], device: torch.device | str | None, dtype: torch.dtype | None
) -> nn.Parameter:
    """An uninitialised parameter for :class:`KeepsFloat32`, in a layer of ``dtype``."""
    dtype = state_dtype(dtype or torch.get_default_dtype())
    return nn.Parameter(torch.empty(size, device=device, dtype=dtype))


def reset_submodules(module: nn.Module) -> None:
    """Call ``reset_parameters`` on each child that has it, and look inside those that do not."""
    for child in module.children():
        if hasattr(type(child), "reset_parameters"):
            child.reset_parameters()  # type: ignore[operator]
        else:
            reset_submodules(child)
