"""Mamba-2, alone and in hybrids such as Bamba and Nemotron-H, on ``models.ssd``."""

from typing import Any

from torch import Tensor

from linattn import models
from linattn._core.dtypes import scan_precision, state_dtype
from linattn._pickles import pickled

from ..._calls.caches import RecurrentCache
from ..family import Family, NoFusedLayer, Slot
from ..layer_call import LayerCall, layer_call, refuse_arguments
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
    A = -layer.A_log.to(state_dtype(x.dtype)).exp()
    shared: dict[str, Any] = {"D": layer.D, "dt_bias": layer.dt_bias, "dt_softplus": True}
    shared["dt_limit"] = layer.time_step_limit  # in steps too, where the untouched layer omits it
    state = None if cache is None else cache.get_recurrent_state(layer.layer_idx)
    if state is not None and call.can_step(x, state):
        return models.ssd_step(x, dt, A, B, C, state, key_padding_mask=call.padding, **shared)

    def ssd(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, **options: Any) -> Any:
        result = models.ssd(x, dt, A, B, C, **shared, **options)
        return (result, None) if isinstance(result, Tensor) else result

    return scan_through_cache(ssd, (x, dt, B, C), cache, layer.layer_idx, call)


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


FAMILY = Family(
    slots={"mamba2_scan_forward": Mamba2Scan, "mamba_split_conv1d_scan_combined": NoFusedLayer}
)
