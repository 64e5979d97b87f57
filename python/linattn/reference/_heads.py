"""Feature maps and shared heads in plain PyTorch, for the references and the parity report."""

import torch
from torch import Tensor

from linattn._core.dtypes import state_dtype
from linattn._ops.features import FeatureMap, is_exponential

_FEATURE_MAPS = {
    "elu": lambda x: torch.where(x > 0, x + 1, x.clamp(max=0).exp()),
    "relu": torch.relu,
    "identity": lambda x: x,
    "l2norm": lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt(),
}


def apply_feature_map(x: Tensor, feature_map: FeatureMap) -> Tensor:
    """φ(x), in the state's dtype."""
    dtype = state_dtype(x.dtype)
    if isinstance(feature_map, str):
        return _FEATURE_MAPS[feature_map](x.to(dtype))
    return feature_map(x.to(dtype) if is_exponential(feature_map) else x).to(dtype)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """``[B, h, ...]`` as ``[B, heads, ...]``, where h divides ``heads``. It may be x itself."""
    return x if x.size(1) == heads else x.repeat_interleave(heads // x.size(1), 1)
