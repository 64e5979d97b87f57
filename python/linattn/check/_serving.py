"""One step that serves several requests on a pool, and then a draft's verification and commit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linattn.check._operators import Operator, map_state

PROMPT, SNAPSHOT, DRAFT, ACCEPTED = 70, 37, 4, 3  # tokens

Results = tuple[Tensor, Any]  # the outputs and the pool


@torch.no_grad()
def serve(
    operator: Operator, step: Callable[..., Tensor], prefix: Any, device: torch.device
) -> Results:
    """Run the requests from ``prefix``, a state of one row.

    A prompt continues it and leaves a snapshot, one token is decoded in place, and a new request
    starts from the empty state. Then a part of a draft is accepted.
    """
    pool = map_state(lambda x: x[[0] * 5].to(device), prefix)
    weights = {name: x.to(device) for name, x in operator.weights.items()}

    def run(length: int, **keywords: Any) -> Tensor:
        tokens = {name: x[:1, :length].to(device) for name, x in operator.tokens.items()}
        return step(pool, tokens, weights, **keywords)

    served = run(
        PROMPT + 1 + DRAFT,
        cu_seqlens=[0, PROMPT, PROMPT + 1, PROMPT + 1 + DRAFT],
        slots=[1, 3, 4],
        read_slots=[0, 3, -1],
        snapshot_at=[SNAPSHOT, -1, -1],
        snapshot_slots=[2, -1, -1],
    )
    verified = run(DRAFT, slots=[0], dry_run=True)
    run(DRAFT, slots=[0], accepted=[ACCEPTED])
    return torch.cat([served, verified], 1), pool


def serve_exactly(operator: Operator, prefix: Any) -> Results:
    """What :func:`serve` should give, by the reference in float64."""
    prefix = map_state(lambda x: x.double() if x.is_floating_point() else x, prefix)
    weights = {name: x.double() for name, x in operator.weights.items()}

    def run(state: Any, begin: int, length: int) -> tuple[Tensor, Any]:
        tokens = {n: x[:1, begin : begin + length].double() for n, x in operator.tokens.items()}
        return operator.reference(state, tokens, weights)

    first, snapshot = run(prefix, 0, SNAPSHOT)
    second, prompt = run(snapshot, SNAPSHOT, PROMPT - SNAPSHOT)
    token, decoded = run(prefix, PROMPT, 1)
    fresh, new = run(None, PROMPT + 1, DRAFT)
    verified, committed = run(prefix, 0, DRAFT)[0], run(prefix, 0, ACCEPTED)[1]
    out = torch.cat([first, second, token, fresh, verified], 1)
    return out, _stacked([committed, prompt, snapshot, decoded, new])


def _stacked(states: list[Any]) -> Any:
    if isinstance(states[0], Tensor):
        return torch.cat(states)
    return type(states[0])(*map(torch.cat, zip(*states, strict=True)))
