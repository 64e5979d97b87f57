"""An in-place step of the window, made of a functional one: read the rows, step, write them back.

TorchScript compiles all but :func:`check_type`, and nothing here waits for a GPU.
"""

import torch
from torch import Tensor

from linattn._rows import check_writable
from linattn._state import widen
from linattn._window_state import WindowState


def _fields(state: WindowState) -> list[tuple[str, Tensor]]:
    return [
        ("state.kv", state.kv), ("state.z", state.z), ("state.key", state.key),
        ("state.value", state.value), ("state.length", state.length),
    ]  # fmt: skip


def check_type(state: object) -> None:
    if not isinstance(state, WindowState):
        raise TypeError(f"linattn: state must be a WindowState, got {type(state).__name__}")


def check_state(state: WindowState, query: Tensor) -> None:
    """What a functional step would convert or broadcast, and so could not be written back."""
    dtype = widen(query[:0]).dtype
    for name, field in _fields(state):
        is_length = name == "state.length"
        if field.dtype != (torch.int64 if is_length else dtype):
            wanted = "int64" if is_length else "float64" if dtype == torch.float64 else "float32"
            raise TypeError(f"linattn: {name} must be {wanted} for these inputs")
        if field.device != query.device:
            raise ValueError(f"linattn: {name} must be on {query.device}, got {field.device}")
        if field.dim() == 0 or field.size(0) != state.kv.size(0):
            raise ValueError(
                f"linattn: {name} must have one row per sequence, got shape {list(field.shape)} "
                f"beside state.kv's {list(state.kv.shape)}"
            )
        check_writable(name, field)


def has_row(
    x: Tensor, state: WindowState, key_padding_mask: Tensor | None, slots: Tensor
) -> Tensor:
    """Bool ``[B]``: whose slot is a row of the state.

    A step on states of one number decides, so that slots and the mask are checked as everywhere.
    It is in float64, which autocast leaves alone.
    """
    rows = state.kv.size(0)
    ones = x.new_ones([x.size(0), 1, 1, 1], dtype=torch.float64)
    out = torch.ops.linattn.decode_step(
        ones, ones, ones, ones.new_ones([rows, 1, 1, 1]), ones.new_empty([rows, 1, 0]), "identity",
        False, 0.0, 1.0, key_padding_mask, None, None, slots,
    )  # fmt: skip
    return out.flatten() != 0


def read(state: WindowState, rows: Tensor) -> WindowState:
    return WindowState(
        state.kv[rows], state.z[rows], state.key[rows], state.value[rows], state.length[rows]
    )


def write(state: WindowState, new: WindowState) -> None:
    for (_, field), (_, new_field) in zip(_fields(state), _fields(new)):  # noqa: B905
        field.copy_(new_field)


def write_rows(state: WindowState, new: WindowState, rows: Tensor, is_live: Tensor) -> None:
    """A skipped sequence has read another's row, so it repeats the write of the first live one.

    If none is live, all repeat the first sequence, which was masked and writes back what it read.
    """
    source = torch.where(
        is_live, torch.arange(rows.size(0), device=rows.device), is_live.int().argmax()
    )
    for (_, field), (_, new_field) in zip(_fields(state), _fields(new)):  # noqa: B905
        field.index_copy_(0, rows[source], new_field[source])
