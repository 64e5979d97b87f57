"""A long windowed call's float64 results at its last tokens, which no earlier query affects."""

from collections.abc import Sequence

import torch
from timing import with_backward
from torch import Tensor
from torch.nn.functional import elu

LAST = 64
LOG_WEIGHT = -8.0  # with which both parts matter


def last_tokens(x: Tensor) -> Tensor:
    """Of the last head of the last sequence."""
    return x[-1:, -1:, -LAST:]


def expected_results(
    inputs: Sequence[Tensor], upstream: Tensor, window: int, sinks: int
) -> list[Tensor]:
    """``last_tokens`` of the output, dq, dk and dv."""

    def by_definition(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys = torch.arange(key.size(2), device=key.device)
        age = keys[-LAST:, None] - keys
        near = (query @ key.mT * key.size(3) ** -0.5).exp()
        far = (elu(query) + 1) @ (elu(key) + 1).mT * torch.e**LOG_WEIGHT
        weights = near.where((age < window) | (keys < sinks), far) * (age >= 0)
        return weights @ value / weights.sum(3, keepdim=True)

    query, key, value = (x[-1:, -1:].double() for x in inputs)
    call = with_backward(
        by_definition, [last_tokens(query), key, value], last_tokens(upstream).double()
    )
    return [last_tokens(x) for x in call()]
