"""A call of a converted model: its hooks and its attention function.

The backbone's hook refuses what cannot be honoured, before any layer has touched the cache. It
hands the padding and the documents down as one more keyword. A converted layer's hook adds the
layer's place in the cache, which transformers does not give to an attention function.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from linattn._core.documents import Documents, end_to_end
from linattn._pickles import pickled

from .._calls.arguments import Arguments, by_name, model_tokens
from .._calls.caches import find_cache
from .._calls.documents import find_starts, to_documents
from .._calls.padding import find_padding
from . import cache as caches
from .mask import Mask
from .observing import OBSERVER, softmax_scale

NAME = "linattn"  # of the attention implementation, a layer's Hybrid and the config's entry
_CALL, _PLACE = "linattn_call", "linattn_place"
_REFUSED = ("softcap", "s_aux", "position_bias", "head_mask", "block_sequence_ids")


class Call(NamedTuple):
    padding: Tensor | None  # [B, T], True = ignore
    documents: Documents | None


@pickled
def prepare_linearized_model(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """The backbone's forward pre-hook."""
    if OBSERVER in kwargs:
        return args, kwargs
    given = by_name(model, args, kwargs)
    _check_options(model.config, given)
    tokens = model_tokens(given)
    if tokens is None:  # which the model refuses
        return args, kwargs
    cache, past = find_cache(given), 0
    if cache is not None:
        caches.check(cache, model.config, tokens.size(0))
        past = cache.get_seq_length()
    _check_mask(given.get("attention_mask"), tokens, past)
    padding = find_padding(given.get("attention_mask"), tokens)
    obstacle = "the cache already holds tokens" if past > 0 else None
    documents = to_documents(find_starts(given, tokens, padding), obstacle)
    if cache is not None:
        caches.admit(cache)
    return args, kwargs | {_CALL: Call(padding, documents)}


@pickled
def prepare_linearized_layer(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """A converted layer's forward pre-hook."""
    cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache)), None)
    if _CALL not in kwargs or cache is None:
        return args, kwargs
    sizes = layer.linattn.window, layer.linattn.sinks, layer.linattn.num_features
    return args, kwargs | {_PLACE: caches.claim(cache, layer.layer_idx, sizes)}


def _check_options(config: Any, given: dict[str, Any]) -> None:
    if config._attn_implementation != NAME:
        raise ValueError(
            f"linattn: a linearized model's attn_implementation must stay {NAME!r}, "
            f"got {config._attn_implementation!r}"
        )
    if given.get("output_attentions"):
        raise ValueError("linattn: output_attentions is refused, since no weights are ever formed")
    if given.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError("linattn: is_causal must not be False in a linearized model")
    for name in _REFUSED:
        if given.get(name) is not None:
            raise ValueError(f"linattn: a linearized model takes no {name}")


def _check_mask(mask: Any, tokens: Tensor, past: int) -> None:
    expected = [tokens.size(0), past + tokens.size(1)]
    if mask is None or (isinstance(mask, Tensor) and list(mask.shape) == expected):
        return
    got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
    raise ValueError(
        f"linattn: attention_mask must be 2-D, with a column for each cached and each new token: "
        f"expected shape {expected}, got {got}"
    )


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask, **options: Any
) -> tuple[Tensor, None]:
    """Takes ``[B, heads, T, D]`` and returns ``[B, T, heads, D]``."""
    if _CALL not in options:
        raise ValueError(
            "linattn: this attention needs the hooks of a linearized model. Open a saved one with "
            "linattn.integrations.transformers.load, and call the model rather than its forward"
        )
    padding, documents = options[_CALL]
    scale, dropout = softmax_scale(query, options), options.get("dropout", 0.0)
    if (hybrid := getattr(layer, NAME, None)) is None:
        mask = attention_mask.dense(query.device, documents)
        return sdpa_attention_forward(layer, query, key, value, mask, dropout, scale)

    if dropout > 0:  # of a key's weight for all queries at once, as single weights are never formed
        value = value * functional.dropout(torch.ones_like(value[..., :1]), dropout)
    padding = None if padding is None else padding.to(query.device)
    place, length = options.get(_PLACE), query.size(2)
    if documents is not None:
        out, state = _attend_packed(hybrid, (query, key, value), scale, padding, documents), None
    else:
        in_place = length == 1 and place is not None and place.can_step()
        out, state = hybrid(
            query,
            key,
            value,
            scale,
            None if place is None else place.state,
            key_padding_mask=padding,
            with_state=place is not None,
            in_place=in_place,
        )
    if place is not None:
        place.advance(state, length)
    return out.transpose(1, 2).contiguous(), None


def _attend_packed(
    hybrid: Any,
    tokens: tuple[Tensor, ...],
    scale: float,
    padding: Tensor | None,
    documents: Documents,
) -> Tensor:
    """The tokens and the output are ``[B, heads, T, D]``. The rows run laid end to end."""
    out, _ = hybrid(
        *(x.transpose(0, 1).flatten(1, 2)[None] for x in tokens),
        scale,
        key_padding_mask=None if padding is None else end_to_end(padding),
        cu_seqlens=documents.offsets.to(tokens[0].device),
    )
    return out[0].unflatten(1, documents.numbers.shape).transpose(0, 1)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, Mask)
