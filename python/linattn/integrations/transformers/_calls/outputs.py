"""Changes a backbone's hidden states where its layout calls for it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from linattn._core.checks import may_be_any

from .history import note_of
from .layout import Layout
from .masks import previous_token


def finish(output: Any, layout: Layout, cache: Any) -> Any:
    """The backbone's output, a tuple or a ``ModelOutput``, of a call that was given ``cache``."""
    is_tuple = isinstance(output, tuple)
    given = output[0] if is_tuple else getattr(output, "last_hidden_state", None)
    if not isinstance(given, Tensor) or given.dim() != 3:
        return output  # a user's own model, which may return anything
    hidden = given
    if layout.padding is not None and layout.padding.shape == hidden.shape[:2]:
        hidden = _fill_ends_of_gaps(hidden, layout.padding.to(hidden.device))
    hidden = _carry_last_column(hidden, layout, cache)
    if layout.is_refused is not None:
        hidden = hidden.masked_fill(layout.is_refused.to(hidden.device), torch.nan)
    if hidden is given:
        return output
    if is_tuple:
        return hidden, *output[1:]
    output["last_hidden_state"] = hidden
    return output


def _fill_ends_of_gaps(hidden: Tensor, padding: Tensor) -> Tensor:
    """The last of some padded columns repeats the token before them, since ``generate`` and the
    loss predict the next token from that column."""
    previous = previous_token(~padding)
    ends_a_gap = padding & ~pad(padding, (0, 1))[:, 1:] & (previous >= 0)
    if not may_be_any(ends_a_gap):
        return hidden
    columns = torch.arange(hidden.size(1), device=hidden.device)
    rows = torch.arange(hidden.size(0), device=hidden.device)
    return hidden[rows[:, None], torch.where(ends_a_gap, previous, columns)]


def _carry_last_column(hidden: Tensor, layout: Layout, cache: Any) -> Tensor:
    """A row without a token repeats the last column of the call before, for a prompt that is
    padded on the right and read in pieces."""
    if cache is None or isinstance(cache, list | tuple) or torch.compiler.is_compiling():
        return hidden
    is_empty = None if layout.padding is None else layout.padding.all(1).to(hidden.device)
    if is_empty is None and hidden.size(1) == 1:  # a decode step must stay cheap
        return hidden
    note = note_of(cache)
    earlier = note.get("last_hidden") if layout.continues else None
    if is_empty is not None and earlier is not None and len(earlier) == len(hidden):
        hidden = torch.where(is_empty.view(-1, 1, 1), earlier.unsqueeze(1).to(hidden), hidden)
    note["last_hidden"] = hidden[:, -1].detach().clone()
    return hidden
