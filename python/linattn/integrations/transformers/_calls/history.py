"""What a cache has read. Each call notes on the cache the part that the cache does not show.

The note is a plain dict in an attribute, so it is copied and pickled with the cache. It holds the
fields of ``History``, and the ``last_hidden`` of ``outputs``. The code that selects a cache's rows
holds that dict too, and calls :func:`select_rows`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linattn._core.checks import has_values

Note = dict[str, Any]


class History(NamedTuple):
    length: Any  # tokens and padding: an int, a tensor whose value is hidden, or None if unknown
    pads: Tensor | None = None  # [B, 1]: how many of those are padding; None if none is
    seq_idx: Tensor | None = None  # [B, 1]: that of each row's last token; None counts as 0
    shift: Tensor | None = None  # [B, 1]: the next position less the row's count of tokens
    is_exact: bool = False  # pads is right: False after a crop, or a call that left no note
    flaw: str | None = None  # why no call may continue from the cache
    is_flawed: Tensor | None = None  # whether the flaw applies, if a trace hides that

    @property
    def is_empty(self) -> bool:
        return isinstance(self.length, int) and self.length == 0


EMPTY = History(0, is_exact=True)


def read_history(
    cache: Any, tokens: Tensor, is_replayed: bool = False, records: bool = False
) -> History:
    """The history of a cache that holds tokens, for a call on ``[B, T, ...]`` tokens.

    ``records`` says that the cache records its past.
    """
    note = getattr(_holder(cache), "_linattn_history", None)
    # A cache that 0.2.0 stored has only its flaw.
    noted = History(None, flaw=getattr(cache, "_linattn_flaw", None))
    if note and "length" in note:
        noted = History(*(note[name] for name in History._fields))
    length = noted.length if isinstance(cache, list | tuple) else _length(cache)
    if is_replayed:
        return without_tensors(noted, length)
    pads, seq_idx, shift, is_flawed = (
        None if x is None else x.to(tokens.device)
        for x in (noted.pads, noted.seq_idx, noted.shift, noted.is_flawed)
    )
    is_exact = noted.is_exact and isinstance(length, int) and length == noted.length
    # An assistant's cache records its past, and generate masks a padding id that it has drafted.
    is_exact = is_exact and not records
    if any(x is not None and x.size(0) != tokens.size(0) for x in (pads, seq_idx, shift)):
        # The caller has selected rows in the cache's tensors.
        pads = None if pads is None else pads.max().expand(tokens.size(0), 1)
        seq_idx, shift, is_exact = None, None, False
    return History(length, pads, seq_idx, shift, is_exact, noted.flaw, is_flawed)


def without_tensors(history: History, length: Any = None) -> History:
    """For a replayed call: a CUDA graph has fixed inputs, and overwrites its own outputs."""
    return History(length, flaw=history.flaw if history.is_flawed is None else None)


def write_history(cache: Any, history: History | None) -> None:
    if history is not None and _holder(cache) is not None:
        note_of(cache).update(zip(History._fields, history, strict=True))


def note_of(cache: Any) -> Note:
    holder = _holder(cache)
    if not hasattr(holder, "_linattn_history"):
        holder._linattn_history = {}
    return holder._linattn_history


def select_rows(note: Note, select: Callable[[Tensor], Tensor]) -> None:
    note.pop("last_hidden", None)  # needed only between the pieces of one prompt
    for name in ("pads", "seq_idx", "shift"):
        if note.get(name) is not None:
            note[name] = select(note[name])


def _length(cache: Any) -> Any:
    """A layer with keys counts in Python, so its count is known in a compiled call too."""
    if hasattr(cache, "rnn_state"):  # xLSTM's
        return int(cache.seqlen_offset) if has_values(cache.seqlen_offset) else None
    softmax = [x for x in cache.layers if hasattr(x, "keys") and x.is_initialized]
    length = (softmax[0] if softmax else cache).get_seq_length()
    if not isinstance(length, Tensor):
        return length
    if has_values(length):
        return int(length)
    return length if softmax else None


def _holder(cache: Any) -> Any:
    """The object that carries the note. RWKV's cache is a list of tensors."""
    if not isinstance(cache, list | tuple):
        return cache
    return None if torch.compiler.is_compiling() else cache[0]
