"""Tells the convolution and the recurrence about the call of their layer.

A layer passes its spare keyword arguments on to both, but neither its mask nor, to the delta rule,
its cache. A hook on the layer adds what they need as one more keyword.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linattn._core.documents import Documents, end_to_end
from linattn._core.dtypes import device_type, is_autocasting, state_dtype
from linattn._core.in_place import may_step
from linattn._core.torch_private import map_tensors, member
from linattn._pickles import pickled

from .._calls.arguments import Arguments, by_name, moved, replace_arguments
from .._calls.caches import cached_layer_idx, find_cache, holds_tokens, records_past
from .._calls.documents import MARKS, refusal
from .._calls.history import EMPTY, History, write_history
from .._calls.layout import LAYOUT, Layout, read_call
from .._calls.refusals import Refusals
from .._calls.traits import Traits
from .adopted_cache import adopt
from .relay import open_envelope

Result = tuple[Tensor, Any]  # the output, and the final state or None
RECORDS = "the cache records its past"
_CALL = "linattn_call"
_SKIPPED = "the layer's forward was called directly, which skips its hooks"


class LayerCall:
    """One call of a layer on ``[B, T]`` tokens."""

    def __init__(self, padding: Tensor | None, documents: Documents | None, in_place: bool) -> None:
        self.padding = padding  # [B, T], True = ignore
        self.documents = documents
        self.in_place = in_place  # False if a backward pass or a rollback needs the old states
        self._taken = 0  # the tokens that run_next has been given

    def to(self, *args: Any, **kwargs: Any) -> "LayerCall":
        """For a ``device_map``, which moves a layer's arguments after its hook has run."""
        padding, documents = moved((self.padding, self.documents), *args, **kwargs)
        return LayerCall(padding, documents, self.in_place)

    def can_step(self, tokens: Tensor, state: Tensor) -> bool:
        """Whether a recurrence's step can take these tokens and update the state in place."""
        return self._steps(tokens, state, state_dtype(tokens.dtype))

    def can_step_convolution(self, tokens: Tensor, state: Tensor) -> bool:
        return self._steps(tokens, state, tokens.dtype)

    def _steps(self, tokens: Tensor, state: Tensor, dtype: torch.dtype) -> bool:
        is_allowed = self.in_place and self.documents is None
        return is_allowed and may_step(state, dtype, tokens.size(1) == 1)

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
        rows = self.documents.numbers[:, -1]
        last = map_tensors(lambda x: x[rows], states)
        return out[0].unflatten(0, tokens[0].shape[:2]), last


def copy_for_backward(state: Tensor | None) -> Tensor | None:
    """The cache overwrites its state, which the backward pass still needs."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def layer_call(options: dict[str, Any]) -> LayerCall:
    """The call that these keyword arguments of a convolution or recurrence come from."""
    if _CALL in options:
        return options[_CALL]
    is_marked = any(options.get(name) is not None for name in MARKS)
    if is_marked or (LAYOUT in options and options[LAYOUT].documents is not None):
        raise ValueError(refusal(_SKIPPED))
    return LayerCall(None, None, in_place=False)


def decode_call(
    layer: Any, tokens: Tensor, cache: Any, mask: Tensor | None, options: dict[str, Any]
) -> tuple[LayerCall, Tensor] | None:
    """The call and the recurrent state, if the call is a plain step in place: it has no mask and no
    autocast, and the convolution's weights need no loading."""
    call = options.get(_CALL)
    if call is None or cache is None or mask is not None or is_autocasting(device_type(tokens)):
        return None
    state = cache.get_recurrent_state(layer.layer_idx)
    if state is None or "_hf_hook" in vars(member(layer, "conv1d")):
        return None
    return (call, state) if call.can_step(tokens, state) else None


def with_call(options: dict[str, Any], mask: Any, tokens: Tensor) -> dict[str, Any]:
    """The keywords of a forward of ours, which must heed its mask even without the hook."""
    if _CALL in options:
        return options
    call = layer_call(options)
    call.padding = read_alone({"attention_mask": mask}, tokens, EMPTY, _SKIPPED)[0].padding
    return options | {_CALL: call}


def read_alone(
    given: dict[str, Any], tokens: Tensor, history: History, obstacle: str | None
) -> tuple[Layout, dict[str, Any]]:
    """``read_call`` for recurrent layers whose call no model has read."""
    refusals = Refusals(is_replayed=False)
    return read_call(given, tokens, Traits(), history, refusals, lambda _: obstacle)


@pickled
def prepare_accelerated_layer(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """The layer's forward pre-hook."""
    kwargs = open_envelope(kwargs)
    refuse_arguments(kwargs, layer._linattn_set_by_the_layer)
    given = by_name(layer, args, kwargs)
    tokens, cache = given[layer._linattn_parameters[0]], find_cache(given)
    layer_idx = cached_layer_idx(layer)
    changes: dict[str, Any] = {}
    records = records_past(cache, layer_idx)
    if (layout := given.get(LAYOUT)) is None:
        history = History(length=None) if holds_tokens(cache, layer_idx) else EMPTY
        obstacle = layer._linattn_obstacle or (RECORDS if records else None)
        layout, changes = read_alone(given, tokens, history, obstacle)
    if layout.documents is not None and getattr(layer, "_kernel_repo", None) is not None:
        raise ValueError(refusal("a kernel from the Hub has replaced the whole layer"))
    in_place = not records and not torch.is_grad_enabled()
    call = LayerCall(layout.padding, layout.documents, in_place)
    adopt(cache, layer_idx, tokens, call.padding)
    if LAYOUT in given:
        write_history(cache, layout.history)
    if changes:
        args, kwargs = replace_arguments(layer._linattn_parameters, args, kwargs, changes)
    return args, {name: x for name, x in kwargs.items() if name not in MARKS} | {_CALL: call}


def refuse_arguments(options: dict[str, Any], set_by_the_layer: tuple[str, ...]) -> None:
    """Refuse the keyword arguments that would change the convolution or the recurrence."""
    if options.get("dilation", 1) != 1:
        raise ValueError(f"linattn: dilation must be 1, got {options['dilation']}")
    for name in set_by_the_layer:
        if name in options:
            raise TypeError(f"linattn: {name} cannot be given, since the layer sets it")
