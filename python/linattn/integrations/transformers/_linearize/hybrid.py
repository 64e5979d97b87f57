"""What ``linearize`` adds to an attention layer. The tensors' names and meanings are stored."""

from typing import Any

import torch
from torch import Tensor, nn

from linattn._core.dtypes import widen
from linattn._ops.features import SeparateMaps
from linattn._ops.states import WindowState
from linattn._ops.window import (
    windowed_attention,
    windowed_attention_with_state,
    windowed_decode_step,
)
from linattn._pickles import pickled

from .settings import Heads, Settings

_NEGLIGIBLE = -1e4  # a log weight below any score, and finite in float16
_LOG_RANGE = (-40.0, 30.0)  # of a feature, so that the product of two is a normal float32


@pickled
class Projection(nn.Module):
    """For each head, ``x / spread @ weight + bias``, in the dtype of x."""

    spread: Tensor  # the channels' typical size, so that one learning rate suits every head

    def __init__(self, heads: int, head_dim: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(heads, head_dim, outputs))
        self.bias = nn.Parameter(torch.zeros(heads, 1, outputs))
        self.register_buffer("spread", torch.ones(heads, 1, 1))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        nn.init.ones_(self.spread)

    def forward(self, x: Tensor) -> Tensor:
        return (x / self.spread) @ self.weight.to(x.dtype) + self.bias


@pickled
class Hybrid(nn.Module):
    """Softmax over the window and the sinks, and a fitted linear part for all other keys.

    The linear part sorts the keys softly into ``num_features`` groups, and gives each key a size:
    ``φ(k) = softmax(kW + b)·exp(k·u + c)``. Each query head weighs the groups by
    ``φ(q) = exp(qW' + b')``. It is not normalised, so the query also decides how much the linear
    part counts beside the window.
    """

    query_mean: Tensor
    key_mean: Tensor

    def __init__(self, settings: Settings, heads: Heads) -> None:
        super().__init__()
        self.window, self.sinks = settings.window, settings.sinks
        self.num_features = settings.num_features
        if self.num_features == 0:
            return
        num_heads, num_key_heads, head_dim = heads
        self.query_map = Projection(num_heads, head_dim, self.num_features)
        self.key_map = Projection(num_key_heads, head_dim, self.num_features + 1)
        self.log_weight = nn.Parameter(torch.full((num_heads,), _NEGLIGIBLE))
        self.register_buffer("query_mean", torch.zeros(num_heads, 1, head_dim))
        self.register_buffer("key_mean", torch.zeros(num_key_heads, 1, head_dim))

    def reset_parameters(self) -> None:
        """Go back to the layer before any fit."""
        if self.num_features == 0:
            return
        self.query_map.reset_parameters()
        self.key_map.reset_parameters()
        nn.init.constant_(self.log_weight, _NEGLIGIBLE)
        nn.init.zeros_(self.query_mean)
        nn.init.zeros_(self.key_mean)

    def has_statistics(self) -> bool:
        """Whether ``fit`` has measured the means and spreads. No optimiser changes these buffers,
        and they travel with the weights."""
        spreads = (self.query_map.spread, self.key_map.spread)
        return any(x.any() for x in (self.query_mean, self.key_mean, *(x - 1 for x in spreads)))

    def centre(self, key: Tensor) -> Tensor:
        """Softmax ignores a shift of all keys. Without their mean, the scores lose a large term
        in q alone, which φ(q) would have to reproduce."""
        return key if self.num_features == 0 else (key - self.key_mean).to(key.dtype)

    def query_features(self, query: Tensor) -> Tensor:
        return self.query_map(query - self.query_mean).clamp(*_LOG_RANGE).exp()

    def key_features(self, centred_key: Tensor) -> Tensor:
        groups, size = self.key_map(centred_key).split([self.num_features, 1], 3)
        return (groups.log_softmax(3) + size).clamp(*_LOG_RANGE).exp()

    def options(self) -> dict[str, Any]:
        """The options with which ``windowed_attention``, on centred keys, computes this layer."""
        options: dict[str, Any] = {"window": self.window, "sinks": self.sinks, "feature_map": None}
        if self.num_features > 0:
            options["feature_map"] = SeparateMaps(self.query_features, self.key_features)
            options["linear_log_weight"] = widen(self.log_weight)
        return options

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        state: WindowState | None = None,
        *,
        with_state: bool = False,
        in_place: bool = False,
        **options: Any,
    ) -> tuple[Tensor, WindowState | None]:
        """The output, and the state after it if there is a ``state`` or ``with_state`` asks for
        one. ``in_place`` is the step on one token."""
        key, options = self.centre(key), options | self.options() | {"softmax_scale": scale}
        if state is None and not with_state:
            return windowed_attention(query, key, value, **options), None
        if in_place and state is not None:
            return windowed_decode_step(query, key, value, state, **options), state
        return windowed_attention_with_state(query, key, value, state, **options)

    def extra_repr(self) -> str:
        return f"window={self.window}, sinks={self.sinks}, num_features={self.num_features}"
