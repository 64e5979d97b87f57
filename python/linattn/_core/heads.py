"""Repeats shared heads, or groups."""

from torch import Tensor


def repeat_each(x: Tensor, times: int, dim: int) -> Tensor:
    """``x.repeat_interleave(times, dim)``, for a ``dim`` that is not negative.

    ``torch.jit.trace`` turns a size into a tensor on the CPU, which that call refuses on a GPU.
    """
    sizes = [-1] * (x.dim() + 1)
    sizes[dim + 1] = times
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)


def per_value_head(x: Tensor, v: Tensor) -> Tensor:
    """x with each of its heads repeated, so that it has v's. Heads are dimension 2 of both."""
    return x if x.size(2) == v.size(2) else repeat_each(x, v.size(2) // x.size(2), 2)
