"""The decode step that Mamba-1 and Mamba-2 share."""

from typing import Any

from torch import Tensor

from linattn import models
from linattn._core.dtypes import common_dtype, state_dtype
from linattn._core.in_place import may_overwrite
from linattn.compat._checks import check_dims, check_given, check_shape
from linattn.compat._in_place import check_slots, update_rows
from linattn.compat.mamba_ssm._arithmetic import NO_LIMIT


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Take one token per sequence, update ``state`` in place, and return y in x's shape and dtype.

    The recurrence is that of :func:`linattn.models.selective_scan`.

    Args:
        state: ``[N, C, S]``, or with heads ``[N, H, P, S]``, in any floating dtype.
        x, dt, z: ``[B, C]`` or ``[B, H, P]``.
        A: ``[C, S]`` or ``[H, P, S]``.
        B, C: ``[B, S]`` or ``[B, G, S]``.
        D, dt_bias: ``[C]`` or ``[H, P]``.
        state_batch_indices: ``[B]``, each sequence's row. A negative one skips it, and gives 0.
    """
    check_dims("state", state, "N, C, S", "N, H, P, S")
    check_dims("x", x, "B, C" if state.dim() == 3 else "B, H, P")
    check_dims("B", B, "B, S", "B, G, S")
    check_shape((x.size(0), *state.shape[1:-1]), x=x, dt=dt)
    check_shape(state.shape[1:], A=A)
    check_shape(B.shape, C=C)
    check_given(x.shape, z=z)
    check_given(x.shape[1:], D=D, dt_bias=dt_bias)
    check_slots("state_batch_indices", state_batch_indices, x.size(0), state)
    can_step = state.dtype == state_dtype(common_dtype(x, B, C))
    can_step = can_step and may_overwrite(state, x, dt, A, B, C, D, z, dt_bias)
    like, stored = x, state.shape[1:]
    B, C = (y[:, None, None] if y.dim() == 2 else y[:, None] for y in (B, C))
    if state.dim() == 4 and (B.size(2) == 0 or x.size(1) % B.size(2)):
        raise ValueError(f"linattn: B's groups must divide the {x.size(1)} heads, got {B.size(2)}")

    scan: Any
    step: Any
    if (
        state.dim() == 4
        and _is_per_head(A, 1, 2)
        and _is_per_head(dt, 2)
        and _is_per_head(dt_bias, 1)
    ):
        # Mamba-2 expands a number per head, and its scan needs one exp for them all.
        scan, step, shape = models.ssd, models.ssd_step, stored
        dt, A, dt_bias = dt[..., 0], A[:, 0, 0], None if dt_bias is None else dt_bias[:, 0]
    else:
        scan, step, A = models.selective_scan, models.selective_scan_step, A.flatten(0, -2)
        x, dt, z = x.flatten(1), dt.flatten(1), None if z is None else z.flatten(1)
        D, dt_bias = (None if y is None else y.flatten() for y in (D, dt_bias))
        shape = A.shape
        if state.dim() == 4 and state.stride(1) != state.size(2) * state.stride(2):
            can_step = False  # its heads and channels are not one dimension of any view
    tokens = (x[:, None], dt[:, None], A, B, C)
    options: dict[str, Any] = {"D": D, "z": None if z is None else z[:, None], "dt_bias": dt_bias}
    options |= {"dt_softplus": dt_softplus, "dt_limit": NO_LIMIT}

    def run(rows: Tensor) -> tuple[Tensor, Tensor]:
        start = rows.reshape(rows.size(0), *shape)
        y, final = scan(*tokens, initial_states=start, return_final_states=True, **options)
        return y, final.reshape(rows.shape)

    if can_step:
        y = step(*tokens, state.view(state.size(0), *shape), slots=state_batch_indices, **options)
    else:
        y = update_rows(state, state_batch_indices, run)
    return y.reshape(like.shape).to(like.dtype)


def _is_per_head(x: Tensor | None, *dims: int) -> bool:
    """Whether x has one value along these dimensions."""
    return x is None or all(x.stride(dim) == 0 or x.size(dim) == 1 for dim in dims)
