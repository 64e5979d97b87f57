"""Keeps packed documents apart in the softmax layers of a hybrid model.

``transformers`` itself reads only ``position_ids`` for those, and only if there is neither a cache
nor a padding mask. So their masks, or flash attention's offsets, are made here.
"""

from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import has_values
from linattn._core.documents import Documents

from .._calls.arguments import model_tokens
from .._calls.caches import find_cache, uses_cache
from .._version import indexer_reads_documents

_WITHOUT_SOFTMAX = ("linear_attention", "mlp", "moe")
_MASKED = ("full_attention", "sliding_attention", "hybrid")  # a mask keeps their documents apart
_INDEXED = "indexed_attention"  # selects its keys itself, within the documents of cu_seq_lens_q


def softmax_kinds(model: Any) -> list[str]:
    kinds = getattr(model.config, "layer_types", None) or ()  # RWKV has none
    return [kind for kind in kinds if kind not in _WITHOUT_SOFTMAX]


def softmax_obstacle(model: Any, given: dict[str, Any], padding: Tensor | None) -> str | None:
    """Why the softmax layers could not keep documents apart in this call."""
    cache, kinds = find_cache(given), softmax_kinds(model)
    if not kinds:
        return None
    if unknown := [kind for kind in kinds if kind not in (*_MASKED, _INDEXED)]:
        return f"the model has {unknown[0]} layers"
    if torch.compiler.is_compiling() and uses_cache(model, given):
        return "a compiled model with softmax layers needs use_cache=False for that"
    if given.get("is_causal") is False:
        return "is_causal is False"
    mask, attention = given.get("attention_mask"), model.config._attn_implementation
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() in (2, 4)):
        return "attention_mask is not a tensor of 2 or 4 dimensions"
    is_masked = padding is not None or (mask is not None and mask.dim() == 4)
    is_static = cache is not None and cache.is_compileable
    if _INDEXED in kinds:
        if not indexer_reads_documents():
            return "indexed attention needs transformers 5.26 for that"
        if is_masked or is_static or model_tokens(given).size(0) > 1:
            return "indexed attention needs a batch of one, with no padding and no static cache"
    elif "flash" in attention:
        if is_masked or is_static:
            return f"{attention} needs a batch with no padding and no static cache"
    elif attention not in ("eager", "sdpa", "flex_attention"):
        return f"the attention implementation is {attention}"
    return None


def softmax_arguments(
    model: Any, given: dict[str, Any], documents: Documents, padding: Tensor | None
) -> dict[str, Any]:
    """The arguments that keep the softmax layers within each document."""
    changes: dict[str, Any] = {}
    if given.get("position_ids") is None:
        changes["position_ids"] = documents.positions(padding)
    if _INDEXED not in softmax_kinds(model) and "flash" not in model.config._attn_implementation:
        return changes | {"attention_mask": _masks(model, given, documents.numbers)}
    offsets = documents.offsets.int()
    longest = int(offsets.diff().max()) if has_values(offsets) else documents.numbers.size(1)
    changes |= {"attention_mask": None, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return changes | {"max_length_q": longest, "max_length_k": longest}


def _masks(model: Any, given: dict[str, Any], numbers: Tensor) -> Any:
    """An ``attention_mask`` under which a token sees only its document: the caller's 4-D one,
    narrowed, or else a dict with a mask for each kind of layer."""
    from transformers.masking_utils import (
        create_causal_mask,
        create_recurrent_attention_mask,
        create_sliding_window_causal_mask,
    )

    mask, cache, length = given.get("attention_mask"), find_cache(given), numbers.size(1)

    def same_document(row: Tensor, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        # A static cache has further keys, which causality hides.
        return numbers[row, query] == numbers[row, key.clamp(max=length - 1)]

    if mask is not None and mask.dim() == 4:
        rows, queries, keys = (
            torch.arange(n, device=numbers.device) for n in (*numbers.shape, mask.size(3))
        )
        together = same_document(rows[:, None, None, None], None, queries[:, None], keys)
        hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        return torch.where(together, mask, hidden)
    embeddings = torch.empty(*numbers.shape, 0, dtype=model.dtype, device=numbers.device)
    arguments = (model.config, embeddings, mask, cache)
    masks = {"linear_attention": create_recurrent_attention_mask(*arguments)}
    # MiniMax's window applies to the layers that it calls full.
    has_window = model.config.model_type == "minimax" and model.config.sliding_window is not None
    create_full = create_sliding_window_causal_mask if has_window else create_causal_mask
    masks["full_attention"] = create_full(*arguments, and_mask_function=same_document)
    if "sliding_attention" in softmax_kinds(model):
        masks["sliding_attention"] = create_sliding_window_causal_mask(
            *arguments, and_mask_function=same_document
        )
    return masks
