"""Tells the convolution and the recurrence about the call of their layer.

A layer passes its spare keyword arguments on to both, but neither its mask nor, to the delta rule,
its cache. A hook on the layer adds what they need as one more keyword.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from linattn.integrations._documents import (
    DOCUMENTS,
    MARKS,
    Documents,
    cache_obstacle,
    find_padding,
    find_starts,
    refusal,
    separate,
)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
STEP_PADDING = "linattn_padding"  # the keyword for a decode step's padding, which models drop
_CALL = "linattn_call"


class LayerCall:
    """One call of a layer on ``[B, T]`` tokens."""

    def __init__(self, padding: Tensor | None, documents: Documents | None, in_place: bool) -> None:
        self.padding = padding  # [B, T], True = ignore
        self.documents = documents
        self.in_place = in_place  # whether nothing needs the cache's states as they were
        self._taken = 0

    def take_padding(self, count: int) -> Tensor | None:
        """The padding of the recurrence's next tokens. For a cache that records its past, a layer
        runs the last ones singly."""
        if self.padding is None:
            return None
        self._taken += count
        return self.padding[:, self._taken - count : self._taken]


def layer_call(options: dict[str, Any]) -> LayerCall:
    """The call that these keyword arguments of a convolution or recurrence come from."""
    if _CALL in options:
        return options[_CALL]
    if any(options.get(name) is not None for name in (*MARKS, DOCUMENTS)):
        raise ValueError(refusal("the layer's forward was called directly, which skips its hooks"))
    return LayerCall(None, None, in_place=False)


def prepare(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The layer's forward pre-hook. Pickled models name it."""
    refuse_arguments(kwargs, layer._linattn_set_by_the_layer)
    given = by_name(layer, args, kwargs)
    tokens, cache = given["hidden_states"], find_cache(given)
    padding = find_padding(given.get("attention_mask"), tokens)
    documents = given.get(DOCUMENTS)
    if DOCUMENTS not in given and (starts := find_starts(given, tokens, padding)) is not None:
        obstacle = layer._linattn_obstacle or cache_obstacle(cache, layer.layer_idx)
        documents = separate(starts, obstacle)
    if documents is not None and getattr(layer, "_kernel_repo", None) is not None:
        raise ValueError(refusal("a kernel from the Hub has replaced the whole layer"))
    records = cache is not None and cache.is_recording_past(layer.layer_idx)
    call = LayerCall(
        given.get(STEP_PADDING) if padding is None else padding,
        documents,
        in_place=not records and not torch.is_grad_enabled(),
    )
    return args, {name: x for name, x in kwargs.items() if name not in MARKS} | {_CALL: call}


def refuse_arguments(options: dict[str, Any], set_by_the_layer: tuple[str, ...]) -> None:
    """Refuse the keyword arguments that would change the convolution or the recurrence."""
    if options.get("dilation", 1) != 1:
        raise ValueError(f"linattn: dilation must be 1, got {options['dilation']}")
    for name in set_by_the_layer:
        if name in options:
            raise TypeError(f"linattn: {name} cannot be given, since the layer sets it")


def by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return kwargs
    return dict(zip(module._linattn_parameters, args, strict=False)) | kwargs


def note_parameters(module: Any) -> None:
    """For ``by_name``: reading a signature takes longer than a decode step's kernels."""
    parameters = inspect.signature(type(module).forward).parameters.values()
    names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
    module._linattn_parameters = names[1:]


def find_cache(given: dict[str, Any]) -> Any:
    # transformers deprecates the last two names.
    for name in ("cache", "cache_params", "past_key_values"):
        if given.get(name) is not None:
            return given[name]
    return None
