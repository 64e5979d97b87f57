"""Gated DeltaNet and KDA, as in Qwen3.5 and Kimi Linear, on ``models.gated_delta_rule``.

Spare keyword arguments are whatever the model was called with. The untouched functions ignore
them, and so does ours.
"""

from functools import partial
from typing import Any

from torch import Tensor

from linattn import models
from linattn._core.dtypes import state_dtype
from linattn._pickles import pickled

from ..family import Family, Slot
from ..layer_call import Result, layer_call


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> Result:
    """Gated DeltaNet, or KDA if g has a decay per channel.

    The layer copies the returned state into its cache, which costs nothing after a step in place.
    """
    call, dtype, is_kda = layer_call(options), state_dtype(value.dtype), g.dim() == 4
    tokens = (query, key, value, g.to(dtype), beta.to(dtype))
    if initial_state is not None and call.can_step(value, initial_state):
        step = models.kda_step if is_kda else models.gated_delta_rule_step
        out = step(
            *tokens,
            initial_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            key_padding_mask=call.padding,
        )
        return out, initial_state
    rule = partial(
        models.kda if is_kda else models.gated_delta_rule,
        initial_state=call.start(initial_state),
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )
    return call.run_next(rule, *tokens)


@pickled
class DeltaRule(Slot):
    set_by_the_layer = (
        "g",
        "beta",
        "initial_state",
        "output_final_state",
        "use_qk_l2norm_in_kernel",
    )

    def forward(self, *args: Any, **kwargs: Any) -> Result:
        return delta_rule(*args, **kwargs)


FAMILY = Family(
    slots={
        "chunk_gated_delta_rule": DeltaRule,
        "fused_recurrent_gated_delta_rule": DeltaRule,
        "chunk_kda": DeltaRule,
        "fused_recurrent_kda": DeltaRule,
    }
)
