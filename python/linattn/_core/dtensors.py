"""Recognises DTensors, and lets a plain tensor, such as a mask, take part in their arithmetic."""

from typing import Any

import torch
from torch import Tensor


def is_dtensor(x: Tensor) -> bool:
    """``isinstance(x, DTensor)``, without the import, which takes a second."""
    return hasattr(x, "device_mesh")


def replicated_like(x: Tensor, other: Any) -> Any:
    """x, as a replicated DTensor on ``other``'s mesh if only ``other`` is a DTensor."""
    if is_dtensor(x) or not is_dtensor(other):
        return x
    tensor, mesh = torch.distributed.tensor, other.device_mesh  # imported, since one exists
    return tensor.DTensor.from_local(x, mesh, [tensor.Replicate()] * mesh.ndim)
