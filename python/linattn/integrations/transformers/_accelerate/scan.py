"""Runs the scan of Mamba-1 or Mamba-2 from a cache's state, and stores the states that it wants."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._calls.caches import RecurrentCache
from .layer_call import LayerCall, Result


def scan_through_cache(
    scan: Callable[..., Result],
    single_scan: Callable[..., Result],
    tokens: tuple[Tensor, ...],
    cache: RecurrentCache | None,
    layer_idx: int,
    call: LayerCall,
) -> Tensor:
    """Continue from the cache's state, and leave the new one there. Both scans have the keywords
    of ``models.ssd``. The second is for the tokens that the untouched layer runs singly."""
    if cache is None:
        return call.run(scan, *tokens)[0]
    length, state = tokens[0].size(1), cache.get_recurrent_state(layer_idx)
    # A cache that records its past wants the state after each of the last tokens.
    singly = min(cache.get_recurrent_states_to_keep(layer_idx), length)
    together = 0 if state is not None and length == 1 else length - singly
    spans = [(scan, 0, together)] if together else []
    spans += [(single_scan, t, t + 1) for t in range(together, length)]
    outputs, states = [], [call.start(state)]
    for run, first, end in spans:
        y, final = call.run_next(
            partial(run, initial_states=states[-1], return_final_states=True),
            *(x[:, first:end] for x in tokens),
        )
        outputs.append(y)
        states.append(final)
    cache.update_recurrent_state(states[1:], layer_idx)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
