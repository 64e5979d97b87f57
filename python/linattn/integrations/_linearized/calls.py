"""A call of a converted model: its hooks, its mask function and its attention function.

The backbone's hook refuses what cannot be honoured, before any layer has touched the cache. It
hands the padding and the documents down as one more keyword. A converted layer's hook adds the
layer's place in the cache, which transformers does not give to an attention function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from linattn.integrations._caches import find_cache
from linattn.integrations._documents import (
    Documents,
    find_padding,
    find_starts,
    refuse_if,
    separate,
)
from linattn.integrations._layer_call import by_name
from linattn.integrations._linearized import cache as caches
from linattn.integrations._linearized.observing import OBSERVER, softmax_scale
from linattn.integrations._relay import Arguments

NAME = "linattn"  # of the attention implementation, a layer's Hybrid and the config's entry
_CALL, _PLACE = "linattn_call", "linattn_place"
_REFUSED = ("softcap", "s_aux", "position_bias", "head_mask", "block_sequence_ids")


class Call(NamedTuple):
    padding: Tensor | None  # [B, T], True = ignore
    documents: Documents | None


def prepare_model(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The backbone's forward pre-hook. Pickled models name it."""
    if OBSERVER in kwargs:
        return args, kwargs
    given = by_name(model, args, kwargs)
    _check_options(model.config, given)
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None:  # which the model refuses
        return args, kwargs
    cache, past = find_cache(given), 0
    if cache is not None:
        caches.check(cache, map(int, model.config.linattn["layers"]))
        past = cache.get_seq_length()
    _check_mask(given.get("attention_mask"), tokens, past)
    padding = find_padding(given.get("attention_mask"), tokens)
    obstacle = "the cache already holds tokens" if past > 0 else None
    documents = separate(find_starts(given, tokens, padding), obstacle)
    return args, kwargs | {_CALL: Call(padding, documents)}


def prepare_layer(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """A converted layer's forward pre-hook. Pickled models name it."""
    if _CALL not in kwargs or (cache := find_cache(by_name(layer, args, kwargs))) is None:
        return args, kwargs
    return args, kwargs | {_PLACE: caches.claim(cache, layer.layer_idx)}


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


class Mask:
    """Stands for the ``[B, 1, T, keys]`` mask, which is built only if a softmax layer needs it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._built: list[Tensor | None] = []

    def dense(self, documents: Documents | None) -> Tensor | None:
        if not self._built:
            self._built.append(self._build(documents))
        return self._built[0]

    def _build(self, documents: Documents | None) -> Tensor | None:
        rule = masking_utils.causal_mask_function
        if (width := self._arguments.get("local_size")) is not None:
            rule = masking_utils.sliding_window_causal_mask_function(width)
        if documents is not None:
            apart = masking_utils.packed_sequence_mask_function(documents.numbers)
            rule = masking_utils.and_masks(rule, apart)
        return masking_utils.sdpa_mask(
            **self._arguments, mask_function=rule, allow_is_causal_skip=documents is None
        )


def _mask(
    *, mask_function: Callable[..., Tensor], allow_is_causal_skip: bool = True, **arguments: Any
) -> Mask:
    if not allow_is_causal_skip:  # documents, which the hook has found, or the model's own pattern
        message = "linattn: a linearized model takes no mask_function but the causal one"
        if arguments.get("use_vmap"):
            raise ValueError(message)
        rows = torch.arange(arguments["batch_size"], device=arguments["device"])[:, None]
        queries = (
            torch.arange(arguments["q_length"] - 1, device=rows.device) + arguments["q_offset"]
        )
        refuse_if(mask_function(rows, 0, queries, queries + 1).any(), message)
    return Mask(arguments)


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
        mask = attention_mask.dense(documents)
        mask = None if mask is None else mask.to(query.device)
        return sdpa_attention_forward(layer, query, key, value, mask, dropout, scale)

    if dropout > 0:  # of a key's weight for all queries at once, as single weights are never formed
        value = value * functional.dropout(torch.ones_like(value[..., :1]), dropout)
    padding = None if padding is None else padding.to(query.device)
    place, length = options.get(_PLACE), query.size(2)
    if documents is not None:
        out, state = _attend_packed(hybrid, (query, key, value), scale, padding, documents), None
    else:
        in_place = length == 1 and place is not None and place.may_overwrite()
        out, state = hybrid(
            query, key, value, scale, None if place is None else place.state,
            key_padding_mask=padding, in_place=in_place,
        )  # fmt: skip
    if place is not None:
        place.advance(state, length)
    return out.transpose(1, 2).contiguous(), None


def _attend_packed(
    hybrid: Any, tokens: tuple[Tensor, ...], scale: float, padding: Tensor | None,
    documents: Documents,
) -> Tensor:  # fmt: skip
    """With the rows laid end to end."""
    out, _ = hybrid(
        *(x.transpose(0, 1).flatten(1, 2)[None] for x in tokens),
        scale,
        key_padding_mask=None if padding is None else padding.reshape(1, -1),
        cu_seqlens=documents.offsets.to(tokens[0].device),
    )
    return out[0].unflatten(1, documents.numbers.shape).transpose(0, 1)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
