"""Checks the arguments of ``GatedDeltaNet``'s constructor."""

import math

from linattn._core.checks import check_counts
from linattn.nn._options import stored_float


def check_heads(embed_dim: int, num_heads: int, head_dim: int | None, value_heads: int) -> None:
    check_counts(embed_dim=embed_dim, num_heads=num_heads, num_value_heads=value_heads)
    if head_dim is None and embed_dim % num_heads != 0:
        raise ValueError(
            f"linattn: without head_dim, num_heads must divide embed_dim, {embed_dim}, "
            f"got {num_heads}"
        )
    if value_heads % num_heads != 0:
        raise ValueError(
            f"linattn: num_value_heads must be a multiple of num_heads, {num_heads}, "
            f"got {value_heads}"
        )


def check_choices(
    decay: str,
    use_short_conv: bool,
    conv_bias: bool,
    use_gate: bool,
    gate_activation: str | None,
    gate_bias: bool,
) -> None:
    """Refuse an unknown name, and an option of a part that the block is told to leave out."""
    if decay not in ("head", "channel"):
        raise ValueError(f"linattn: decay must be 'head' or 'channel', got {decay!r}")
    if gate_activation not in (None, "silu", "sigmoid"):
        raise ValueError(
            f"linattn: gate_activation must be 'silu' or 'sigmoid', got {gate_activation!r}"
        )
    if conv_bias and not use_short_conv:
        raise ValueError("linattn: conv_bias needs use_short_conv=True")
    if (gate_bias or gate_activation) and not use_gate:
        raise ValueError("linattn: gate_bias and gate_activation need use_gate=True")


def stored_bound(lower_bound: float | None) -> float | None:
    bound = None if lower_bound is None else stored_float("lower_bound", lower_bound)
    if bound is not None and not -math.inf < bound <= 0:
        raise ValueError(f"linattn: lower_bound must be finite and not positive, got {bound}")
    return bound
