"""Other strides for the same values, and expanded tensors."""

import math


def reordered(*order):
    """Stores the first axes in this order. A tensor with fewer axes stays as it is."""

    def layout(x):
        if x.dim() < len(order):
            return x
        axes = range(len(order))
        return x.movedim(order, (*axes,)).contiguous().movedim((*axes,), order)

    return layout


def amid_nans(x, before, after):
    """A view of a buffer with so many NaNs before and after it on each axis."""
    ends = list(zip(x.shape, before, after, strict=True))
    buffer = x.new_full([sum(sizes) for sizes in ends], math.nan)
    return buffer[tuple(slice(start, start + size) for size, start, _ in ends)].copy_(x)


def inside_nans(before, after):
    def layout(x):
        return amid_nans(x, [before] * x.dim(), [after] * x.dim())

    layout.__name__ = f"offset-{before}"
    return layout


def in_odd_rows(x):
    """Among NaNs, with an odd offset, and odd strides if the last size is even."""
    return amid_nans(x, [0] * (x.dim() - 1) + [3], [1] * (x.dim() - 1) + [4])


LAYOUTS = {
    "token-major": reordered(0, 2, 1),
    "time-first": reordered(2, 0, 1),
    "channel-major": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "reversed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every-other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "offset-1": inside_nans(1, 3),
    "offset-4": inside_nans(4, 0),
    "expanded-batch": lambda x: x[:1].expand_as(x),
    "expanded-heads": lambda x: x[:, :1].expand_as(x) if x.dim() > 1 else x,
}
