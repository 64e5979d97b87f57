"""The activations of ``fla.modules.activations``, in torch. Each output has its input's dtype."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from linattn._core.checks import check_shape
from linattn._core.dtypes import widen
from linattn._ops.norm import apply_gate


def elu_p1(x: Tensor) -> Tensor:
    """``elu(x) + 1``, as ``exp(x)`` below 0, where the sum would cancel."""
    return (x + 1).where(x > 0, x.clamp(max=0).exp()).to(x.dtype)


def fast_gelu_impl(x: Tensor) -> Tensor:
    """GELU's approximation by tanh."""
    return functional.gelu(x, approximate="tanh")


def logsigmoid(x: Tensor, temperature: float = 1.0) -> Tensor:
    """``log(sigmoid(x)) / temperature``."""
    return (functional.logsigmoid(widen(x)) / temperature).to(x.dtype)


def sigmoid(x: Tensor) -> Tensor:
    """``1 / (1 + exp(-x))``."""
    return torch.sigmoid(x)


def sqrelu(x: Tensor) -> Tensor:
    """``relu(x)²``."""
    return x.relu().square().to(x.dtype)


def swish(x: Tensor) -> Tensor:
    """``x·sigmoid(x)``."""
    return functional.silu(x)


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """``swish(x)·y``, in x's dtype."""
    check_shape(x.shape, y=y)
    return apply_gate(widen(y), x, "silu").to(x.dtype)


ACT2FN: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": fast_gelu_impl,
    "logsigmoid": logsigmoid,
    "relu": functional.relu,
    "sigmoid": sigmoid,
    "silu": swish,
    "sqrelu": sqrelu,
    "swish": swish,
}
