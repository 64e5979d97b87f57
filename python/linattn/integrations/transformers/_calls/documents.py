"""Reads the boundaries of the documents that are packed into the rows of a batch.

A *mark* is a keyword argument that gives those boundaries: one of ``MARKS``, or ``position_ids``.
An *obstacle* is a phrase that says why a call could not keep documents apart. It is raised as an
error only if a row does hold several.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from linattn._core.checks import may_be_any, refuse_if
from linattn._core.documents import Documents

MARKS = ("seq_idx", "cu_seq_lens_q", "cu_seqlens")


def find_starts(options: dict[str, Any], tokens: Tensor, padding: Tensor | None) -> Tensor | None:
    """``[B, T]``, True at the first token of each document but a row's first.

    Each mark among the keyword arguments ``options`` adds its boundaries. Without one, or in a
    decode step, the result is None.
    """
    names = [name for name in (*MARKS, "position_ids") if options.get(name) is not None]
    if not names or tokens.size(1) < 2:
        return None
    batch, length = tokens.shape[:2]
    columns = torch.arange(length, device=tokens.device).expand(batch, length)
    latest = columns if padding is None else columns.masked_fill(padding, -1).cummax(1).values
    previous = pad(latest[:, :-1], (1, 0), value=-1)  # the column of the last token before
    follows_a_token = (previous >= 0) & (latest == columns)
    starts = torch.zeros_like(follows_a_token)
    for name in names:
        starts = starts | _boundaries(name, options[name], previous.clamp(min=0))
    return starts & follows_a_token


def _boundaries(name: str, mark: Any, previous: Tensor) -> Tensor:
    """``[B, T]``: whether the mark puts token t in another document than token ``previous[t]``."""
    if not isinstance(mark, Tensor):
        raise TypeError(f"linattn: {name} must be a tensor, got {type(mark).__name__}")
    mark = mark.to(previous.device)
    if name == "position_ids" and mark.dim() == 3:
        # Multimodal models stack positions in time, height and width, which repeat within an image
        # and are all 0 only at a start. In a stack of four, the text's own positions come first.
        if mark.size(0) == 3:
            return _per_token(name, (mark == 0).all(0), previous)
        mark = mark[0]
    if name in ("seq_idx", "position_ids"):
        mark = _per_token(name, mark, previous)
    else:
        mark = _numbered(name, mark, previous)
    before = mark.gather(1, previous)
    return mark <= before if name == "position_ids" else mark != before


def _per_token(name: str, mark: Tensor, like: Tensor) -> Tensor:
    batch, length = like.shape
    if mark.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(
            f"linattn: {name} must have shape [{batch}, {length}], got {list(mark.shape)}"
        )
    return mark.expand(batch, length)


def _numbered(name: str, offsets: Tensor, like: Tensor) -> Tensor:
    """Each token's document. In a batch of one, the tokens past the last offset are one more."""
    if offsets.dim() != 1 or offsets.size(0) < 2:
        raise ValueError(f"linattn: {name} must have shape [N + 1], got {list(offsets.shape)}")
    total = like.numel()
    wrong_end = offsets[-1] > total if like.size(0) == 1 else offsets[-1] != total
    refuse_if(
        (offsets[0] != 0) | (offsets.diff() < 0).any() | wrong_end,
        f"linattn: {name} must rise from 0 to the number of tokens in all rows together",
    )
    flat = torch.arange(total, device=like.device)
    return torch.searchsorted(offsets.long().contiguous(), flat, right=True).view(like.shape)


def to_documents(starts: Tensor | None, obstacle: str | None) -> Documents | None:
    """The documents, or None if each row is one. With an ``obstacle``, any start is refused."""
    if starts is None or starts.is_meta:
        return None
    if obstacle is not None:
        refuse_if(starts.any(), refusal(obstacle))
        return None
    return Documents.starting_at(starts) if may_be_any(starts) else None


def refusal(obstacle: str) -> str:
    return f"linattn: cannot keep packed documents apart, since {obstacle}"
