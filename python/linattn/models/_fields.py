"""The check of a state with several fields. A step writes each in an operator of its own, so it
must refuse whatever a later one would before the first has written."""

from collections.abc import Sequence

import torch
from torch import Tensor

from linattn._core.checks import check_operand, check_shape
from linattn._core.dtypes import may_store
from linattn._core.in_place import check_writable


def check_fields(
    fields: dict[str, Tensor],
    shapes: Sequence[Sequence[int]],
    sums: torch.dtype,
    tokens: Tensor,
    *,
    is_pool: bool,
) -> None:
    """Refuse fields of other shapes, of another dtype than ``sums``, or not on the tokens' device.
    A pool may be in half precision, and must be writable."""
    for (name, x), shape in zip(fields.items(), shapes, strict=True):
        check_shape(shape, **{name: x})
        check_operand(name, x, tokens, is_step=is_pool)
        if x.dtype != sums and not (is_pool and may_store(sums, x.dtype)):
            raise TypeError(f"linattn: {name} must be {sums}, got {x.dtype}")
        if is_pool:
            check_writable(name, x)
