"""Makes each operation of a cache reach its recurrent states, or be refused before it begins.

``transformers`` selects and repeats only the rows of keys and values, and neither reorders nor
resets MiniMax's states. So the first accelerated layer that meets a cache adopts it: it gives that
one object methods of ours. A subclass would not do, since ``torch.compile`` cannot change an
object's class. The tensors stay where ``transformers`` keeps them, so an untouched model can
continue from the cache.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from linattn._core.in_place import is_writable
from linattn._pickles import pickled

from .._calls.caches import check_rows, place_in
from .._calls.history import Note, note_of, select_rows
from . import rollback

_ON_ROWS = ("reorder_cache", "batch_select_indices", "batch_repeat_interleave", "reset")
_ON_THE_PAST = ("crop", "activate_past_recording")


def adopt(cache: Any, layer_idx: int | None, tokens: Tensor, padding: Tensor | None) -> None:
    """Prepare the cache for a layer's call on ``[B, T, E]`` tokens."""
    if cache is None or isinstance(cache, list | tuple):  # RWKV's state, or an xLSTM block's
        return
    if not hasattr(cache, "_linattn_adopted"):
        _add_operations(cache)
    if layer_idx is not None:
        place = place_in(cache, layer_idx)
        _fit_states(place, tokens.size(0))
        if place.record_past:
            rollback.note_call(place, tokens.size(1), padding)


def _add_operations(cache: Any) -> None:
    """The methods hold the cache's lists and not the cache. So copies and pickles get their own,
    and no reference cycle keeps the tensors alive."""
    is_minimax = hasattr(cache, "linear_cache")  # which refuses crop itself
    own_states = cache.linear_cache if is_minimax else []
    for name in _ON_ROWS if is_minimax else (*_ON_ROWS, *_ON_THE_PAST):
        if getattr(type(cache), name).__module__.startswith("transformers."):  # not a user's
            setattr(
                cache,
                name,
                partial(cache_operation, name, cache.layers, own_states, note_of(cache)),
            )
    cache._linattn_adopted = True


def _fit_states(place: Any, rows: int) -> None:
    """Make the place's tensors ones that this call can write to, since the cache reuses them."""
    state = place.conv_states[0]
    if state is None:
        return
    if place.has_previous_state[0]:
        check_rows(state.size(0), rows)
        if not is_writable(state):
            place.cumulative_length_linear = place.cumulative_length_linear.clone()
            for states in (place.conv_states, place.recurrent_states):
                states.update({i: x.clone() for i, x in states.items() if x is not None})
    elif state.size(0) != rows or state.requires_grad:  # left by a conversation before a reset
        place.conv_states[0] = place.recurrent_states[0] = None
        place.is_conv_states_initialized[0] = place.is_recurrent_states_initialized[0] = False


@pickled
def cache_operation(
    name: str, layers: list[Any], own_states: list[Any], note: Note, /, *args: Any, **kwargs: Any
) -> None:
    """A method of an adopted cache."""
    getattr(_Operations(layers, own_states, note), name)(*args, **kwargs)


class _Operations:
    """The methods of ``transformers.Cache``, on its layers, MiniMax's states and our note."""

    def __init__(self, layers: list[Any], own_states: list[Any], note: Note) -> None:
        self.layers = layers
        self.own_states = own_states
        self.note = note
        self.places = [x for x in layers if hasattr(x, "conv_states")]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        def select(x: Tensor) -> Tensor:
            return x.index_select(0, beam_idx.to(x.device))

        for layer in self.layers:
            layer.reorder_cache(beam_idx)
        for place in self.places:
            rollback.select_rows(place, select)
        select_rows(self.note, select)
        self.own_states[:] = (select(x) if isinstance(x, Tensor) else x for x in self.own_states)

    def batch_select_indices(self, indices: Any) -> None:
        if (rows := self._rows()) is not None:
            self.reorder_cache(rows[torch.as_tensor(indices, device=rows.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (rows := self._rows()) is not None:
            self.reorder_cache(rows.repeat_interleave(repeats))

    def reset(self) -> None:
        for layer in self.layers:
            layer.reset()
        self.own_states[:] = [None] * len(self.own_states)
        self._forget_the_past()

    def crop(self, tokens_to_remove: int) -> None:
        count = -int(tokens_to_remove)
        for place in self.places:
            rollback.check_crop(place, count)
        for place in self.places:
            rollback.skip_padding(place, count)
        for layer in self.layers:
            layer.crop(-count)
        self._forget_the_past()

    def activate_past_recording(self, **options: Any) -> None:
        for layer in self.layers:
            if hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording(**options)
        self._forget_the_past()

    def _forget_the_past(self) -> None:
        for place in self.places:
            rollback.forget(place)

    def _rows(self) -> Tensor | None:
        """The numbers of the rows, or None if the cache is empty."""
        states = [x.conv_states[0] for x in self.places if x.has_previous_state[0]]
        states += [x for x in self.own_states if isinstance(x, Tensor)]
        return torch.arange(states[0].size(0), device=states[0].device) if states else None
