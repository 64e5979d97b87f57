"""Lets ``crop`` go back in a cache that records its past, and refuses where it cannot.

A *place* is the part of the cache that holds one recurrent layer's states. Its *history* lists
earlier states, and ``crop(-n)`` takes the n-th last for the state of n tokens ago. But a call adds
only the state before it and those before its last ``recurrent_states_to_keep`` tokens, so a longer
call leaves a gap. And a padded token has an entry there, but none in the convolution's state.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def note_call(place: Any, length: int, padding: Tensor | None) -> None:
    """Note the gap and the padding of a call that is about to add to the history."""
    first, added = len(_history(place)), min(length, place.recurrent_states_to_keep + 1)
    if added < length:
        place._linattn_gap = first + 1  # the entries before this one are too far back
    if padding is not None:
        place._linattn_padding = [*_paddings(place), (first, padding[:, length - added :])]


def check_crop(place: Any, count: int) -> None:
    """Refuse to remove ``count`` tokens unless the place has the state from before them."""
    if count < 0:
        raise RuntimeError(
            f"linattn: crop takes the tokens to remove as a negative number, got {-count}"
        )
    recorded = len(_history(place)) - getattr(place, "_linattn_gap", 0)
    if not place.record_past or count > recorded:
        raise RuntimeError(
            f"linattn: cannot crop {count} tokens, since the cache has recorded the states before "
            f"only {recorded}; first call its activate_past_recording(recurrent_states_to_keep="
            f"{count})"
        )


def skip_padding(place: Any, count: int) -> None:
    """Arrange the convolution's inputs so that cutting off ``count`` columns removes only the real
    tokens among the last ``count``. Each row is rotated left by its number of padded ones."""
    if not _paddings(place):
        return
    inputs, start = place.conv_states[0], len(_history(place)) - count
    padded = torch.cat([x[:, max(start - first, 0) :] for first, x in _paddings(place)], 1)
    width = inputs.size(2)
    columns = (torch.arange(width, device=inputs.device) + padded.sum(1, keepdim=True)) % width
    place.conv_states[0] = inputs.take_along_dim(columns.unsqueeze(1), 2)


def select_rows(place: Any, select: Callable[[Tensor], Tensor]) -> None:
    """Reorder the history, as ``transformers`` reorders the latest states."""
    if place.record_past:
        for states in place.recurrent_states_history.values():
            states[:] = map(select, states)
        place._linattn_padding = [(first, select(x)) for first, x in _paddings(place)]


def forget(place: Any) -> None:
    """Empty the history, and drop the notes on it."""
    if place.record_past:
        _history(place).clear()
        place._linattn_gap, place._linattn_padding = 0, []


def _history(place: Any) -> list[Tensor]:
    return place.recurrent_states_history[0] if place.record_past else []


def _paddings(place: Any) -> list[tuple[int, Tensor]]:
    """For each padded call, its first entry in the history, and ``[B, entries]`` of padding."""
    return getattr(place, "_linattn_padding", [])
