"""Repeats shared heads, or groups."""

from torch import Tensor


def repeat_each(x: Tensor, times: int, dim: int) -> Tensor:
    """``x.repeat_interleave(times, dim)``, for a ``dim`` that is not negative.

    ``torch.jit.trace`` turns a size into a tensor on the CPU, which that call refuses on a GPU.
    """
    sizes = [-1] * (x.dim() + 1)
    sizes[dim + 1] = times
    return x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)
