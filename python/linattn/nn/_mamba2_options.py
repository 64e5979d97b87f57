"""Checks the arguments of ``Mamba2``'s constructor. ``Mamba3`` has the same sizes."""

import math
from collections.abc import Sequence

from linattn._core.checks import check_counts
from linattn._core.kinds import dt_limits
from linattn._core.limits import MAX_FEATURES
from linattn.nn._options import stored_float

NO_DT_LIMIT = (0.0, math.inf)


def count_heads(
    embed_dim: int,
    expand: int,
    head_dim: int,
    state_size: int,
    num_groups: int,
    heads: int | None = None,
) -> int:
    """The block's heads, from ``expand`` unless given. Refuses sizes that do not fit together."""
    check_counts(embed_dim=embed_dim, expand=expand, num_groups=num_groups)
    check_counts(most=MAX_FEATURES, head_dim=head_dim, state_size=state_size)
    inner = expand * embed_dim
    if heads is None:
        if inner % head_dim != 0:
            raise ValueError(
                f"linattn: head_dim must divide expand * embed_dim, {inner}, got {head_dim}"
            )
        heads = inner // head_dim
    check_counts(num_heads=heads)
    if expand != 2 and heads * head_dim != inner:  # 2 is the default
        raise ValueError("linattn: num_heads and expand give different widths; pass only one")
    if heads % num_groups != 0:
        raise ValueError(f"linattn: num_groups must divide the {heads} heads, got {num_groups}")
    return heads


def stored_limits(dt_limit: tuple[float, float]) -> tuple[float, float]:
    dt_limits(dt_limit)  # refuses anything but two numbers
    low, high = (stored_float("dt_limit", x) for x in dt_limit)
    if not low <= high:
        raise ValueError(f"linattn: dt_limit must be in order, got {low} and {high}")
    return low, high


def stored_scales(scales: Sequence[float] | None) -> tuple[float, ...] | None:
    if scales is None:
        return None
    if not isinstance(scales, Sequence) or len(scales) != 5:
        raise TypeError(f"linattn: projection_scales must be five numbers, got {scales!r}")
    return tuple(stored_float("projection_scales", x) for x in scales)
