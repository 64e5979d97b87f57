"""What a call's cache holds, whichever way its family keeps it.

``layer_idx`` is a layer that stores its convolution's inputs in the cache. It is None for the
families that have no such layer: RWKV's cache is a list of tensors, and MiniMax's and xLSTM's have
containers of their own for the states.
"""

from typing import Any, Protocol

import torch
from torch import Tensor


class RecurrentCache(Protocol):
    """The methods of ``transformers.Cache`` that hold a convolution's and a recurrence's state."""

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None: ...

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, /, *, state_idx: int, conv_kernel_size: int
    ) -> Tensor: ...

    def increase_count(self, layer_idx: int, state_idx: int, /) -> None: ...

    def get_recurrent_state(self, layer_idx: int) -> Tensor | None: ...

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int: ...

    def update_recurrent_state(self, states: list[Tensor | None], layer_idx: int, /) -> Tensor: ...

    def is_recording_past(self, layer_idx: int) -> bool: ...


def cached_layer_idx(layer: Any) -> int | None:
    has_convolution = hasattr(layer, "conv1d") or hasattr(layer, "conv_1d")
    return getattr(layer, "layer_idx", None) if has_convolution else None


def find_cache(given: dict[str, Any]) -> Any:
    # transformers deprecates the last two names.
    for name in ("cache", "cache_params", "past_key_values"):
        if given.get(name) is not None:
            return given[name]
    state = given.get("state")
    return state if isinstance(state, list | tuple) else None


def place_in(cache: Any, layer_idx: int) -> Any:
    """The part of the cache that holds a recurrent layer's states."""
    if layer_idx >= len(cache.layers) or not hasattr(cache.layers[layer_idx], "conv_states"):
        raise ValueError(
            f"linattn: the cache has no place for the states of layer {layer_idx}; "
            "make it from the model's config, as in DynamicCache(config=model.config)"
        )
    return cache.layers[layer_idx]


def check_rows(held: int, rows: int) -> None:
    """Refuse a call of ``rows`` rows on a filled cache that holds another number."""
    if held != rows:
        raise ValueError(
            f"linattn: the cache holds {held} rows, but the call has {rows}; "
            "use its batch_repeat_interleave or batch_select_indices first"
        )


def count_tokens(cache: RecurrentCache, layer_idx: int, state_idx: int, count: int) -> None:
    """Add the tokens of a step in place to the cache's length. Its own method adds only one."""
    cache.increase_count(layer_idx, state_idx)
    if count != 1 and state_idx == 0:
        place_in(cache, layer_idx).cumulative_length_linear.add_(count - 1)


def holds_tokens(cache: Any, layer_idx: int | None) -> bool:
    """True also for a cache that does not show it."""
    if cache is None:
        return False
    if layer_idx is not None:
        return place_in(cache, layer_idx).has_previous_state[0]
    if hasattr(cache, "linear_cache"):
        return any(isinstance(x, Tensor) for x in cache.linear_cache)
    if hasattr(cache, "rnn_state"):  # the first call adds that flag
        return not getattr(cache, "rnn_state_initial", True)
    return True


def records_past(cache: RecurrentCache | None, layer_idx: int | None) -> bool:
    return cache is not None and layer_idx is not None and place_in(cache, layer_idx).record_past


def uses_cache(model: Any, given: dict[str, Any]) -> bool:
    """Whether this call of the model is given a cache, or will make one."""
    use_cache = model.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    checkpoints = getattr(model, "gradient_checkpointing", False)  # some models cannot
    is_checkpointed = checkpoints and model.training and torch.is_grad_enabled()
    return find_cache(given) is not None or (use_cache and not is_checkpointed)
