"""Remembers how many of a ``WindowState``'s rows are sinks, which its shapes do not show.

Stored programs take and return a state as five tensors, and a check must not wait for a GPU. So the
number is an attribute of the tensor ``length``. It stays with that tensor in any tuple, and in
``torch.save`` and ``copy.deepcopy``. A state without it is taken to fit any call.
"""

from typing import Any, TypeVar

import torch

_State = TypeVar("_State")


def recorded_sinks(state: Any) -> int | None:
    """The number of sinks that ``state`` was made with. Other kinds of state have None."""
    return getattr(getattr(state, "length", None), "linattn_sinks", None)


def record_sinks(state: _State, sinks: int) -> _State:
    """A ``WindowState`` that has ``state``'s memory and remembers the number of sinks."""
    recorded: Any = state
    if torch.compiler.is_compiling():  # which sets no attribute on one of an operator's results
        recorded = type(recorded)(*recorded[:-1], recorded.length.detach())
    recorded.length.linattn_sinks = sinks
    return recorded


def keep_sinks(copy: _State, original: Any) -> _State:
    """``copy`` with the record that ``original`` has, if any."""
    sinks = recorded_sinks(original)
    return copy if sinks is None else record_sinks(copy, sinks)


def check_sinks(state: Any, sinks: int | None) -> None:
    """Refuse a state that was made with another number of sinks."""
    recorded = recorded_sinks(state)
    if recorded is not None and sinks is not None and recorded != sinks:
        raise ValueError(
            f"linattn: the state was made with sinks={int(recorded)}, and cannot be used with "
            f"sinks={int(sinks)}; keep the window and the sinks that made it"
        )
