"""Mamba-3's rotation of queries and keys, by angles that the tokens add up."""

import math

import torch
from torch import Tensor

from linattn._core.dtypes import cast, state_dtype


def cos_and_sin(turns: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Of float64 ``turns``, in ``dtype``. Whole turns are dropped before anything is rounded."""
    angles = cast(turns.frac(), state_dtype(dtype)) * (2 * math.pi)
    return cast(angles.cos(), dtype), cast(angles.sin(), dtype)


def rotate(x: Tensor, bias: Tensor, cos: Tensor, sin: Tensor, *, is_adjacent: bool) -> Tensor:
    """Add each head's bias to its group's vectors, and rotate P pairs of their channels.

    A pair is the channels 2i and 2i + 1 if ``is_adjacent``, and else i and i + K/2. The result has
    the pairs' first channels, their second ones, and then the rest. That changes no product of a
    query and a key, and only the small arguments need reordering.

    Args:
        x: ``[B, T, R, groups, K]``.
        bias: ``[R, H, K]``.
        cos, sin: ``[B, T, H, P]``.

    Returns:
        ``[B, T, R, H, K]``.
    """
    groups, pairs = x.size(3), cos.size(3)
    heads = (groups, bias.size(1) // groups)
    tokens = _split_pairs(x[..., None, :], pairs, is_adjacent)
    biases = _split_pairs(torch.unflatten(bias, 1, heads), pairs, is_adjacent)
    first, second, rest = (y + b for y, b in zip(tokens, biases, strict=True))
    cos, sin = (y.view(*x.shape[:2], 1, *heads, pairs) for y in (cos, sin))
    rotated = [first * cos - second * sin, first * sin + second * cos, rest]
    return torch.cat(rotated, -1).flatten(3, 4)


def _split_pairs(x: Tensor, pairs: int, is_adjacent: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The first channels of the pairs, the second ones, and the channels that do not rotate."""
    if is_adjacent:
        first, second = x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        return first.contiguous(), second.contiguous(), x[..., 2 * pairs :]
    gap = x.size(-1) // 2 - pairs
    first, low, second, high = x.split_with_sizes((pairs, gap, pairs, gap), -1)
    return first, second, torch.cat([low, high], -1)
