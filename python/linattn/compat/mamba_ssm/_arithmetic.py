"""What stands around the scans in both of Mamba's blocks."""

import math

import torch
from torch import Tensor
from torch.nn.functional import linear

from linattn._core.dtypes import state_dtype

NO_LIMIT = (-math.inf, math.inf)  # of mamba_ssm's functions, only Mamba-2's scan clamps dt


def norm_eps(eps: float | None, x: Tensor) -> float:
    """None is the resolution of the dtype in which x is normalised, as in torch's ``rms_norm``."""
    return torch.finfo(state_dtype(x.dtype)).eps if eps is None else eps


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Layers pass a float32 bias beside a half-precision weight."""
    return linear(x, weight, None if bias is None else bias.to(weight.dtype))
