"""Mamba-2, alone and in hybrids such as Bamba and Nemotron-H, on ``models.ssd``."""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from linattn import models
from linattn._core.dtypes import autocast_dtype, scan_precision, state_dtype
from linattn._ops.attention import decode_step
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
    state = None if cache is None else cache.get_recurrent_state(module.layer_idx)
    if (
        state is not None
        and call.can_step(hidden_states, state)
        and call.padding is None
        and state.dtype == hidden_states.dtype == dt.dtype == autocast_dtype(hidden_states)
    ):
        return _plain_step(module, hidden_states, dt, B, C, state)
    x = hidden_states.unflatten(2, (module.num_heads, -1))
    B, C = B.unflatten(2, (module.n_groups, -1)), C.unflatten(2, (module.n_groups, -1))
    (x, B, C), context = scan_precision(x, B, C)
    with context:
        return _scan(module, x, dt, B, C, cache, call).flatten(2)


def _plain_step(layer: Any, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, state: Tensor) -> Tensor:
    """``models.ssd_step`` for a call without padding or autocast, in the state's dtype.

    In a whole model the weights evict all else from the CPU's caches between steps, and that
    function's checks, casts and transposes then take longer than the kernel.
    """
    batch, heads, head_size, state_size = state.shape
    x, groups = x.view(batch, heads, 1, head_size), (batch, layer.n_groups, 1, state_size)
    dt = softplus(dt + layer.dt_bias).mT
    low, high = layer.time_step_limit
    if low > 0 or high < math.inf:
        dt = dt.clamp(low, high)
    y = decode_step(
        C.view(groups),
        B.view(groups),
        x * dt.unsqueeze(3),
        (state.mT, state.new_empty(batch, heads, 0)),
        feature_map="identity",
        normalize=False,
        scale=1.0,
        log_decay=dt * layer.A_log.exp().neg_().unsqueeze(1),
    )
    return y.addcmul_(x, layer.D.view(heads, 1, 1)).view(batch, 1, heads * head_size)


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
