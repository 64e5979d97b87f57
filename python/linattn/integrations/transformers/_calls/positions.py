"""The positions that a token would have alone, and the parts of a model that count columns."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .masks import Keys, previous_token


def is_automatic(
    positions: Tensor, columns: Tensor, is_token: Tensor, keys: Keys | None, mask: Any
) -> Tensor:
    """``[B, 1]``: the rows whose ``position_ids`` only say what ``transformers`` would assume.

    Such positions count padding and other documents, so they are replaced as absent ones are.
    ``columns``, ``[T]``, are a model's default. ``generate`` has two more forms: it sums the values
    of the mask, and it counts on from the 0 that it gives to padding on the right.
    """
    forms = [columns]
    if keys is not None:
        if keys.starts is not None and isinstance(mask, Tensor) and mask.dim() == 2:
            forms.append(keys.of_call(mask.to(columns.device).long().cumsum(1)) - 1)
        sums = keys.is_token.cumsum(1)
        counts = keys.of_call(sums) - 1
        gap = keys.of_call(previous_token(~keys.is_token & (sums > 0)))[:, -1:]  # the last one
        forms += [
            counts,
            torch.where((gap >= 0) & (keys.columns > gap), keys.columns - gap, counts),
        ]
    stack = positions if positions.dim() == 3 else positions[None]
    matches = [((stack == form).all(0) | ~is_token).all(1) for form in forms]
    return torch.stack(matches).any(0)[:, None]


def follows_a_gap(keys: Keys) -> Tensor:
    """``[B, T]``: the tokens with padding between them and the token before."""
    previous = keys.of_call(previous_token(keys.is_token))
    return keys.of_call(keys.is_token) & (previous >= 0) & (previous < keys.columns - 1)


def overfills_window(keys: Keys, counts: Tensor, window: int) -> Tensor:
    """``[B, T]``: the tokens for which padding pushes a key out of a sliding window.

    ``counts`` holds how many tokens of its document precede each token.
    """
    sums = pad(keys.is_token.cumsum(1), (1, 0))
    oldest = (keys.columns + 1 - window).clamp(min=0)
    inside = sums.index_select(1, keys.columns + 1) - sums.index_select(1, oldest)
    return keys.of_call(keys.is_token) & (inside < (counts + 1).clamp(max=window))
