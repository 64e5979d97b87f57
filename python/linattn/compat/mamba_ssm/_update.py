"""The decode step that Mamba-1 and Mamba-2 share."""

from typing import Any

from torch import Tensor

from linattn import models
from linattn._core.checks import check_given, check_shape
from linattn._core.dtypes import cast, common_dtype, state_dtype
from linattn._core.in_place import may_step
from linattn.compat._checks import check_dims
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
    stored, batch = tuple(state.shape)[1:], x.size(0)
    check_shape((batch, *stored[:-1]), x=x, dt=dt)
    check_shape(stored, A=A)
    check_shape(B.shape, C=C)
    check_given((batch, *stored[:-1]), z=z)
    check_given(stored[:-1], D=D, dt_bias=dt_bias)
    check_slots("state_batch_indices", state_batch_indices, batch, state)
    dtype = state_dtype(common_dtype(x, B, C))
    can_step = may_step(state, dtype, True, x, dt, A, B, C, D, z, dt_bias)
    groups = (B.size(0), 1, B.size(1) if B.dim() == 3 else 1, B.size(-1))
    B, C = B.view(*groups), C.view(*groups)
    like, has_heads = x, len(stored) == 3
    if has_heads and (groups[2] == 0 or stored[0] % groups[2]):
        raise ValueError(f"linattn: B's groups must divide the {stored[0]} heads, got {groups[2]}")

    scan: Any
    step: Any
    shape = stored
    if has_heads and _is_per_head(A, 1) and _is_per_head(dt, 2) and _is_per_head(dt_bias, 1):
        # Mamba-2 expands a number per head, and its scan needs one exp for them all.
        scan, step = models.ssd, models.ssd_step
        dt, A, dt_bias = dt[..., 0], A[:, 0, 0], None if dt_bias is None else dt_bias[:, 0]
        if can_step and D is not None and _is_per_head(D, 1):
            D = D[:, 0]  # the operator would copy an expanded one
    else:
        scan, step = models.selective_scan, models.selective_scan_step
        if has_heads:
            A, x, dt = A.flatten(0, 1), x.flatten(1), dt.flatten(1)
            z = None if z is None else z.flatten(1)
            D, dt_bias = (None if y is None else y.flatten() for y in (D, dt_bias))
            shape = tuple(A.shape)
            if state.stride(1) != state.size(2) * state.stride(2):
                can_step = False  # its heads and channels are not one dimension of any view
    tokens = (x.unsqueeze(1), dt.unsqueeze(1), A, B, C)
    options: dict[str, Any] = {
        "D": D,
        "z": None if z is None else z.unsqueeze(1),
        "dt_bias": dt_bias,
        "dt_softplus": dt_softplus,
        "dt_limit": NO_LIMIT,
    }

    def run(rows: Tensor) -> tuple[Tensor, Tensor]:
        start = rows.reshape(rows.size(0), *shape)
        y, final = scan(*tokens, initial_states=start, return_final_states=True, **options)
        return y, final.reshape(rows.shape)

    if can_step:
        rows = state if shape is stored else state.view(state.size(0), *shape)
        y = step(*tokens, rows, slots=state_batch_indices, **options)
    else:
        y = update_rows(state, state_batch_indices, run)
    return cast(y.reshape(batch, *stored[:-1]), like.dtype)


def _is_per_head(x: Tensor | None, first: int) -> bool:
    """Whether x has one value along its dimensions from ``first`` on."""
    if x is None or sum(x.stride()[first:]) == 0:
        return True
    return all(x.stride(dim) == 0 or x.size(dim) == 1 for dim in range(first, x.dim()))
