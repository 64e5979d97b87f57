"""Zamba's mixer: Mamba-1 with heads, whose scan is no function that could be replaced."""

from typing import Any

import torch
from torch import Tensor

from ..._calls.caches import find_cache
from ..convolution import convolve
from ..family import Family
from ..layer_call import layer_call, with_call
from .mamba import scan_layer


def zamba_mixer(
    layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **options: Any
) -> Tensor:
    """``ZambaMambaMixer.forward``. Its heads are the groups of one scan."""
    options = with_call(options, attention_mask, hidden_states)
    cache = find_cache(options | {"cache": cache})
    x, z = layer.in_proj(hidden_states).unflatten(2, (-1, 2)).unbind(3)
    x = convolve(layer.conv1d, x.mT, cache, layer.layer_idx, layer.activation, **options).mT
    heads = x.unflatten(2, (layer.n_mamba_heads, -1))
    sizes = (layer.time_step_rank, layer.ssm_state_size, layer.ssm_state_size)
    low_rank_dt, B, C = torch.einsum("bthp,hnp->bthn", heads, layer.x_proj_weight).split(sizes, 3)
    dt = torch.einsum("bthr,hpr->bthp", low_rank_dt, layer.dt_proj_weight).flatten(2)
    y = scan_layer(
        layer, (x, dt, B, C, z), layer.dt_proj_bias.flatten(), cache, layer_call(options)
    )
    return layer.out_proj(y.to(hidden_states.dtype))


FAMILY = Family(
    layers={"ZambaMambaMixer": zamba_mixer}, read_directly={"ZambaMambaMixer": "conv1d"}
)
