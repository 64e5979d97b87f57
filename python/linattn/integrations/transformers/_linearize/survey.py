"""Finds a model's attention layers by running it on two tokens, or says why it is refused."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from transformers import DynamicCache

from linattn._core.limits import MAX_FEATURES

from .observing import Observation, backbone, observe
from .settings import Heads

_LAYER_TYPES = ("full_attention", "sliding_attention")

# The keywords that a layer may give its attention function. Any other, such as softcap or s_aux,
# could change the result in a way that is unknown here.
_UNDERSTOOD = {"dropout", "scaling", "sliding_window", "is_causal", "position_ids"}
_IRRELEVANT = {"use_cache", "cache_position", "position_embeddings", "return_dict"}
_IRRELEVANT |= {"output_attentions", "output_hidden_states", "output_router_logits"}


class Layer(NamedTuple):
    module: nn.Module
    heads: Heads
    sliding_window: int | None  # the layer's own
    device: torch.device


def survey(model: Any) -> list[Layer]:
    """The model's layers in order. Each is plain causal self-attention."""
    config = backbone(model).config
    if (obstacle := _config_obstacle(model)) is not None:
        _refuse(model, obstacle)
    seen: list[Observation] = []
    try:
        cache = DynamicCache(config=config)
        observe(model, torch.tensor([[1, 2]]), seen.append, cache=cache, use_cache=True)
    except Exception as error:
        _refuse(model, f"a trial run on the AttentionInterface failed with {error!r}")
    indices = [getattr(x.layer, "layer_idx", None) for x in seen]
    if indices != list(range(config.num_hidden_layers)):
        _refuse(model, "its layers do not each pass their keywords to the AttentionInterface once")
    for index, call in enumerate(seen):
        if (obstacle := _layer_obstacle(call, cache)) is not None:
            _refuse(model, f"layer {index} {obstacle}")
    return [
        Layer(
            x.layer,
            Heads(x.query.size(1), x.key.size(1), x.key.size(3)),
            getattr(cache.layers[index], "sliding_window", None),
            x.query.device,
        )
        for index, x in enumerate(seen)
    ]


def _config_obstacle(model: Any) -> str | None:
    config = backbone(model).config
    # A backbone that was converted alone has a config of its own.
    is_shared = model.config is config or config._attn_implementation == "linattn"
    for name in ("is_encoder_decoder", "add_cross_attention", "output_attentions"):
        if getattr(model.config, name, False):
            return f"its config sets {name}"
    if not is_shared or model.config.get_text_config() is not model.config:
        return "it is made of several models; pass the language model alone"
    if getattr(config, "attention_chunk_size", None) is not None:
        return "its config sets attention_chunk_size"
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _LAYER_TYPES:
            return f"it has a layer of type {kind}"
    return None


def _layer_obstacle(call: Observation, cache: Any) -> str | None:
    is_causal = call.options.get("is_causal")
    if not (getattr(call.layer, "is_causal", True) if is_causal is None else is_causal):
        return "is not causal (is_causal is False)"
    for name, option in call.options.items():
        if option is not None and name not in _UNDERSTOOD | _IRRELEVANT:
            return f"gives its attention {name}"
    if (size := max(call.key.size(3), call.value.size(3))) > MAX_FEATURES:
        return f"has a head_dim of {size}, above {MAX_FEATURES}"
    cached = cache.layers[call.layer.layer_idx].keys
    if cached is None or cached.size(2) == 0 or not _ends_alike(cached, call.key):
        return "does not attend to the keys that it caches"
    return None


def _ends_alike(cached: torch.Tensor, key: torch.Tensor) -> bool:
    return torch.equal(cached[:, :, -1], key[:, :, -1])  # a sliding cache may keep only one


def _refuse(model: Any, obstacle: str) -> NoReturn:
    raise ValueError(f"linattn: cannot convert {type(model).__name__}, since {obstacle}")
