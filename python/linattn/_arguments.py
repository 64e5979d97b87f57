"""Checks of arguments that an operator would misread, or would see too late."""

from typing import Any

import torch
from torch import Tensor


def refuse_gradients(**numbers: Any) -> None:
    """Options such as ``scale`` are read as floats, which would silently drop their gradient."""
    for name, x in numbers.items():
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"linattn: {name} must be a float, got a tensor that requires a gradient, which "
                "it would not receive"
            )


def stored_float(name: str, x: float) -> float:
    """A layer's option. It outlives the grad mode in which the layer is made."""
    with torch.enable_grad():
        refuse_gradients(**{name: x})
    return float(x)
