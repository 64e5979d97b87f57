"""Mamba-1, as in Mamba, Falcon Mamba and Jamba, on ``models.selective_scan``."""

from typing import Any

from torch import Tensor, nn

from linattn import models
from linattn._core.dtypes import state_dtype
from linattn._pickles import pickled

from ..._calls.caches import RecurrentCache
from ..family import Family, NoFusedLayer, Slot
from ..layer_call import LayerCall, layer_call
from ..scan import scan_through_cache
from ..submodules import plain


def mamba_scan(
    module: Any,
    hidden_states: Tensor,
    time_step: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: RecurrentCache | None,
    **options: Any,
) -> Tensor:
    """``mamba_scan_forward``. B and C are ``[B, T, S]``, the rest and the result ``[B, C, T]``."""
    x = hidden_states.mT
    dt, dt_bias = _time_step(module, x, time_step.mT)
    tokens = (x, dt, B.unsqueeze(2), C.unsqueeze(2), gate.mT)
    return scan_layer(module, tokens, dt_bias, cache, layer_call(options)).mT


def _time_step(layer: Any, x: Tensor, dt: Tensor) -> tuple[Tensor, Tensor | None]:
    """dt and its bias. The layer has made ``dt`` from the weight of ``dt_proj``, so it is made
    again if that module has an adapter or a hook."""
    has_norm = hasattr(layer, "dt_layernorm")  # those layers call a quantized dt_proj themselves
    was_called = has_norm and hasattr(layer.config, "_is_quantized")
    if was_called or plain(layer.dt_proj, nn.Linear) is not None:
        return dt, layer.dt_proj.bias
    low_rank = layer.x_proj(x)[..., : layer.time_step_rank]
    return layer.dt_proj(layer.dt_layernorm(low_rank) if has_norm else low_rank), None


def scan_layer(
    layer: Any,
    tokens: tuple[Tensor, ...],
    dt_bias: Tensor | None,
    cache: RecurrentCache | None,
    call: LayerCall,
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

    return scan_through_cache(scan, tokens, cache, layer.layer_idx, call)


@pickled
class Mamba1Scan(Slot):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return mamba_scan(*args, **kwargs)


FAMILY = Family(
    slots={"mamba_scan_forward": Mamba1Scan, "mamba_inner_fn": NoFusedLayer},
    carriers={
        "MambaForCausalLM": "attention_mask",
        "MambaModel": "attention_mask",
        "FalconMambaForCausalLM": "attention_mask",
        "FalconMambaModel": "attention_mask",
        "JambaMambaDecoderLayer": "attention_mask",
    },
    heads={"MambaModel": "MambaForCausalLM", "FalconMambaModel": "FalconMambaForCausalLM"},
)
