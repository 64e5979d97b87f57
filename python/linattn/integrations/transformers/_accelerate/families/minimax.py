"""MiniMax's lightning attention, which is linear attention with a fixed decay for each head."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from linattn._core.dtypes import scan_precision, state_dtype
from linattn._core.torch_private import has_forward_hooks
from linattn.models._attend import attend, attend_step

from ..._calls.caches import find_cache
from ..family import Family
from ..layer_call import layer_call, with_call


def lightning_attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: Any,
    attention_mask: Any,
    cache: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """``MiniMaxLightningAttention.forward``. It returns the output and the final state, which the
    model reports as the layer's attentions."""
    call = layer_call(with_call(options, attention_mask, hidden_states))
    cache = find_cache(options | {"cache": cache})
    fused = layer.act_fn(layer.qkv_proj(hidden_states))
    (q, k, v), context = scan_precision(*fused.unflatten(2, (-1, 3, layer.head_dim)).unbind(3))
    g = -layer.slope_rate.flatten().to(state_dtype(v.dtype))
    state: Any = None if cache is None else cache.get_linear_cache(layer.layer_idx)
    # With output_attentions the caller holds the state too, so a step must not overwrite it.
    is_cache_only = state is not None and not options.get("output_attentions")
    # A state for each packed document is made only for a cache, or for the hook that reports it.
    is_wanted = call.documents is None or cache is not None or has_forward_hooks(layer)
    with context:
        # An untouched model's half-precision state gives way to a float32 one, which cannot drift.
        if is_cache_only and state.dtype == g.dtype and call.can_step(v, state):
            out = attend_step(
                q, k, v, g, state, scale=1.0, key_padding_mask=call.padding, slots=None
            )
        else:
            recurrence = partial(
                attend,
                g=g,
                state=call.start(state),
                returns_state=is_wanted,
                scale=1.0,
                cu_seqlens=None,
            )
            out, state = call.run(recurrence, q, k, v)
    if cache is not None:
        cache.set_linear_cache(layer.layer_idx, state)
        if layer.layer_idx == 0:
            # The cache takes its length from the first layer's keys, so store a byte per token.
            keys = v.new_zeros(v.size(0), 1, v.size(1), 1, dtype=torch.uint8)
            cache.update(keys, keys, 0)
    gate = layer.output_gate(hidden_states).sigmoid()
    return layer.out_proj((gate * layer.norm(out.flatten(2))).to(hidden_states.dtype)), state


FAMILY = Family(layers={"MiniMaxLightningAttention": lightning_attention})
