"""Updates in place that linattn's steps cannot make: with gradients, or of a state in a dtype or
layout that they lack. They run a whole-sequence function on a copy of the rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from linattn._core.checks import check_shape, has_values
from linattn._core.in_place import check_writable
from linattn.compat._checks import check_indices


def check_slots(name: str, slots: Tensor | None, batch: int, pool: Tensor) -> None:
    """Wrong slots are refused where reading them costs no waiting. Elsewhere they give NaN."""
    if slots is None:
        if pool.size(0) != batch:
            check_shape((batch, *pool.shape[1:]), **{"the state": pool})
        return
    check_indices(name, slots, (batch,), pool.device)
    if slots.is_cpu and has_values(slots):
        rows = [row for row in slots.tolist() if row >= 0]
        if len(set(rows)) < len(rows) or max(rows, default=-1) >= pool.size(0):
            raise ValueError(
                f"linattn: {name} must be distinct rows of a state with {pool.size(0)}, got {rows}"
            )


def update_rows(
    pool: Tensor, slots: Tensor | None, run: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """Give ``run`` the rows at ``slots``, store the rows that it returns, and return its output.

    A sequence whose slot is negative is skipped, and its output is 0. If the slot is too large or
    repeated, the output is NaN, and so is a repeated slot's row.
    """
    check_writable("the state", pool)
    if slots is None:
        out, new = run(pool.clone())  # the backward pass needs the rows as they were
        pool.copy_(new)
        return out
    too_large = slots >= pool.size(0)
    used = (slots >= 0) & ~too_large
    slots = slots.where(used, 0)
    uses = slots.new_zeros(pool.size(0) + 1).index_add(0, slots, used.to(slots.dtype))
    repeated = used & (uses[slots] > 1)
    old = pool[slots] if pool.size(0) else pool.new_zeros(slots.size(0), *pool.shape[1:])
    out, new = run(old)
    if slots.size(0) and pool.size(0):
        # Leaving out the skipped sequences would wait for a GPU. So each repeats the write of the
        # first that is used, or, if none is, writes row 0 back as it was.
        new = new.to(pool.dtype).where(_per_row(used, new), old)
        new.masked_fill_(_per_row(repeated, new), torch.nan)
        index = torch.arange(slots.size(0), device=slots.device)
        source = index.where(used, used.byte().argmax())
        pool[slots[source]] = new.where(_per_row(source == index, new), new[source].detach())
    out = out.where(_per_row(used, out), 0)
    return out.masked_fill_(_per_row(too_large | repeated, out), torch.nan)


def _per_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.dim() - 1))
