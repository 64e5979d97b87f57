"""Reads the boundaries of the documents that are packed into the rows of a batch.

A *mark* is a keyword argument that gives those boundaries: one of ``MARKS``, or ``position_ids``.
An *obstacle* is a phrase that says why a call could not keep documents apart. It is raised as an
error only if a row does hold several.
"""

from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import refuse_if
from linattn._core.indices import are_out_of_order
from linattn._core.kinds import check_tensors

from .masks import previous_token

MARKS = ("seq_idx", "cu_seq_lens_q", "cu_seqlens")


def read_marks(given: dict[str, Any], tokens: Tensor) -> dict[str, Tensor]:
    """Each mark of a call as ``[B, T]`` numbers. Offsets become each token's document."""
    marks = {}
    for name in (*MARKS, "position_ids"):
        if (mark := given.get(name)) is None:
            continue
        check_tensors(**{name: mark})
        mark = mark.to(tokens.device)
        if name == "position_ids" and mark.dim() == 3:
            # Multimodal models stack positions in time, height and width, which repeat within an
            # image and are all 0 only at a start. In a stack of four, the text's own come first.
            # A stack of one is text after images, which may stand below its count.
            if mark.size(0) < 4:
                marks["is_first"] = _per_token(name, (mark == 0).all(0), tokens)
            if mark.size(0) == 3:
                continue
            mark = mark[0]
        if name in ("seq_idx", "position_ids"):
            marks[name] = _per_token(name, mark, tokens)
        elif tokens.size(1) > 1:
            marks[name] = _numbered(name, mark, tokens)
    return marks


def starts_within(marks: dict[str, Tensor], is_token: Tensor) -> Tensor:
    """``[B, T]``: the tokens that a mark puts in another document than the call's token before."""
    previous = previous_token(is_token)
    starts = torch.zeros_like(is_token)
    for name, mark in marks.items():
        if name == "is_first":
            starts = starts | mark
        else:
            before = mark.gather(1, previous.clamp(min=0))
            starts = starts | (mark <= before if name == "position_ids" else mark != before)
    return starts & is_token & (previous >= 0)


def _per_token(name: str, mark: Tensor, like: Tensor) -> Tensor:
    batch, length = like.shape[:2]
    if mark.shape not in ((batch, length), (1, length), (length,)):
        raise ValueError(
            f"linattn: {name} must have shape [{batch}, {length}], got {list(mark.shape)}"
        )
    return mark.expand(batch, length)


def _numbered(name: str, offsets: Tensor, like: Tensor) -> Tensor:
    """Each token's document. In a batch of one, the tokens past the last offset are one more."""
    if offsets.dim() != 1 or offsets.size(0) < 2:
        raise ValueError(f"linattn: {name} must have shape [N + 1], got {list(offsets.shape)}")
    total = like.size(0) * like.size(1)
    is_wrong = (offsets[0] != 0) | are_out_of_order(offsets, total)
    refuse_if(
        is_wrong if like.size(0) == 1 else is_wrong | (offsets[-1] != total),
        f"linattn: {name} must rise from 0 to the number of tokens in all rows together",
    )
    flat = torch.arange(total, device=like.device)
    return torch.searchsorted(offsets.long().contiguous(), flat, right=True).view(like.shape[:2])


def refusal(obstacle: str) -> str:
    return f"linattn: cannot keep packed documents apart, since {obstacle}"
