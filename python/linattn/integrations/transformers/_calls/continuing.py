"""Checks that a call continues what its cache has read, and extends the cache's history."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from linattn._core.checks import has_values, may_be_any

from .caches import find_cache
from .documents import refusal
from .history import History
from .masks import Keys
from .refusals import Refusals
from .traits import Traits

FILLED = "the cache already holds tokens"


class Past(NamedTuple):
    """The cached tokens that are not padding, as the mask and the history show them together."""

    count: Any  # an int, or [B, 1]; None if unknown
    is_in_mask: bool  # the mask has a column for each

    @property
    def has_tokens(self) -> Any:
        return True if self.count is None else self.count > 0


def read_past(
    given: dict[str, Any],
    tokens: Tensor,
    keys: Keys | None,
    traits: Traits,
    history: History,
    refusals: Refusals,
) -> Past:
    """Also refuses a cache that cannot be continued, and a mask that disagrees with it."""
    mask, length, pads = given.get("attention_mask"), history.length, history.pads
    is_windowed = keys is not None and keys.is_windowed
    if traits.has_attention and isinstance(mask, Tensor) and not is_windowed:
        _check_width(mask, tokens, length, find_cache(given))
    if history.is_empty:
        return Past(0, is_in_mask=True)
    _check_flaw(history, refusals)
    noted = None
    if history.is_exact:
        noted = length if pads is None else length - pads

    if _covers_the_cache(mask if keys is None else keys.is_token, tokens, length) or is_windowed:
        shown = length if keys is None else keys.count_cached()
        if noted is not None and (keys is not None or (pads is not None and traits.has_attention)):
            # A 4-D mask also hides the documents before the last, which recurrent layers have left.
            also = noted if traits.has_attention or history.shift is None else noted + history.shift
            _check_agreement(shown, noted, also, keys, refusals)
        return Past(shown if noted is None and not is_windowed else noted, not is_windowed)

    needs_mask = traits.caches_keys and not isinstance(mask, dict)
    needs_count = traits.has_attention and given.get("position_ids") is None
    if pads is not None and (needs_mask or (needs_count and noted is None)):
        refusals.check(
            pads > 0,
            "linattn: the cache holds padding, so the call needs a 2-D attention_mask with a "
            "column for each cached and each new token",
        )
    is_plain = noted is None and pads is None and mask is None and traits.has_attention
    return Past(length if is_plain else noted, is_in_mask=False)


def check_continues(
    marks: dict[str, Tensor],
    is_token: Tensor,
    past: Past,
    traits: Traits,
    history: History,
    refusals: Refusals,
) -> None:
    """Refuse a call in which a mark puts a row's first token in a new document."""
    restarts = [marks["is_first"]] if "is_first" in marks else []
    if "position_ids" in marks and not restarts:
        # Recurrent layers alone may have read several documents, so there only 0 is too low.
        lowest = past.count if traits.has_attention and past.count is not None else 1
        restarts.append(marks["position_ids"] < lowest)
    if "seq_idx" in marks:
        restarts.append(marks["seq_idx"] != (0 if history.seq_idx is None else history.seq_idx))
    if restarts:
        is_first = is_token & (is_token.cumsum(1) == 1) & past.has_tokens
        refusals.check(torch.stack(restarts) & is_first, refusal(FILLED))


def next_history(
    history: History,
    past: Past,
    length: int,
    padding: Tensor | None = None,
    seq_idx: Tensor | None = None,
    shift: Tensor | None = None,
) -> History:
    """The history after a call on ``length`` columns, without a flaw."""
    pads, is_exact = history.pads, history.is_exact
    if past.is_in_mask and not is_exact and isinstance(history.length, int):
        pads, is_exact = history.length - past.count, True
        pads = pads if isinstance(pads, Tensor) and may_be_any(pads > 0) else None
    if padding is not None:
        pads = padding.sum(1, keepdim=True) + (0 if pads is None else pads)
    last = history.seq_idx
    if seq_idx is not None and padding is not None:
        newest = seq_idx.gather(1, (~padding).cumsum(1).argmax(1, keepdim=True))
        last = torch.where(padding.all(1, keepdim=True), 0 if last is None else last, newest)
    elif seq_idx is not None:
        last = seq_idx[:, -1:].clone()
    total = history.length + length if isinstance(history.length, int) else None
    return History(total, pads, last, history.shift if shift is None else shift, is_exact)


def with_flaw(history: History, applies: Tensor, flaw: str) -> History:
    """The history of a cache that no call may continue from, if any of ``applies`` is True."""
    if not may_be_any(applies):
        return history
    is_flawed = None if has_values(applies) else applies.any()
    return History(
        history.length,
        history.pads,
        history.seq_idx,
        history.shift,
        history.is_exact,
        flaw,
        is_flawed,
    )


def _check_flaw(history: History, refusals: Refusals) -> None:
    if history.flaw is None:
        return
    message = f"linattn: cannot continue from this cache, since {history.flaw}"
    if history.is_flawed is None:
        raise ValueError(message)
    refusals.check(history.is_flawed, message)


def _check_width(mask: Tensor, tokens: Tensor, length: Any, cache: Any) -> None:
    if not isinstance(length, int):
        return
    needed = length + tokens.size(1)
    has_spare_columns = mask.dim() == 4 or getattr(cache, "is_compileable", False)
    if mask.size(-1) < needed or (mask.size(-1) > needed and not has_spare_columns):
        raise ValueError(
            "linattn: attention_mask must have a column for each cached and each new token: "
            f"expected shape {[*mask.shape[:-1], needed]}, got {list(mask.shape)}"
        )


def _covers_the_cache(mask: Any, tokens: Tensor, length: Any) -> bool:
    cached = length if isinstance(length, int) else 1
    return isinstance(mask, Tensor) and bool(mask.size(-1) >= cached + tokens.size(1))


def _check_agreement(
    shown: Any, noted: Any, also: Any, keys: Keys | None, refusals: Refusals
) -> None:
    """Compare the numbers of cached tokens that the mask shows and that the cache has read. Only
    rows with a new token count, since in a 4-D mask a padded query may see nothing."""
    has_query = True if keys is None else keys.of_call(keys.is_token).any(1, keepdim=True)
    if keys is not None:
        refusals.check((shown == 0) & (noted > 0) & has_query, refusal(FILLED))
    if keys is None or not keys.is_windowed:
        refusals.check(
            (shown != noted) & (shown != also) & has_query,
            "linattn: attention_mask must mark the same cached tokens as padding as the calls "
            "that cached them, since a state can neither forget a token nor read it later",
        )
