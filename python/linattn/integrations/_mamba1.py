"""Mamba-1's scan in ``transformers``, on ``models.selective_scan``."""

from typing import Any

import torch
from torch import Tensor

from linattn import models
from linattn._state import state_dtype
from linattn.integrations._caches import find_cache
from linattn.integrations._convolution import convolve
from linattn.integrations._layer_call import LayerCall, layer_call, with_call
from linattn.integrations._recurrences import scan_through_cache


def mamba_scan(
    module: Any,
    hidden_states: Tensor,
    time_step: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: Any,
    **options: Any,
) -> Tensor:
    """``mamba_scan_forward``. B and C are ``[B, T, S]``, the rest and the result ``[B, C, T]``."""
    tokens = (hidden_states.mT, time_step.mT, B.unsqueeze(2), C.unsqueeze(2), gate.mT)
    return _scan(module, tokens, module.dt_proj.bias, cache, layer_call(options)).mT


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
    y = _scan(layer, (x, dt, B, C, z), layer.dt_proj_bias.flatten(), cache, layer_call(options))
    return layer.out_proj(y.to(hidden_states.dtype))


def _scan(
    layer: Any, tokens: tuple[Tensor, ...], dt_bias: Tensor | None, cache: Any, call: LayerCall
) -> Tensor:
    """``tokens`` are x, dt, B, C and z. Zamba's A, D and state have their channels in heads."""
    x, dt, B, C, z = tokens
    A = -layer.A_log.to(state_dtype(x.dtype)).exp().flatten(0, -2)
    shared: dict[str, Any] = {"D": layer.D.flatten(), "dt_bias": dt_bias, "dt_softplus": True}
    state = None if cache is None else cache.get_recurrent_state(layer.layer_idx)
    if state is not None and call.can_step(x, state):
        by_channel = state.view(-1, *A.shape)
        return models.selective_scan_step(
            x, dt, A, B, C, by_channel, z=z, key_padding_mask=call.padding, **shared
        )

    def scan(
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        z: Tensor,
        initial_states: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        start = None if initial_states is None else initial_states.flatten(1, -2)
        result = models.selective_scan(
            x, dt, A, B, C, z=z, initial_states=start, **shared, **options
        )
        if isinstance(result, Tensor):
            return result, None
        return result[0], result[1].unflatten(1, layer.A_log.shape[:-1])

    return scan_through_cache(scan, scan, tokens, cache, layer.layer_idx, call)
