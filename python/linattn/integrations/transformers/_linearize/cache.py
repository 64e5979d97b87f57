"""The layers of a linearized model's ``DynamicCache``.

A ``DynamicCache`` applies each operation to its layers in order. So its first layer must refuse all
that a converted one refuses, even if it keeps softmax, or a refusal would leave the cache half
changed.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from linattn._core.in_place import may_overwrite
from linattn._ops.states import WindowState
from linattn._pickles import pickled

from .._calls.history import Note, note_of, select_rows

_NO_WAY_BACK = "be cropped, which assisted generation needs: its state cannot forget a token"


class _Refusing(CacheLayerMixin):  # type: ignore[misc]
    """Refuses to go back in time, and to take tokens from any model but a linearized one."""

    is_croppable = False
    is_claimed = False  # by the linearized model that is about to call update

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.use_claim()
        return super().update(key_states, value_states, *args, **kwargs)

    def use_claim(self) -> None:
        if not self.is_claimed:
            raise ValueError("linattn: a softmax layer cannot use the cache of a linearized one")
        self.is_claimed = False

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove != 0:
            _refuse(_NO_WAY_BACK)

    def activate_past_recording(self, **_: Any) -> NoReturn:
        _refuse(_NO_WAY_BACK)


@pickled
class FirstFullLayer(_Refusing, DynamicLayer):  # type: ignore[misc]
    """The keys and values of a first layer that keeps full softmax attention."""


@pickled
class FirstSlidingLayer(_Refusing, DynamicSlidingWindowLayer):  # type: ignore[misc]
    """The keys and values of a first layer that keeps its own sliding window."""


@pickled
class WindowLayer(_Refusing):
    """Holds a ``WindowState``. New keys and values pass through to the attention function, which
    advances the state. Lengths count every token, as those of a softmax layer beside it do."""

    is_sliding = False
    supports_early_init = False
    sizes: tuple[int, int, int] | None = None  # window, sinks and features; 0.2.0 stored none
    note: Note | None = None  # the cache's, whose rows its first converted layer selects

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.state: WindowState | None = None
        self.cumulative_length = 0
        self.is_initialized = False
        self.is_packed = False  # then no state was kept
        self.is_claimed = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing to do: the first call of the operator makes the state."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.use_claim()
        return key_states, value_states

    def advance(self, state: WindowState | None, tokens: int) -> None:
        self.state, self.is_packed, self.is_initialized = state, state is None, True
        self.cumulative_length += tokens

    def can_step(self) -> bool:
        """Whether a step may update the state in place."""
        if self.state is None or torch.is_grad_enabled():
            return False
        return all(may_overwrite(x) for x in self.state)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.cumulative_length + query_length, 0

    def get_max_length(self) -> int:
        return -1

    # The next three methods take exactly the arguments that a softmax layer's take, so that either
    # all layers of a cache change or none does.

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(lambda x: x.index_select(0, beam_idx.to(x.device)))

    def batch_select_indices(self, indices: Any) -> None:
        self._select(lambda x: x[indices, ...])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(lambda x: x.repeat_interleave(repeats, 0))

    def _select(self, select: Callable[[Tensor], Tensor]) -> None:
        if self.state is not None:
            self.state = WindowState(*map(select, self.state))
            select_rows(self.note or {}, select)

    def offload(self) -> NoReturn:
        _refuse("be offloaded")

    def prefetch(self) -> None:
        """Nothing to do: the state never leaves its device."""


_KNOWN_LAYERS = (
    WindowLayer,
    FirstFullLayer,
    FirstSlidingLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)


def check(cache: Any, config: Any, rows: int) -> None:
    """Refuse, before a call on ``rows`` sequences, a cache that any layer could not continue."""
    if not isinstance(cache, DynamicCache):
        _refuse(f"be a {type(cache).__name__}; use a DynamicCache, the default")
    if cache.offloading:
        _refuse("be offloaded")
    stored = config.linattn
    sizes = stored["window"], stored["sinks"], stored["num_features"]
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, WindowLayer):
            if str(index) not in stored["layers"] or layer.sizes not in (None, sizes):
                _refuse("be continued by a model that was linearized with other options")
            if layer.is_packed:
                _refuse("be continued after packed documents")
            if layer.state is not None and (held := layer.state.length.size(0)) != rows:
                _refuse(f"take a batch of {rows}, since it holds a batch of {held}")
        elif str(index) in stored["layers"] and layer.get_seq_length() > 0:
            _refuse("start from the keys and values that a softmax layer has cached")
    lengths = [cache.get_seq_length(index) for index in range(config.num_hidden_layers)]
    if any(length != lengths[0] for length in lengths):
        _refuse(f"be continued, since its layers hold different numbers of tokens: {lengths}")
    if stored["layers"] and cache.layers and type(cache.layers[0]) not in _KNOWN_LAYERS:
        _refuse(f"hold a {type(cache.layers[0]).__name__}")


def admit(cache: Any) -> None:
    """Let the call that follows update a first layer that keeps softmax."""
    if cache.layers and isinstance(cache.layers[0], FirstFullLayer | FirstSlidingLayer):
        cache.layers[0].is_claimed = True


def claim(cache: Any, index: int, sizes: tuple[int, int, int]) -> WindowLayer:
    """The place of a converted layer, which may then call ``update``. At the first call it
    replaces the empty one that transformers made."""
    while len(cache.layers) <= index:  # a cache that was made without a config
        cache.layers.append(cache.layer_class_to_replicate())
    if not isinstance(cache.layers[index], WindowLayer):
        is_first = not any(isinstance(x, WindowLayer) for x in cache.layers)
        cache.layers[index] = WindowLayer()
        cache.layers[index].note = note_of(cache) if is_first else None
    if not isinstance(cache.layers[0], _Refusing):
        cache.layers[0] = _refusing(cache.layers[0])
    place = cache.layers[index]
    place.is_claimed, place.sizes = True, sizes
    return place


def _refusing(layer: Any) -> _Refusing:
    """A first layer that holds the same keys and values as this one of transformers."""
    first = FirstSlidingLayer(layer.sliding_window) if layer.is_sliding else FirstFullLayer()
    if layer.is_initialized:
        first.lazy_initialization(layer.keys, layer.values)
        first.keys, first.values = layer.keys, layer.values
    if layer.is_sliding:
        first.cumulative_length = layer.cumulative_length
    return first


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"linattn: a linearized model's cache cannot {what}")
