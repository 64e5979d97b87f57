"""The layers' parameters: which stay in float32, and how all are drawn anew."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from linattn._core.dtypes import state_dtype, widen

_Self = TypeVar("_Self", bound="KeepsFloat32")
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


def wide_parameter(
    size: int, device: torch.device | str | None, dtype: torch.dtype | None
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
