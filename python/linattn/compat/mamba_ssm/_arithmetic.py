"""What stands around the scans in both of Mamba's blocks."""

import math

from torch import Tensor
from torch.nn.functional import linear, rms_norm

from linattn._core.dtypes import widen

NO_LIMIT = (-math.inf, math.inf)  # of mamba_ssm's functions, only Mamba-2's scan clamps dt


def normalized(x: Tensor, weight: Tensor, eps: float | None, groups: int = 1) -> Tensor:
    """The RMS norm of each group of x's last dimension, in float32 at least."""
    grouped = widen(x).unflatten(-1, (groups, x.size(-1) // groups))
    return rms_norm(grouped, grouped.shape[-1:], eps=eps).flatten(-2) * weight


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Layers pass a float32 bias beside a half-precision weight."""
    return linear(x, weight, None if bias is None else bias.to(weight.dtype))
