"""Gives each token the position that it would have alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .history import History
from .masks import Keys, previous_token


class Counting(NamedTuple):
    """The ways in which ``transformers`` counts positions when the caller gives none.

    They count padding and other documents, so such positions are replaced as absent ones are.
    """

    forms: list[Tensor]  # each [B, T] or [T]
    is_token: Tensor  # [B, T]

    @classmethod
    def of_call(cls, is_token: Tensor, past: Any, keys: Keys | None, mask: Any) -> "Counting":
        """A model counts the columns, from ``past`` on. ``generate`` sums the mask's values, and
        then counts on from the 0 that it has given to padding on the right."""
        forms = [past + torch.arange(is_token.size(1), device=is_token.device)]
        if keys is not None:
            if keys.starts is not None and isinstance(mask, Tensor) and mask.dim() == 2:
                forms.append(keys.of_call(mask.to(is_token.device).long().cumsum(1)) - 1)
            sums = keys.is_token.cumsum(1)
            counts = keys.of_call(sums) - 1
            gap = keys.of_call(previous_token(~keys.is_token & (sums > 0)))[:, -1:]  # the last
            is_after = (gap >= 0) & (keys.columns > gap)
            forms += [counts, torch.where(is_after, keys.columns - gap, counts)]
        return cls(forms, is_token)

    def explains(self, positions: Tensor, up_to_a_shift: bool = False) -> Tensor:
        """``[B, 1]``: the rows in which ``[..., B, T]`` positions all have one of the forms."""
        stack = positions if positions.dim() == 3 else positions.expand_as(self.is_token)[None]
        matches = []
        for form in self.forms:
            offsets = (stack - form).expand(-1, *self.is_token.shape)
            shift = (
                offsets[0].gather(1, self.is_token.long().argmax(1, True)) if up_to_a_shift else 0
            )
            matches.append(((offsets == shift).all(0) | ~self.is_token).all(1, keepdim=True))
        return torch.stack(matches).any(0)


def without_counted(
    marks: dict[str, Tensor], given: Tensor, counts: Tensor, counting: Counting
) -> dict[str, Tensor]:
    """The marks, with no document starting in a row whose ``given`` positions were only counted."""
    marks = dict(marks)
    if "position_ids" in marks:
        is_counted = counting.explains(marks["position_ids"])
        marks["position_ids"] = torch.where(is_counted, counts, marks["position_ids"])
    if "is_first" in marks:  # a shift may take the positions through 0
        is_counted = counting.explains(given, up_to_a_shift=True)
        marks["is_first"] = marks["is_first"] & ~(is_counted & (counting.is_token.cumsum(1) > 1))
    return marks


def own_positions(
    given: Tensor | None,
    counts: Tensor,
    counting: Counting | None,
    history: History,
    first: int,
    is_numbered: bool,
) -> Tensor:
    """The positions for the model: those ``given``, unless they say no more than ``counts``, the
    numbers of earlier tokens in each token's document. The model's positions start at ``first``.

    ``is_numbered`` says that the mask marks documents.
    """
    own = counts + (first if history.shift is None else history.shift)
    if given is None:
        return own
    if counting is None:
        return given
    if given.dim() < 3:
        is_counted = ((given == counts) | ~counting.is_token).all(1, keepdim=True)
        return torch.where(counting.explains(given) | is_counted, own, given)
    if history.is_empty and given.size(0) == 4:
        given = _continued_after_padding(given, counts, counting)
    # A multimodal model shifts its text by what the images of its latest call, whichever
    # conversation that was, have saved in positions. The history has this conversation's shift.
    may_be_stale = is_numbered if history.is_empty else history.is_exact
    return torch.where(counting.explains(given[-3:], may_be_stale), own, given)


def _continued_after_padding(stack: Tensor, counts: Tensor, counting: Counting) -> Tensor:
    """Without a cache, ``generate`` passes the whole stack, in which its new tokens count from the
    padding on the right. They must follow the prompt's largest position."""
    is_new = counting.explains(stack[0]) & counting.is_token & (stack[0] < counts)
    in_prompt = torch.where(counting.is_token & ~is_new, stack[1:].amax(0), -1)
    return stack + is_new * in_prompt.amax(1, keepdim=True)


def next_shift(positions: Tensor, counts: Tensor, is_token: Tensor, history: History) -> Tensor:
    """``[B, 1]``: how far the text after ``[axes, B, T]`` positions stands from ``counts``, the
    numbers of earlier tokens in the row. After an image, it follows the largest position."""
    last_count = torch.where(is_token, counts, -1).amax(1, keepdim=True)
    is_last = is_token & (counts == last_count) if positions.size(0) == 1 else is_token
    last_position = torch.where(is_last, positions[-3:].amax(0), -1).amax(1, keepdim=True)
    earlier = 0 if history.shift is None else history.shift
    return torch.where(last_count >= 0, last_position - last_count, earlier)
