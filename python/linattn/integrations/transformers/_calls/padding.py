"""Reads which tokens of a call are padding."""

from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import has_values

from .arguments import model_tokens
from .caches import find_cache

_MINUS_INFINITY = -1000  # in an additive mask, anything below counts as that


def find_padding(mask: Any, tokens: Tensor) -> Tensor | None:
    """``[B, T]``, True where an ``attention_mask`` ignores one of the ``[B, T, ...]`` tokens."""
    if isinstance(mask, dict):  # a mask for each kind of layer
        mask = mask.get("linear_attention")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return None
    return (mask[:, -tokens.size(1) :].to(tokens.device) == 0).expand(tokens.shape[:2])


def padding_of_4d_mask(given: dict[str, Any]) -> Tensor | None:
    """``[B, T]``: the tokens that a 4-D mask hides even from themselves. Their position_ids often
    repeat, which must not be taken for the start of a document."""
    mask, cache, tokens = given.get("attention_mask"), find_cache(given), model_tokens(given)
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return None
    queries = torch.arange(tokens.size(1), device=mask.device)
    if isinstance(cache, list | tuple):  # RWKV's state does not count its tokens
        keys = queries + max(mask.size(3) - tokens.size(1), 0)
    else:
        keys = queries + (0 if cache is None else cache.get_seq_length())
    diagonal = mask[:, 0, queries.clamp(max=mask.size(2) - 1), keys.clamp(max=mask.size(3) - 1)]
    hidden = ~diagonal if mask.dtype == torch.bool else diagonal < _MINUS_INFINITY
    return hidden.to(tokens.device).expand(tokens.shape[:2])


def is_padded_on_the_right(padding: Tensor | None) -> bool:
    if padding is None or not has_values(padding):
        return False
    return bool((padding[:, -1] & ~padding.all(1)).any())
