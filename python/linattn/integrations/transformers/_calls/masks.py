"""Reads an ``attention_mask`` of any form: which keys are tokens, and where documents start."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask
from torch.nn.functional import pad

from linattn._core.checks import describe, may_be_any

from .refusals import Refusals

_MINUS_INFINITY = -1000  # in an additive mask, this and anything below counts as that


class Keys(NamedTuple):
    """What a mask says. It has K columns: cached keys, the call's T, and any that are unused."""

    is_token: Tensor  # [B, K], False for padding and for unused columns
    columns: Tensor  # [T]: those of the call's own keys
    starts: Tensor | None  # [B, T]: the token before, cached or not, is of another document
    is_windowed: bool  # old tokens may count as padding, or have no column

    def of_call(self, x: Tensor) -> Tensor:
        """The call's columns of a ``[B, K]`` tensor."""
        return x.index_select(1, self.columns)

    def count_cached(self) -> Tensor:
        """``[B, 1]``: the tokens before the call's."""
        own = self.of_call(self.is_token)
        return self.is_token.sum(1, keepdim=True) - own.sum(1, keepdim=True)


def previous_token(is_token: Tensor) -> Tensor:
    """For each column of ``[B, K]``, the column of the last token before it, or -1."""
    columns = torch.arange(is_token.size(1), device=is_token.device).expand_as(is_token)
    numbers = is_token.cumsum(1)  # of the tokens, from 1; ONNX has no cummax to do this with
    column_of = pad(columns, (1, 0)).scatter(1, numbers * is_token, columns)
    before = numbers - is_token.long()
    return torch.where(before > 0, column_of.gather(1, before), -1)


def read_mask(
    mask: Any, tokens: Tensor, past: Any, window: int | None, refusals: Refusals
) -> Keys | None:
    """The keys of a call on ``[B, T, ...]`` tokens, or None if the mask hides nothing.

    ``past`` counts the cached keys: an int, a tensor, or None if the call's keys are the mask's
    last. A 4-D mask may also hide the keys outside a ``window``.
    """
    if mask is None:
        return None
    if isinstance(mask, dict):
        return _read_dict(mask, tokens, past, window, refusals)
    if isinstance(mask, BlockMask):
        rows, heads, queries, keys = mask.shape
        mask = create_mask(mask.mask_mod, rows, heads, queries, keys, mask.kv_num_blocks.device)
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        raise ValueError(
            f"linattn: attention_mask must be a tensor of 2 or 4 dimensions, got {describe(mask)}"
        )
    batch, length = tokens.shape[:2]
    has_queries = mask.dim() == 2 or mask.size(2) == length
    if mask.size(0) not in (1, batch) or mask.size(-1) < length or not has_queries:
        wanted = f"{batch}, " if mask.dim() == 2 else f"{batch}, 1, {length}, "
        raise ValueError(
            f"linattn: attention_mask must have shape [{wanted}at least {length}], "
            f"got {list(mask.shape)}"
        )
    mask = mask.to(tokens.device).expand(batch, *mask.shape[1:])
    if mask.dim() == 2:
        return _read_2d(mask, length, past, refusals)
    return _read_4d(mask, past, window, refusals)


def _read_dict(
    masks: dict[str, Any], tokens: Tensor, past: Any, window: int | None, refusals: Refusals
) -> Keys | None:
    """A mask for each kind of layer, as ``generate`` makes for a static cache."""
    kind = "full_attention" if "full_attention" in masks else "sliding_attention"
    softmax = read_mask(masks.get(kind), tokens, past, window, refusals)
    recurrent = read_mask(masks.get("linear_attention"), tokens, past, None, refusals)
    if softmax is None:
        return recurrent
    if recurrent is None or recurrent.starts is None:
        return softmax
    starts = recurrent.starts if softmax.starts is None else softmax.starts | recurrent.starts
    return Keys(softmax.is_token, softmax.columns, starts, softmax.is_windowed)


def _read_2d(mask: Tensor, length: int, past: Any, refusals: Refusals) -> Keys | None:
    """0 is padding, and a document starts where any other value changes."""
    if not may_be_any(mask != 1):
        return None
    width, is_token = mask.size(1), mask != 0
    first = _first_column(past, width, length)
    columns, starts = first + torch.arange(length, device=mask.device), None
    if mask.dtype != torch.bool and may_be_any(mask != is_token):
        refusals.check(
            ~(mask.float() > _MINUS_INFINITY).all(),
            "linattn: a 2-D attention_mask must be 0 for padding, not additive, and hold no NaN",
        )
        previous = previous_token(is_token)
        changes = is_token & (previous >= 0) & (mask != mask.gather(1, previous.clamp(min=0)))
        starts = changes.index_select(1, columns)
    is_token = is_token & (torch.arange(width, device=mask.device) <= columns[-1])
    return Keys(is_token, columns, starts, is_windowed=False)


def _read_4d(mask: Tensor, past: Any, window: int | None, refusals: Refusals) -> Keys:
    """Finds the padding and the documents that would give this mask, and checks that they do."""
    length, width = mask.shape[2:]
    is_visible = mask > _MINUS_INFINITY if mask.is_floating_point() else mask != 0
    keys = torch.arange(width, device=mask.device)
    columns = keys[:length] + _first_column(past, width, length)
    distance = columns[:, None] - keys  # [T, K]
    sees = is_visible[:, 0]
    # To avoid NaN, some code lets a padded query see every key, the later ones too.
    sees_later = sees.all(2) & (distance < 0).any(1)
    is_query = (sees & (distance == 0)).any(2) & ~sees_later
    is_cached = (sees & ~sees_later[..., None]).any(1) & (keys < columns[0])
    is_token = is_cached | (is_query[..., None] & (distance == 0)).any(1)
    previous = previous_token(is_token).index_select(1, columns)
    starts = is_query & (previous >= 0) & ~sees.gather(2, previous.clamp(min=0)[..., None])[..., 0]

    first_key = torch.where(starts, columns, 0).cummax(1).values  # of each query's document
    expected = (is_token[:, None] & (distance >= 0) & (keys >= first_key[..., None]))[:, None]
    counts = is_query[:, None, :, None]
    is_wrong = ((is_visible != expected) & counts).any()
    if window is not None:
        is_wrong = is_wrong & ((is_visible != (expected & (distance < window))) & counts).any()
    if mask.is_floating_point():
        is_wrong = is_wrong | (is_visible & (mask != 0) & counts).any() | mask.isnan().any()
    refusals.check(
        is_wrong | (sees_later.any(1) & ~is_query.any(1)).any(),
        "linattn: a 4-D attention_mask must be causal, hide nothing but padding and other "
        "documents, and add no bias",
    )
    return Keys(is_token, columns, starts, is_windowed=window is not None)


def _first_column(past: Any, width: int, length: int) -> Any:
    """The column of the call's first key. A mask that is too narrow lacks the oldest keys."""
    if past is None:
        return width - length
    return past.clamp(max=width - length) if isinstance(past, Tensor) else min(past, width - length)
