"""Keeps packed documents apart in the softmax layers of a hybrid model.

``transformers`` itself reads only ``position_ids`` for those, and only if there is neither a cache
nor a padding mask. So their masks, or flash attention's offsets, are made here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import has_values
from linattn._core.documents import Documents

from .._calls.arguments import model_tokens, no_keywords, takes_keywords
from .._calls.caches import find_cache, uses_cache
from .._calls.traits import Traits
from .._version import indexer_reads_documents

_WITHOUT_SOFTMAX = ("linear_attention", "mlp", "moe")
_MASKED = ("full_attention", "sliding_attention", "hybrid")  # a mask keeps their documents apart
_INDEXED = "indexed_attention"  # selects its keys itself, within the documents of cu_seq_lens_q
_OLD_INDEXER = "indexed attention needs transformers 5.26 for that"


def softmax_kinds(model: Any) -> list[str]:
    kinds = getattr(model.config, "layer_types", None) or ()  # RWKV has none
    return [kind for kind in kinds if kind not in _WITHOUT_SOFTMAX]


def model_traits(model: Any) -> Traits:
    kinds, reads_padding = softmax_kinds(model), model._linattn_convolution_left
    if kinds and not takes_keywords(model):
        reads_padding = reads_padding or no_keywords(model)
    if _INDEXED in kinds and not indexer_reads_documents():
        reads_padding = reads_padding or _OLD_INDEXER
    slides = [kind == "sliding_attention" or _all_slide(model) for kind in kinds]
    return Traits(
        config=model.config,
        has_attention=bool(kinds),
        caches_keys=bool(kinds),
        window=model.config.sliding_window if any(slides) else None,
        only_slides=all(slides),
        reads_padding=reads_padding,
    )


def _all_slide(model: Any) -> bool:
    """MiniMax's window applies to the layers that it calls full."""
    return model.config.model_type == "minimax" and model.config.sliding_window is not None


def softmax_obstacle(model: Any, given: dict[str, Any], is_padded: bool) -> str | None:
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
    attention = model.config._attn_implementation
    is_static = cache is not None and cache.is_compileable
    if _INDEXED in kinds:
        if not indexer_reads_documents():
            return _OLD_INDEXER
        if is_padded or is_static or model_tokens(given).size(0) > 1:
            return "indexed attention needs a batch of one, with no padding and no static cache"
    elif "flash" in attention:
        if is_padded or is_static:
            return f"{attention} needs a batch with no padding and no static cache"
    elif attention not in ("eager", "sdpa", "flex_attention"):
        return f"the attention implementation is {attention}"
    return None


def softmax_arguments(
    model: Any, given: dict[str, Any], documents: Documents | None
) -> dict[str, Any]:
    """The arguments that keep the softmax layers within each document. A padded batch under
    ``torch.vmap`` needs them too, since ``transformers`` would read its mask's values."""
    takes_masks = _INDEXED not in softmax_kinds(model)
    if takes_masks and "flash" not in model.config._attn_implementation:
        return {"attention_mask": _masks(model, given, documents)}
    if documents is None:
        return {}
    offsets = documents.offsets.int()
    longest = int(offsets.diff().max()) if has_values(offsets) else documents.numbers.size(1)
    changes = {"attention_mask": None, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return changes | {"max_length_q": longest, "max_length_k": longest}


def _masks(model: Any, given: dict[str, Any], documents: Documents | None) -> dict[str, Any]:
    """An ``attention_mask`` for each kind of layer, under which a token sees only its document."""
    from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

    mask, tokens = given.get("attention_mask"), model_tokens(given)
    batch, length = tokens.shape[:2]

    embeddings = torch.empty(batch, length, 0, dtype=model.dtype, device=tokens.device)
    arguments = (model.config, embeddings, mask, find_cache(given))

    def narrowed(create: Callable[..., Any]) -> Any:
        if documents is None:
            return create(*arguments, allow_is_causal_skip=False)
        together = partial(_in_one_document, documents.numbers)
        if model.config._attn_implementation == "flex_attention":
            return create(*arguments, and_mask_function=together)
        # That keyword would build a dense mask with vmap, which torch.jit.trace cannot record.
        causal = create(*arguments, allow_is_causal_skip=False)
        rows, _, queries, keys = (torch.arange(n, device=tokens.device) for n in causal.shape)
        is_visible = together(rows.view(-1, 1, 1, 1), None, queries[:, None], keys)
        if causal.dtype == torch.bool:
            return causal & is_visible
        return causal.where(is_visible, torch.finfo(causal.dtype).min)

    create_full = create_sliding_window_causal_mask if _all_slide(model) else create_causal_mask
    masks = {"linear_attention": None if mask is None else mask[:, -length:]}
    masks["full_attention"] = narrowed(create_full)
    if "sliding_attention" in softmax_kinds(model):
        masks["sliding_attention"] = narrowed(create_sliding_window_causal_mask)
    return masks


def _in_one_document(
    numbers: Tensor, row: Tensor, _head: Any, query: Tensor, key: Tensor
) -> Tensor:
    """A static cache has keys beyond the call's, which causality hides."""
    return numbers[row, query] == numbers[row, key.clamp(max=numbers.size(1) - 1)]
