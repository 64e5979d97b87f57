"""Reading and writing the rows of a state. Every field of a state has one row per sequence."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import has_values
from linattn._core.dtypes import may_store
from linattn._core.in_place import check_writable
from linattn._core.torch_private import base_of, is_tracing

Indices = Tensor | Sequence[int] | int | slice

_USE_NONZERO = "; for a mask of rows, pass mask.nonzero()[:, 0]"


def row_selector(state: Any, indices: Indices) -> Callable[[Tensor], Tensor]:
    """A function that copies these rows of a field of ``state``. It never waits for a GPU."""
    count = state[0].size(0)
    rows = _as_tensor(indices, count)
    is_checked = not isinstance(indices, Tensor)
    if not (is_checked or is_tracing()) and ((rows.is_cpu and has_values(rows)) or count == 0):
        _check_range(rows.tolist(), count)
        is_checked = True
    if is_checked:
        return lambda x: x.index_select(0, rows.to(x.device))
    nearest = rows.clamp(min=0).clamp(max=count - 1)

    def select(x: Tensor) -> Tensor:
        chosen = x.index_select(0, nearest.to(x.device))
        is_wrong = (rows != nearest).to(x.device).view(-1, *[1] * (x.dim() - 1))
        return chosen.masked_fill_(is_wrong, torch.nan) if x.is_floating_point() else chosen

    return select


def assign_rows(pool: Any, indices: Indices, other: Any) -> None:
    """Write each field of ``other`` into that of ``pool``, a named tuple, or refuse and write none.

    A convolution's inputs may go from half precision into float32, which loses nothing. The
    other fields may be rounded from float32 into a half-precision pool.
    """
    if not isinstance(other, tuple | list) or len(other) != len(pool):
        raise TypeError(
            f"linattn: other must be a {type(pool).__name__}, got {type(other).__name__}"
        )
    if (fields := getattr(other, "_fields", pool._fields)) != pool._fields:
        raise TypeError(f"linattn: other must have the fields {pool._fields}, got {fields}")
    rows = _distinct_rows(indices, min(x.size(0) for x in pool))
    for name, target, source in zip(pool._fields, pool, other, strict=True):
        _check_source(name, target, source, len(rows))
        check_writable(f"state.{name}", target)
        base = base_of(target)
        if torch.is_grad_enabled() and base.is_leaf and base.requires_grad:
            raise RuntimeError(
                f"linattn: state.{name} is updated in place, so it must not be a leaf that "
                "requires a gradient"
            )
    # Copies, since other may be a view of the pool.
    sources = [x.to(target.dtype, copy=True) for target, x in zip(pool, other, strict=True)]
    for target, source in zip(pool, sources, strict=True):
        target.index_copy_(0, rows.to(target.device), source)


def _check_source(name: str, target: Tensor, source: Any, rows: int) -> None:
    if not isinstance(source, Tensor):
        raise TypeError(f"linattn: other.{name} must be a tensor, got {type(source).__name__}")
    shape = [rows, *target.shape[1:]]
    if list(source.shape) != shape:
        raise ValueError(f"linattn: other.{name} must have shape {shape}, got {list(source.shape)}")
    wide, narrow = (target, source) if name == "conv" else (source, target)
    if not may_store(wide.dtype, narrow.dtype):
        raise TypeError(f"linattn: other.{name} must be {target.dtype}, got {source.dtype}")
    if source.device != target.device:
        raise ValueError(f"linattn: other.{name} must be on {target.device}, got {source.device}")


def _distinct_rows(indices: Indices, count: int) -> Tensor:
    """Int64 ``[n]``. Checking indices that are on a GPU waits for it."""
    rows, seen = _as_tensor(indices, count).long(), set()
    numbers = [] if rows.is_meta else rows.tolist()
    _check_range(numbers, count)
    for row in numbers:
        if row in seen:
            raise ValueError(f"linattn: indices must not repeat, got {row} twice")
        seen.add(row)
    return rows


def _check_range(rows: list[int], count: int) -> None:
    """A negative index does not count from the end: as a slot, it stands for no row."""
    for row in rows:
        if not 0 <= row < count:
            raise ValueError(f"linattn: indices must be rows of a state with {count}, got {row}")


def _as_tensor(indices: Indices, count: int) -> Tensor:
    """Int32 or int64 ``[n]``, for a state of ``count`` rows."""
    if isinstance(indices, slice):
        return _as_tensor(range(count)[indices], count)
    if not isinstance(indices, Tensor):
        is_many = isinstance(indices, Iterable) and getattr(indices, "ndim", 1) > 0
        rows: Any = indices if is_many else [indices]
        numbers = [_row_number(row) for row in rows]
        _check_range(numbers, sys.maxsize if is_tracing() else count)  # a traced size is a tensor
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"linattn: indices must be int32 or int64, got {indices.dtype}{_USE_NONZERO}"
        )
    if indices.dim() > 1:
        raise ValueError(
            f"linattn: indices must have one dimension, got shape {list(indices.shape)}"
        )
    return indices.reshape(-1)


def _row_number(index: Any) -> int:
    """Refuses what a cast to int64 would turn into another row: a bool, or a fraction."""
    is_scalar = hasattr(index, "item") and math.prod(index.shape) == 1  # of NumPy or torch
    number = index.item() if is_scalar else index
    if isinstance(number, bool) or not isinstance(number, (int, float)) or number % 1 != 0:
        hint = _USE_NONZERO if isinstance(number, bool) else ""
        raise TypeError(f"linattn: indices must be integers, got {number!r}{hint}")
    return int(number)
