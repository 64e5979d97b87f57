"""Applies a callable feature map. The kernels apply a named one themselves.

The features of ``RandomFeatures`` and ``Learned`` are exponentials. They span far more than
float16's range, and φ(q)·φ(k) is often far below the default eps. So:

- They are never rounded to float16. A float16 call runs on the float32 kernels.
- They are positive, so the denominator needs no eps, and the default one is left out. The output
  then does not depend on the size of φ(q), which is scaled to a maximum of 1 lest products
  underflow. φ(k) is never scaled, because states hold it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from linattn._core.dtypes import autocast, autocast_gates, widen, without_autocast
from linattn._core.kinds import check_optional_tensors, check_tensors
from linattn._core.padding import zero_ignored

FeatureMap = str | Callable[[Tensor], Tensor]


class Exponential(nn.Module):
    """A feature map that gives only positive features."""

    __constants__ = ("has_exponential_features",)
    has_exponential_features = True


def is_exponential(feature_map: object) -> bool:
    """Whether the map is an :class:`Exponential`, or a wrapper that shows one's attributes, as
    those of TorchScript, ``torch.compile``, FSDP and peft do."""
    return getattr(feature_map, "has_exponential_features", False)


def name_of_applied_map() -> str:
    """The operators' ``feature_map`` for features that are already in their final dtype.

    Scripts and traces cannot turn autocast off, so they use a name that autocast leaves alone.
    """
    is_torchscript = torch.jit.is_scripting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return "_uncast" if is_torchscript else "identity"


class SeparateMaps(NamedTuple):
    """A feature map for the queries and another for the keys. Like ``Learned``, they are given
    float32 at least, and their features are never rounded to float16."""

    query: Callable[[Tensor], Tensor]
    key: Callable[[Tensor], Tensor]


def map_features(
    feature_map: Any, query: Tensor, key: Tensor, like: Tensor, normalize: bool, eps: float
) -> tuple[Tensor, Tensor, float]:
    """φ(query), φ(key) and the eps to go with them, for a call in the dtype of ``like``.

    ``normalize`` says that the output is divided by the sum of these features' products alone.
    """
    if not (isinstance(feature_map, SeparateMaps) or is_exponential(feature_map)):
        return feature_map(query), feature_map(key), eps
    query, key = _apply(feature_map, query, to_keys=False), map_keys(feature_map, key)
    return round_features(query, key, like, normalize and is_exponential(feature_map), eps)


def map_keys(feature_map: Any, key: Tensor) -> Tensor:
    """φ(key), before :func:`round_features`."""
    return _apply(feature_map, key, to_keys=True)


def _apply(feature_map: Any, x: Tensor, *, to_keys: bool) -> Tensor:
    if isinstance(feature_map, SeparateMaps):
        feature_map = feature_map.key if to_keys else feature_map.query
    elif not is_exponential(feature_map):
        return feature_map(x)
    with without_autocast(x):
        return feature_map(widen(x))


def round_features(
    query: Tensor, key: Tensor, like: Tensor, normalize: bool, eps: float
) -> tuple[Tensor, Tensor, float]:
    """The two rules above, for features in the state's dtype. TorchScript compiles this too."""
    if normalize and eps in (0.0, 1e-6):
        query, eps = query / query.detach().amax(-1, keepdim=True), 0.0
    dtype = torch.float32 if like.dtype == torch.float16 else like.dtype
    return query.to(dtype), key.to(dtype), eps


def plain_arguments(
    query: Tensor,
    key: Tensor,
    feature_map: FeatureMap,
    key_padding_mask: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor, str]:
    """The query, key and ``feature_map`` of the attention operator, for a map that is a name or
    any callable but an :class:`Exponential`."""
    if isinstance(feature_map, str):
        return query, key, feature_map
    if not callable(feature_map):
        raise TypeError(f"linattn: feature_map must be a name or a callable, got {feature_map!r}")
    query, key = zero_ignored(query, key, key_padding_mask, cu_seqlens)
    return *map_features(feature_map, query, key, query, False, 0.0)[:2], "identity"


def exponential_arguments(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]]:
    """The tokens and options of linear attention, with its :class:`Exponential` applied.

    They have their final dtypes, so autocast must be off for the operator.
    """
    query, key = zero_ignored(query, key, options["key_padding_mask"], options.get("cu_seqlens"))
    check_tensors(value=value)
    check_optional_tensors(log_decay=options["log_decay"], beta=options["beta"])
    value = autocast(value)
    for name, x in (("query", query), ("key", key)):
        if (dtype := autocast(x.new_empty(0)).dtype) != value.dtype:
            raise TypeError(f"linattn: {name} must have value's dtype, {value.dtype}, got {dtype}")
    query, key, eps = map_features(
        options["feature_map"], query, key, value, options["normalize"], options["eps"]
    )
    options = options | {"feature_map": name_of_applied_map(), "eps": eps}
    for name in ("log_decay", "beta"):
        if (gates := autocast_gates(options[name])) is not None:
            options[name] = widen(gates) if value.dtype == torch.float16 else gates
    return (query, key, value.to(query.dtype)), options
