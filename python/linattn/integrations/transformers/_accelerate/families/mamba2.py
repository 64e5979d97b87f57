"""Mamba-2, alone and in hybrids such as Bamba and Nemotron-H, on ``models.ssd``."""

from typing import Any

import torch
from torch import Tensor

from linattn import models
from linattn._core.dtypes import cast, scan_precision
from linattn._core.torch_private import member
from linattn._pickles import pickled

from ..._calls.caches import RecurrentCache
from ..convolution import convolve_tokens
from ..family import Family, NoFusedLayer, Slot
from ..layer_call import LayerCall, decode_call, layer_call, refuse_arguments
from ..scan import scan_through_cache


def mamba2_scan(
    module: Any,
    hidden_states: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: RecurrentCache | None,
    **options: Any,
) -> Tensor:
    """``mamba2_scan_forward``. x and the result are ``[B, T, H·P]``, B and C ``[B, T, G·S]``, and
    dt is ``[B, T, H]``."""
    refuse_arguments(options, Mamba2Scan.set_by_the_layer)
    call = layer_call(options)
    x = hidden_states.unflatten(2, (module.num_heads, -1))
    B, C = B.unflatten(2, (module.n_groups, -1)), C.unflatten(2, (module.n_groups, -1))
    (x, B, C), context = scan_precision(x, B, C)
    with context:
        return _scan(module, x, dt, B, C, cache, call).flatten(2)


def _scan(
    layer: Any,
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    cache: RecurrentCache | None,
    call: LayerCall,
) -> Tensor:
    A, shared = _weights(layer)
    state = None if cache is None else cache.get_recurrent_state(layer.layer_idx)
    if state is not None and call.can_step(x, state):
        return models.ssd_step(x, dt, A, B, C, state, key_padding_mask=call.padding, **shared)

    def ssd(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, **options: Any) -> Any:
        result = models.ssd(x, dt, A, B, C, **shared, **options)
        return (result, None) if isinstance(result, Tensor) else result

    return scan_through_cache(ssd, (x, dt, B, C), cache, layer.layer_idx, call)


def mamba2_step(
    layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Any = None, **options: Any
) -> Tensor | None:
    """The whole layer as an in-place step. float16 is left to ``mamba2_scan``, which widens it."""
    found = decode_call(layer, hidden_states, cache, attention_mask, options)
    if found is None or hidden_states.dtype == torch.float16:
        return None
    (call, state), (rows, length, _), inner = found, hidden_states.shape, layer.intermediate_size
    heads, groups, size = layer.num_heads, layer.n_groups, layer.ssm_state_size
    projected = member(layer, "in_proj")(hidden_states)
    z, mixed, dt = projected.split_with_sizes((inner, layer.conv_dim, heads), 2)
    conv = member(layer, "conv1d")
    mixed = convolve_tokens(conv, mixed, cache, layer.layer_idx, layer.activation, call)
    x, B, C = mixed.split_with_sizes((inner, groups * size, groups * size), 2)
    x = x.view(rows, length, heads, layer.head_dim)
    B, C = B.view(rows, length, groups, size), C.view(rows, length, groups, size)
    A, shared = _weights(layer)
    y = models.ssd_step(x, dt, A, B, C, state, key_padding_mask=call.padding, **shared)
    out = member(layer, "norm")(y.flatten(2), z)
    return member(layer, "out_proj")(cast(out, hidden_states.dtype))


def _weights(layer: Any) -> tuple[Tensor, dict[str, Any]]:
    """A_log, and the keywords of both ``ssd`` and its step."""
    return member(layer, "A_log"), {
        "A_is_log": True,
        "D": member(layer, "D"),
        "dt_bias": member(layer, "dt_bias"),
        "dt_softplus": True,
        "dt_limit": layer.time_step_limit,  # in steps too, where the untouched layer omits it
    }


@pickled
class Mamba2Scan(Slot):
    set_by_the_layer = (
        "A",
        "D",
        "z",
        "dt_bias",
        "dt_softplus",
        "dt_limit",
        "initial_states",
        "return_final_states",
    )

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return mamba2_scan(*args, **kwargs)


_LAYERS = (
    "Mamba2Mixer",
    "BambaMixer",
    "GraniteMoeHybridMambaLayer",
    "NemotronHMamba2Mixer",
    "Zamba2MambaMixer",
)
FAMILY = Family(
    slots={"mamba2_scan_forward": Mamba2Scan, "mamba_split_conv1d_scan_combined": NoFusedLayer},
    shortcuts=dict.fromkeys(_LAYERS, mamba2_step),
)
