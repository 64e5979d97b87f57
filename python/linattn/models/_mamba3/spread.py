"""Mamba-3 with a position for each write, in the order of its equation.

A token of rank R has 3R - 1 positions:

    positions   key and value          weight           decay            output
    R           the previous token's   (1 - lam)·dt     none             none
    R           its own                lam·dt           at the first     at the last
    R - 1       any                    0                none             at each
"""

from typing import Any

import torch
from torch import Tensor

from linattn._core.dtypes import widen
from linattn._core.padding import ignored_tokens, zeroed
from linattn._core.serving import Integers, as_vector
from linattn._ops.mamba3_states import Mamba3State
from linattn.models._attend import attend, attend_step
from linattn.models._mamba3.arguments import Tokens
from linattn.models._mamba3.delay import delay, delay_step
from linattn.models._writes import for_each_write, in_writes, serving_in_writes


def run_spread(
    tokens: Tokens,
    state: Mamba3State | None,
    returns_state: bool,
    scale: float | None,
    masks: dict[str, Any],
) -> tuple[Tensor, Mamba3State | None]:
    """The output, and the final state or None."""
    kv, key, value = (None, None, None) if state is None else state
    earlier_k, key = delay(tokens.k, key, masks)
    earlier_v, value = delay(tokens.v, value, masks)
    ignored = ignored_tokens(tokens.g, **masks)
    tokens = tokens._replace(dt=zeroed(tokens.dt, ignored), lam=zeroed(tokens.lam, ignored))
    q, k, v, g, weight = _spread(tokens, earlier_k, earlier_v)
    n = _count_positions(tokens)
    mask, offsets = for_each_write(masks["key_padding_mask"], n), in_writes(masks["cu_seqlens"], n)
    options: Any = {"scale": scale, "key_padding_mask": mask, "cu_seqlens": offsets}
    out, kv = attend(q, k, v, g, kv, returns_state, weight=weight, **options)
    return _outputs(out, tokens), None if kv is None else Mamba3State(kv, widen(key), widen(value))


def step_spread(
    tokens: Tokens,
    pool: Mamba3State,
    scale: float | None,
    mask: Tensor | None,
    slots: Integers | None,
    serving: dict[str, Any],
) -> Tensor:
    """The output. The first delay refuses a wrong mask or index before anything is written."""
    if not (scale is None or isinstance(scale, int | float)):
        raise TypeError(f"linattn: scale must be a float, got {type(scale).__name__}")
    options: Any = {"key_padding_mask": mask, "slots": as_vector("slots", slots, tokens.v)}
    earlier_k = delay_step(tokens.k, pool.key, options | serving)
    earlier_v = delay_step(tokens.v, pool.value, options | serving)
    q, k, v, g, weight = _spread(tokens, earlier_k, earlier_v)
    n = _count_positions(tokens)
    options["key_padding_mask"] = for_each_write(mask, n)
    options["serving"] = serving_in_writes(serving, n)
    return _outputs(attend_step(q, k, v, g, pool.kv, scale=scale, weight=weight, **options), tokens)


def _count_positions(tokens: Tokens) -> int:
    return 3 * tokens.rank() - 1


def _spread(tokens: Tokens, earlier_k: Tensor, earlier_v: Tensor) -> list[Tensor]:
    """q, k, v, g and the weight for each position."""
    rank, own, zero = tokens.rank(), tokens.lam * tokens.dt, torch.zeros_like(tokens.g)
    q, k, v, last_k, last_v = (
        x.unbind(2) if tokens.is_mimo() else (x,) for x in (*tokens[:3], earlier_k, earlier_v)
    )
    columns = (
        (q[0],) * (2 * rank - 1) + q,
        last_k + k + k[1:],
        last_v + v + v[1:],
        (zero,) * rank + (tokens.g,) + (zero,) * (2 * rank - 2),
        (tokens.dt - own,) * rank + (own,) * rank + (zero,) * (rank - 1),
    )
    return [torch.stack(x, 2).flatten(1, 2) for x in columns]


def _outputs(out: Tensor, tokens: Tokens) -> Tensor:
    """Those of each token's last R positions."""
    n = _count_positions(tokens)
    out = torch.unflatten(out, 1, (out.size(1) // n, n))
    out = out[:, :, -tokens.rank() :] if tokens.is_mimo() else out[:, :, -1]
    return out.contiguous()
