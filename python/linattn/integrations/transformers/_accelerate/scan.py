"""Runs a layer's scan from a cache's state, and stores the states that it wants."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._calls.caches import RecurrentCache
from .layer_call import LayerCall, Result


def scan_through_cache(
    scan: Callable[..., Result],
    tokens: tuple[Tensor, ...],
    cache: RecurrentCache | None,
    layer_idx: int,
    call: LayerCall,
) -> Tensor:
    """Continue from the cache's state, and leave the new one there. The scan has the keywords of
    ``models.ssd``."""
    if cache is None:
        return call.run(scan, *tokens)[0]
    length, state = tokens[0].size(1), cache.get_recurrent_state(layer_idx)
    # A cache that records its past wants the state after each of the last tokens.
    singly = min(cache.get_recurrent_states_to_keep(layer_idx), length)
    together = length - singly
    spans = [(0, together)] if together else []
    spans += [(t, t + 1) for t in range(together, length)]
    outputs, states = [], [call.start(state)]
    for first, end in spans:
        y, final = call.run_next(
            partial(scan, initial_states=states[-1], return_final_states=True),
            *(x[:, first:end] for x in tokens),
        )
        outputs.append(y)
        states.append(final)
    cache.update_recurrent_state(states[1:], layer_idx)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
