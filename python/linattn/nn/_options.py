from torch import Tensor

from linattn._arguments import stored_float
from linattn._functional import FeatureMap, zero_ignored


class WithOptions:
    """A layer that holds the options of :func:`linattn.linear_attention`."""

    def _set_options(
        self, feature_map: FeatureMap, normalize: bool, eps: float, scale: float | None
    ) -> None:
        self._set_feature_map(feature_map)
        self.normalize = normalize
        self.eps = stored_float("eps", eps)
        self.scale = None if scale is None else stored_float("scale", scale)

    def _set_feature_map(self, feature_map: FeatureMap) -> None:
        if not isinstance(feature_map, str) and not callable(feature_map):
            raise TypeError(f"feature_map must be a name or a callable, got {feature_map!r}")
        self.feature_map = feature_map

    def _features(
        self, q: Tensor, k: Tensor, key_padding_mask: Tensor | None, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor, str]:
        """Apply a callable feature map here, and leave a named one to the kernels."""
        if isinstance(self.feature_map, str):
            return q, k, self.feature_map
        else:  # TorchScript compiles only the branch that applies
            q, k = zero_ignored(q, k, key_padding_mask, cu_seqlens)
            return self.feature_map(q), self.feature_map(k), "identity"


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """``[B, T, H * D]`` as ``[B, H, T, D]``."""
    return x.unflatten(2, (x.size(2) // head_dim, head_dim)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
