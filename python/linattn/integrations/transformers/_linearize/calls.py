"""A call of a converted model: its hooks and its attention function.

The backbone's hook refuses what cannot be honoured, before any layer has touched the cache. It
hands the call's layout down as one more keyword. A converted layer's hook adds the layer's place in
the cache, which transformers does not give to an attention function.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, Cache, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from linattn._core.checks import has_values
from linattn._core.documents import Documents, end_to_end
from linattn._ops.states import WindowState
from linattn._pickles import pickled

from .._calls.arguments import Arguments, by_name, model_tokens, replace_arguments
from .._calls.caches import find_cache, uses_cache
from .._calls.history import EMPTY, read_history, write_history
from .._calls.layout import LAYOUT, Layout, read_call
from .._calls.refusals import Refusals
from .._calls.traits import Traits
from . import cache as caches
from .mask import Mask
from .observing import OBSERVER, softmax_scale

NAME = "linattn"  # of the attention implementation, a layer's Hybrid and the config's entry
_PLACE = "linattn_place"
_REFUSED = ("softcap", "s_aux", "position_bias", "head_mask", "block_sequence_ids")


@pickled
def prepare_linearized_model(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """The backbone's forward pre-hook."""
    if OBSERVER in kwargs or LAYOUT in kwargs:
        return args, kwargs
    given = by_name(model, args, kwargs)
    _check_options(model.config, given)
    tokens = model_tokens(given)
    if tokens is None:  # which the model refuses
        return args, kwargs
    cache, history = find_cache(given), EMPTY
    if cache is not None:
        caches.check(cache, model.config, tokens.size(0))
        if cache.get_seq_length() > 0:
            history = read_history(cache, tokens)
    refusals = Refusals(is_replayed=False)
    layout, changes = read_call(given, tokens, _traits(model), history, refusals, lambda _: None)
    if cache is None and not model.config.linattn["layers"] and uses_cache(model, given):
        cache = changes["cache"] = DynamicCache(config=model.config)  # no layer would note on it
    if cache is not None:
        caches.admit(cache)
        write_history(cache, layout.history)
        layout = Layout(layout.padding, layout.documents, continues=layout.continues)  # noted
    return replace_arguments(model._linattn_parameters, args, kwargs, changes | {LAYOUT: layout})


@pickled
def prepare_linearized_layer(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """A converted layer's forward pre-hook."""
    cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache)), None)
    if LAYOUT not in kwargs or cache is None:
        return args, kwargs
    write_history(cache, kwargs[LAYOUT].history)
    sizes = layer.linattn.window, layer.linattn.sinks, layer.linattn.num_features
    return args, kwargs | {_PLACE: caches.claim(cache, layer.layer_idx, sizes)}


def _traits(model: Any) -> Traits:
    config = model.config
    kept = [n for n in range(config.num_hidden_layers) if str(n) not in config.linattn["layers"]]
    kinds = getattr(config, "layer_types", None)
    slides = any(kinds is None or kinds[n] == "sliding_attention" for n in kept)
    first_position = 0
    embeddings: Any = getattr(model, "embeddings", None)
    if hasattr(embeddings, "create_position_ids_from_input_ids"):
        first_position = embeddings.padding_idx + 1  # RoBERTa and its kin
    return Traits(
        config=config,
        has_attention=True,
        caches_keys=bool(kept),
        first_position=first_position,
        window=getattr(config, "sliding_window", None) if slides else None,
    )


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
    if isinstance(given.get("attention_mask"), dict):
        raise ValueError("linattn: a linearized model's attention_mask must be a tensor, got dict")


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask, **options: Any
) -> tuple[Tensor, None]:
    """Takes ``[B, heads, T, D]`` and returns ``[B, T, heads, D]``."""
    if LAYOUT not in options:
        raise ValueError(
            "linattn: this attention needs the hooks of a linearized model. Open a saved one with "
            "linattn.integrations.transformers.load"
        )
    padding, documents = options[LAYOUT].padding, options[LAYOUT].documents
    scale, dropout = softmax_scale(query, options), options.get("dropout", 0.0)
    if (hybrid := getattr(layer, NAME, None)) is None:
        mask = attention_mask.dense(query.device, documents)
        return sdpa_attention_forward(layer, query, key, value, mask, dropout, scale)

    if dropout > 0:  # of a key's weight for all queries at once, as single weights are never formed
        value = value * functional.dropout(torch.ones_like(value[..., :1]), dropout)
    padding = None if padding is None else padding.to(query.device)
    place, length = options.get(_PLACE), query.size(2)
    if documents is not None:
        # A trace cannot tell whether any row is packed, so there the cache may well be continued.
        with_state = place is not None and not has_values(documents.numbers)
        tokens = (query, key, value)
        out, state = _attend_packed(hybrid, tokens, scale, padding, documents, with_state)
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
    with_state: bool,
) -> tuple[Tensor, WindowState | None]:
    """The tokens and the output are ``[B, heads, T, D]``. The rows run laid end to end. The state
    is that of each row's last document."""
    out, states = hybrid(
        *(end_to_end(x.transpose(1, 2)).transpose(1, 2) for x in tokens),
        scale,
        key_padding_mask=None if padding is None else end_to_end(padding),
        cu_seqlens=documents.offsets.to(tokens[0].device),
        with_state=with_state,
    )
    last = documents.numbers[:, -1].to(out.device)
    state = None if states is None else WindowState(*(x[last] for x in states))
    return out[0].unflatten(1, documents.numbers.shape).transpose(0, 1), state


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, Mask)
