"""A converted layer's place in a ``DynamicCache``."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from linattn._core.in_place import may_overwrite
from linattn._ops.states import WindowState
from linattn._pickles import pickled


@pickled
class WindowLayer(CacheLayerMixin):  # type: ignore[misc]
    """Holds a ``WindowState``. New keys and values pass through to the attention function, which
    advances the state. Lengths count every token, as those of a softmax layer beside it do."""

    is_sliding = False
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.state: WindowState | None = None
        self.cumulative_length = 0
        self.is_initialized = False
        self.is_packed = False  # then no state was kept
        self.is_claimed = False  # by the converted layer that is about to call update

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing to do: the first call of the operator makes the state."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_claimed:
            raise ValueError("linattn: a softmax layer cannot use the cache of a linearized one")
        self.is_claimed = False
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

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.state is not None:
            self.state = WindowState(
                *(x[torch.as_tensor(indices).to(x.device)] for x in self.state)
            )

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.state is not None:
            self.state = WindowState(*(x.repeat_interleave(repeats, 0) for x in self.state))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove != 0:
            _refuse("be cropped, which assisted generation needs: its state cannot forget a token")


def check(cache: Any, converted: Iterable[int]) -> None:
    """Refuse now what a layer could not continue from after earlier ones have advanced."""
    if not isinstance(cache, DynamicCache):
        _refuse(f"be a {type(cache).__name__}; use a DynamicCache, the default")
    if cache.offloading:
        _refuse("be offloaded")
    for layer in (cache.layers[index] for index in converted if index < len(cache.layers)):
        if not isinstance(layer, WindowLayer):
            if layer.get_seq_length() > 0:
                _refuse("start from the keys and values that a softmax layer has cached")
        elif layer.is_packed:
            _refuse("be continued after packed documents")


def claim(cache: Any, index: int) -> WindowLayer:
    """The layer's place. At the first call it replaces the empty one that transformers made."""
    while len(cache.layers) <= index:  # a cache that was made without a config
        cache.layers.append(cache.layer_class_to_replicate())
    if not isinstance(cache.layers[index], WindowLayer):
        cache.layers[index] = WindowLayer()
    cache.layers[index].is_claimed = True
    return cache.layers[index]


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"linattn: a linearized model's cache cannot {what}")
