"""The backbone and the head of xLSTM.

The untouched backbone gives its blocks no keywords, and copies each state over the one that the
backward pass needs. The untouched head does not tell ``generate`` that it takes a mask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.models.xlstm import modeling_xlstm as modeling
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from linattn._core.dtypes import state_dtype
from linattn._core.torch_private import has_global_hooks

from ...._calls.caches import find_cache
from ...._calls.entry import entering
from ...._calls.history import write_history
from ...._calls.layout import LAYOUT, Layout
from ...submodules import plain
from .blocks import State, soft_cap
from .cache import XLSTMCache, adopt, read_states, write_states


def members(original: type[nn.Module]) -> dict[str, Callable[..., Any]]:
    """The methods that our subclass of the backbone or of the head has."""
    if original is modeling.xLSTMModel:
        return {"forward": entering(original, backbone)}
    return {"forward": head, "_prepare_cache_for_generation": prepare_cache}


@merge_with_config_defaults  # type: ignore[untyped-decorator]
@capture_outputs  # type: ignore[untyped-decorator]
def backbone(
    model: Any,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    cache: Any = None,
    use_cache: bool | None = None,
    **kwargs: Any,
) -> Any:
    """``xLSTMModel.forward``."""
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("linattn: give exactly one of input_ids and inputs_embeds")
    x = model.embeddings(input_ids) if inputs_embeds is None else inputs_embeds
    layout, cache = kwargs.get(LAYOUT, Layout(None, None)), find_cache(kwargs | {"cache": cache})
    states = {} if cache is None else read_states(cache, model.config, x.size(0))
    if use_cache and cache is None:  # without rows, so that the blocks start from no state
        cache = XLSTMCache(model.config, 0, state_dtype(x.dtype), x.device)
    pieces = _pieces(model, x, layout, kwargs)
    keeps_states = cache is not None or len(pieces) > 1
    outputs = [_run_blocks(model, *piece, states, keeps_states) for piece in pieces]
    if cache is not None:
        write_states(cache, states, x.size(1))
        write_history(cache, layout.history)
    hidden = model.out_norm(outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1))
    return modeling.xLSTMOutput(last_hidden_state=hidden, cache=cache)


def _pieces(
    model: Any, x: Tensor, layout: Layout, kwargs: dict[str, Any]
) -> list[tuple[Tensor, Layout]]:
    """The tokens and their layout, which in eval mode are cut into pieces to save memory. Packed
    documents cannot continue from a state, and hidden states are recorded in one piece."""
    limit = model.config.max_inference_chunksize
    reports = kwargs.get("output_hidden_states", model.config.output_hidden_states)
    is_recorded = reports is not None and reports is not False  # 0 names a layer
    if model.training or is_recorded or layout.documents is not None or x.size(1) <= limit:
        return [(x, Layout(layout.padding, layout.documents))]
    spans = [slice(first, first + limit) for first in range(0, x.size(1), limit)]
    padding = layout.padding
    return [(x[:, t], Layout(None if padding is None else padding[:, t], None)) for t in spans]


def _run_blocks(
    model: Any, x: Tensor, layout: Layout, states: dict[int, State | None], keeps_states: bool
) -> Tensor:
    """The last block's output. ``states`` gets each block's new state."""
    options = {LAYOUT: layout, "may_overwrite": keeps_states, "returns_state": keeps_states}
    for index, block in enumerate(model.blocks):
        x, states[index] = block(x, states.get(index), **options)
    return x


@can_return_tuple  # type: ignore[untyped-decorator]
def head(
    model: Any,
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    cache: Any = None,
    labels: Tensor | None = None,
    use_cache: bool | None = None,
    attention_mask: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    **kwargs: Any,
) -> Any:
    """``xLSTMForCausalLM.forward``. Its last two parameters are those of the other families' heads,
    which ``generate`` looks for."""
    given = {"inputs_embeds": inputs_embeds, "cache": cache, "use_cache": use_cache}
    out = model.backbone(
        input_ids, **given, attention_mask=attention_mask, return_dict=True, **kwargs
    )
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    logits = model.lm_head(out.last_hidden_state[:, kept].to(model.lm_head.weight.dtype)).float()
    is_unseen = plain(model.lm_head, nn.Linear) is not None and not has_global_hooks()
    logits = soft_cap(logits, model.config.output_logit_soft_cap, may_overwrite=is_unseen)
    loss = None
    if labels is not None:
        size = model.config.vocab_size
        loss = model.loss_function(logits=logits, labels=labels, vocab_size=size, **kwargs)
    return modeling.xLSTMCausalLMOutput(
        loss=loss, logits=logits, cache=out.cache, hidden_states=out.hidden_states
    )


def prepare_cache(
    model: Any, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Adopt a cache that ``generate`` is given, since it asks for its length before any call."""
    if model_kwargs.get("cache") is not None:
        adopt(model_kwargs["cache"])
    return GenerationMixin._prepare_cache_for_generation(
        model, config, model_kwargs, *args, **kwargs
    )
