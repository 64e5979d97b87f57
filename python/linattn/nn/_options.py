import torch
from torch import Tensor

from linattn._core.checks import check_constants
from linattn._core.dtypes import widen
from linattn._core.padding import zero_ignored
from linattn._ops.features import FeatureMap, is_exponential, name_of_applied_map, round_features


class WithOptions:
    """A layer that holds the options of :func:`linattn.linear_attention`."""

    # TorchScript cannot test a module's class, so it is given the answer as a constant.
    __constants__ = ("_has_exponential_features",)
    __jit_unused_properties__ = ("_has_exponential_features",)

    @property
    def _has_exponential_features(self) -> bool:
        return is_exponential(self.feature_map)

    def _set_options(
        self, feature_map: FeatureMap, normalize: bool, eps: float, scale: float | None
    ) -> None:
        self._set_feature_map(feature_map)
        self.normalize = normalize
        self.eps = stored_float("eps", eps)
        self.scale = None if scale is None else stored_float("scale", scale)

    def _set_feature_map(self, feature_map: FeatureMap) -> None:
        if not isinstance(feature_map, str) and not callable(feature_map):
            raise TypeError(
                f"linattn: feature_map must be a name or a callable, got {feature_map!r}"
            )
        self.feature_map = feature_map

    def _operands(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        normalize: bool,
        key_padding_mask: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, str, float]:
        """q, k, v, ``feature_map`` and ``eps`` for ``linear_attention`` or its relatives.

        In TorchScript those take only a name, so there a callable feature map is applied here.
        """
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return q, k, v, self.feature_map, self.eps  # type: ignore[return-value]
        elif isinstance(self.feature_map, str):
            return q, k, v, self.feature_map, self.eps
        else:  # TorchScript compiles only the branch that applies
            q, k = zero_ignored(q, k, key_padding_mask, cu_seqlens)
            if self._has_exponential_features:
                q, k = self.feature_map(widen(q)), self.feature_map(widen(k))
                q, k, eps = round_features(q, k, v, normalize, self.eps)
                return q, k, v.to(q.dtype), name_of_applied_map(), eps
            return self.feature_map(q), self.feature_map(k), v, "identity", self.eps


def stored_float(name: str, x: float) -> float:
    """A layer's option as a float. A tensor that requires a gradient is refused even under
    ``no_grad``, since the layer may be trained later and would give it none."""
    if not hasattr(x, "__float__"):
        raise TypeError(f"linattn: {name} must be a float, got {type(x).__name__}")
    with torch.enable_grad():
        check_constants(**{name: x})
    return float(x)


def changed_options(layer: object, *names: str) -> str:
    """For ``extra_repr``: those of these options that differ from the defaults on the class."""
    values = {name: getattr(layer, name) for name in names}
    return "".join(f", {k}={x!r}" for k, x in values.items() if x != getattr(type(layer), k))


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """``[B, T, H * D]`` as ``[B, H, T, D]``."""
    return torch.unflatten(x, 2, (x.size(2) // head_dim, head_dim)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
