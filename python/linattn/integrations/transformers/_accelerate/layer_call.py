"""Tells the convolution and the recurrence about the call of their layer.

A layer passes its spare keyword arguments on to both, but neither its mask nor, to the delta rule,
its cache. A hook on the layer adds what they need as one more keyword.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linattn._core.documents import Documents, end_to_end
from linattn._core.dtypes import state_dtype
from linattn._core.in_place import may_overwrite
from linattn._pickles import pickled

from .._calls.arguments import Arguments, by_name
from .._calls.caches import cache_obstacle, cached_layer_idx, find_cache, records_past
from .._calls.documents import MARKS, find_starts, refusal, to_documents
from .._calls.padding import find_padding
from .adopted_cache import adopt
from .relay import DOCUMENTS, PADDING, open_envelope

Result = tuple[Tensor, Any]  # the output, and the final state or None
_CALL = "linattn_call"


class LayerCall:
    """One call of a layer on ``[B, T]`` tokens."""

    def __init__(self, padding: Tensor | None, documents: Documents | None, in_place: bool) -> None:
        self.padding = padding  # [B, T], True = ignore
        self.documents = documents
        self.in_place = in_place  # False if a backward pass or a rollback needs the old states
        self._taken = 0  # the tokens that run_next has been given

    def can_step(self, tokens: Tensor, state: Tensor) -> bool:
        """Whether a recurrence's step can take these tokens and update the state in place."""
        return self._steps(tokens, state, state_dtype(tokens.dtype))

    def can_step_convolution(self, tokens: Tensor, state: Tensor) -> bool:
        return self._steps(tokens, state, tokens.dtype)

    def _steps(self, tokens: Tensor, state: Tensor, dtype: torch.dtype) -> bool:
        fits = tokens.size(1) == 1 and state.dtype == dtype
        return self.in_place and fits and may_overwrite(state)

    def start(self, state: Tensor | None) -> Tensor | None:
        """The state to begin from. For packed documents it is None: they only go into an empty
        cache, whose zeros have a row for each row of the batch, not for each document."""
        return copy_for_backward(state) if self.documents is None else None

    def run(self, recurrence: Callable[..., Result], *tokens: Tensor) -> Result:
        """The recurrence on all the tokens. A packed row ends in its last document's state."""
        return self._run(recurrence, tokens, self.padding)

    def run_next(self, recurrence: Callable[..., Result], *tokens: Tensor) -> Result:
        """:meth:`run` on the call's next few tokens, with their part of the padding. A layer whose
        cache records its past runs its last tokens one by one, to store the state after each."""
        if self.padding is None:
            return self._run(recurrence, tokens, None)
        first, self._taken = self._taken, self._taken + tokens[0].size(1)
        return self._run(recurrence, tokens, self.padding[:, first : self._taken])

    def _run(
        self, recurrence: Callable[..., Result], tokens: tuple[Tensor, ...], padding: Tensor | None
    ) -> Result:
        if self.documents is None:
            return recurrence(*tokens, key_padding_mask=padding)
        packed = self.documents.keywords(padding)
        out, states = recurrence(*(end_to_end(x) for x in tokens), **packed)
        last = None if states is None else states[self.documents.numbers[:, -1]]
        return out[0].unflatten(0, tokens[0].shape[:2]), last


def copy_for_backward(state: Tensor | None) -> Tensor | None:
    """The cache overwrites its state, which the backward pass still needs."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def layer_call(options: dict[str, Any]) -> LayerCall:
    """The call that these keyword arguments of a convolution or recurrence come from."""
    if _CALL in options:
        return options[_CALL]
    if any(options.get(name) is not None for name in (*MARKS, DOCUMENTS)):
        raise ValueError(refusal("the layer's forward was called directly, which skips its hooks"))
    return LayerCall(None, None, in_place=False)


def with_call(options: dict[str, Any], mask: Any, tokens: Tensor) -> dict[str, Any]:
    """The keywords of a forward of ours, which must heed its mask even without the hook."""
    if _CALL in options:
        return options
    call = layer_call(options)
    call.padding = find_padding(mask, tokens)
    return options | {_CALL: call}


@pickled
def prepare_accelerated_layer(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """The layer's forward pre-hook."""
    kwargs = open_envelope(kwargs)
    refuse_arguments(kwargs, layer._linattn_set_by_the_layer)
    given = by_name(layer, args, kwargs)
    tokens, cache = given[layer._linattn_parameters[0]], find_cache(given)
    padding = find_padding(given.get("attention_mask"), tokens)
    documents, layer_idx = given.get(DOCUMENTS), cached_layer_idx(layer)
    if DOCUMENTS not in given and (starts := find_starts(given, tokens, padding)) is not None:
        documents = to_documents(
            starts, layer._linattn_obstacle or cache_obstacle(cache, layer_idx)
        )
    if documents is not None and getattr(layer, "_kernel_repo", None) is not None:
        raise ValueError(refusal("a kernel from the Hub has replaced the whole layer"))
    call = LayerCall(
        given.get(PADDING) if padding is None else padding,
        documents,
        in_place=not records_past(cache, layer_idx) and not torch.is_grad_enabled(),
    )
    adopt(cache, layer_idx, tokens, call.padding)
    kwargs = {name: x for name, x in kwargs.items() if name not in MARKS}
    if padding is not None and isinstance(mask := kwargs.get("attention_mask"), Tensor):
        kwargs["attention_mask"] = mask[:, -tokens.size(1) :]  # MambaModel leaves the past in
    return args, kwargs | {_CALL: call}


def refuse_arguments(options: dict[str, Any], set_by_the_layer: tuple[str, ...]) -> None:
    """Refuse the keyword arguments that would change the convolution or the recurrence."""
    if options.get("dilation", 1) != 1:
        raise ValueError(f"linattn: dilation must be 1, got {options['dilation']}")
    for name in set_by_the_layer:
        if name in options:
            raise TypeError(f"linattn: {name} cannot be given, since the layer sets it")
