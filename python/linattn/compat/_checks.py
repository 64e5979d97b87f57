"""Checks of the arguments that are reshaped or combined here, before any operator sees them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from linattn._core.checks import check_shape, describe


def refuse(**options: object) -> None:
    """Refuse, by name, any of these options that is set."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"linattn: {name} is not supported; leave it at its default")


def check_dims(name: str, x: object, *layouts: str) -> None:
    """Each layout, such as ``"B, C, T"``, names the dimensions of one form that x may have."""
    if isinstance(x, Tensor):
        for form in layouts:  # a generator would cost a step a microsecond
            if x.dim() == form.count(",") + 1:
                return
    forms = " or ".join(f"[{form}]" for form in layouts)
    raise ValueError(f"linattn: {name} must be a tensor of shape {forms}, got {describe(x)}")


def check_indices(name: str, x: Tensor, shape: Sequence[int], device: torch.device) -> None:
    check_shape(shape, **{name: x})
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"linattn: {name} must be int32 or int64, got {x.dtype}")
    if x.device != device:
        raise ValueError(f"linattn: {name} must be on {device}, got {x.device}")
