"""Refuses the batches in which a part of the model would let padding or other rows count."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from linattn._core.documents import Documents

from .masks import Keys, previous_token
from .refusals import Refusals
from .traits import Traits


def check_gaps(keys: Keys, counts: Tensor | None, traits: Traits, refusals: Refusals) -> None:
    """Refuse padding between tokens, where a convolution or a sliding window would count it.

    ``counts`` holds how many tokens of its document precede each token.
    """
    if not traits.reads_padding and traits.window is None:
        return
    refused = "linattn: cannot skip padding between a row's tokens, since {}; pad on the left"
    is_token = keys.of_call(keys.is_token)
    if traits.reads_padding:
        previous = keys.of_call(previous_token(keys.is_token))
        follows_a_gap = is_token & (previous >= 0) & (previous < keys.columns - 1)
        refusals.check(follows_a_gap, refused.format(traits.reads_padding))
    if traits.window is not None and counts is not None:
        sums = pad(keys.is_token.cumsum(1), (1, 0))
        oldest = (keys.columns + 1 - traits.window).clamp(min=0)
        inside = sums.index_select(1, keys.columns + 1) - sums.index_select(1, oldest)
        reason = f"it takes up room in a sliding window of {traits.window}"
        lacks_a_key = is_token & (inside < (counts + 1).clamp(max=traits.window))
        refusals.check(lacks_a_key, refused.format(reason))


def check_rotation(
    config: Any,
    positions: Tensor,
    is_token: Tensor,
    documents: Documents | None,
    refusals: Refusals,
) -> None:
    """Refuse rows and documents that would each get other rotary frequencies alone. The types
    ``longrope`` and ``dynamic`` choose them for the whole batch, by its last position."""
    rope = getattr(config, "rope_parameters", None) or {}
    if (kind := rope.get("rope_type")) not in ("longrope", "dynamic"):
        return
    last = torch.where(is_token, positions[-1] if positions.dim() == 3 else positions, -1)
    if documents is None:
        last = last.amax(1)
    else:
        numbers, last = documents.numbers.flatten(), last.flatten()
        last = torch.full_like(last, -1).scatter_reduce(0, numbers, last, "amax")
    if kind == "longrope":
        limit = rope["original_max_position_embeddings"]
        differs = last < limit
    else:
        limit = config.max_position_embeddings
        differs = last < last.max()
    refusals.check(
        differs & (last >= 0) & (last.max() >= limit),
        f"linattn: {kind} rotary positions follow a batch's longest row, so rows or documents "
        f"of over {limit} tokens need a call without shorter ones",
    )


def check_router_loss(config: Any, given: dict[str, Any], keys: Keys, refusals: Refusals) -> None:
    """A head weighs each token of a mixture's balancing loss by its value in the caller's mask."""
    wanted, mask = given.get("output_router_logits"), given.get("attention_mask")
    if wanted is None:
        wanted = getattr(config, "output_router_logits", False)
    if not wanted or keys.starts is None or not isinstance(mask, Tensor):
        return
    message = (
        "linattn: with output_router_logits, attention_mask must be 2-D and hold only 0 and 1, "
        "since the balancing loss multiplies by it; mark documents with position_ids or seq_idx"
    )
    if mask.dim() != 2:
        raise ValueError(message)
    refusals.check((mask != 0) & (mask != 1), message)
