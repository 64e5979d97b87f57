"""For recurrences that run an operator on a longer sequence, with n positions for each token."""

from typing import Any

import torch
from torch import Tensor

from linattn._core.heads import repeat_each

COUNTS = ("cu_seqlens", "snapshot_at", "accepted")  # the vectors that count tokens


def for_each_write(mask: Tensor | None, n: int) -> Tensor | None:
    return None if mask is None else repeat_each(mask, n, 1)


def in_writes(counts: Any, n: int) -> Any:
    """Counts of tokens as counts of writes. Anything else is left for the operator to refuse."""
    is_integer = isinstance(counts, Tensor) and counts.dtype in (torch.int32, torch.int64)
    return counts.long() * n if is_integer else counts


def serving_in_writes(serving: dict[str, Any], n: int) -> dict[str, Any]:
    """The keywords that ``read_serving`` gave, for the longer sequence."""
    return serving | {name: in_writes(serving[name], n) for name in COUNTS if name in serving}
