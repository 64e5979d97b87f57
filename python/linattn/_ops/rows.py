"""Reading and writing the rows of a state. Every field of a state has one row per sequence."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from linattn._core.in_place import check_writable
from linattn._core.torch_private import base_of

Indices = Tensor | Sequence[int]

_USE_NONZERO = "; for a mask of rows, pass mask.nonzero()[:, 0]"


def select_rows(x: Tensor, indices: Indices) -> Tensor:
    return x.index_select(0, _as_tensor(indices).to(x.device))


def assign_rows(pool: Any, indices: Indices, other: Any) -> None:
    """Write each field of ``other`` into that of ``pool``, a named tuple, or refuse and write none.

    A convolution's inputs may go from half precision into float32, which loses nothing.
    """
    if not isinstance(other, tuple | list) or len(other) != len(pool):
        raise TypeError(
            f"linattn: other must be a {type(pool).__name__}, got {type(other).__name__}"
        )
    if (fields := getattr(other, "_fields", pool._fields)) != pool._fields:
        raise TypeError(f"linattn: other must have the fields {pool._fields}, got {fields}")
    rows = _distinct_rows(indices, min(x.size(0) for x in pool))
    for name, target, source in zip(pool._fields, pool, other, strict=True):
        _check_source(name, target, source, len(rows), may_widen=name == "conv")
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


def _check_source(name: str, target: Tensor, source: Any, rows: int, *, may_widen: bool) -> None:
    if not isinstance(source, Tensor):
        raise TypeError(f"linattn: other.{name} must be a tensor, got {type(source).__name__}")
    shape = [rows, *target.shape[1:]]
    if list(source.shape) != shape:
        raise ValueError(f"linattn: other.{name} must have shape {shape}, got {list(source.shape)}")
    widens = target.dtype == torch.float32 and source.dtype in (torch.float16, torch.bfloat16)
    if source.dtype != target.dtype and not (may_widen and widens):
        raise TypeError(f"linattn: other.{name} must be {target.dtype}, got {source.dtype}")
    if source.device != target.device:
        raise ValueError(f"linattn: other.{name} must be on {target.device}, got {source.device}")


def _distinct_rows(indices: Indices, count: int) -> Tensor:
    """Int64 ``[n]``. Checking indices that are on a GPU waits for it."""
    rows = _as_tensor(indices)
    if rows.dim() > 1:
        raise ValueError(f"linattn: indices must have one dimension, got shape {list(rows.shape)}")
    rows, seen = rows.reshape(-1).long(), set()
    for row in [] if rows.is_meta else rows.tolist():
        if not 0 <= row < count:
            raise ValueError(f"linattn: indices must be rows of a state with {count}, got {row}")
        if row in seen:
            raise ValueError(f"linattn: indices must not repeat, got {row} twice")
        seen.add(row)
    return rows


def _as_tensor(indices: Indices) -> Tensor:
    if not isinstance(indices, Tensor):
        rows = indices if isinstance(indices, Iterable) else [indices]
        return torch.tensor([_row_number(row) for row in rows], dtype=torch.int64, device="cpu")
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"linattn: indices must be int32 or int64, got {indices.dtype}{_USE_NONZERO}"
        )
    return indices


def _row_number(index: Any) -> int:
    """Refuses what a cast to int64 would turn into another row: a bool, or a fraction."""
    number = index.item() if hasattr(index, "item") else index  # a NumPy or torch scalar
    if isinstance(number, bool) or number != int(number):
        raise TypeError(f"linattn: indices must be integers, got {number}{_USE_NONZERO}")
    return int(number)
