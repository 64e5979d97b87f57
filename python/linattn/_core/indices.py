"""Wrong offsets, where Python computes with them. As in the operators, the CPU refuses them, and a
GPU gives NaN, since an error would have to wait for it."""

import torch
from torch import Tensor

from linattn._core.checks import refuse_if
from linattn._core.torch_private import is_exporting


def are_out_of_order(offsets: Tensor, length: int) -> Tensor:
    """Bool scalar: whether the offsets decrease, or lie outside a row of ``length`` tokens."""
    return ((offsets < 0) | (offsets > length)).any() | (offsets.diff() < 0).any()


def refused_or_nan(x: Tensor, is_wrong: Tensor, message: str) -> Tensor:
    """x, or if the bool scalar is True, an error on the CPU and all NaN elsewhere."""
    if _can_raise(is_wrong):
        refuse_if(is_wrong, message)
        return x
    return x.masked_fill(is_wrong, torch.nan)


def _can_raise(x: Tensor) -> bool:
    """An ONNX graph cannot raise either."""
    return x.is_cpu and not (is_exporting() and torch.onnx.is_in_onnx_export())
