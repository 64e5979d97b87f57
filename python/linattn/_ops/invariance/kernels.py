"""A product and pointwise functions whose rows do not depend on each other, as private operators.

Being operators, they stay as they are under ``torch.compile``. They have no gradients.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

# cuBLAS picks its kernel, and so the order of a sum, by the shape. Each product has this many rows.
_ROWS = 64
# On the CPU, torch rounds the elements after a thread's last whole vector by other code. It keeps a
# piece of this size on one thread, and a multiple of _VECTORS leaves no such elements.
_PIECE, _VECTORS = 1 << 14, 256

POINTWISE: dict[str, Callable[..., Tensor]] = {
    "cos": torch.cos,
    "elu": functional.elu,
    "exp": torch.exp,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "log": torch.log,
    "rsqrt": torch.rsqrt,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "sin": torch.sin,
    "softplus": functional.softplus,
    "tanh": torch.tanh,
}


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cpu and x.dtype != torch.float64:
        return torch.ops.linattn._streamed_linear.default(x, weight.contiguous(), bias)
    rows = x.reshape(-1, x.size(-1))
    if x.is_cpu:  # where BLAS would divide a product among the threads
        out = torch.stack([(weight * row).sum(1) for row in rows.contiguous()])
        out = out if bias is None else out + bias
    else:
        out = in_pieces(lambda y: functional.linear(y, weight, bias), rows, _ROWS, _ROWS)
    return out.view(*x.shape[:-1], weight.size(0))


def _pointwise(x: Tensor, name: str, options: list[float]) -> Tensor:
    flat = in_pieces(lambda y: POINTWISE[name](y, *options), x.reshape(-1), _PIECE, _VECTORS)
    return flat.view(x.shape)


def in_pieces(function: Callable[[Tensor], Tensor], x: Tensor, size: int, unit: int) -> Tensor:
    """``function`` of x's rows, called on aligned, contiguous pieces of ``size`` of them. The last
    piece is padded to a multiple of ``unit``."""
    count = x.size(0)
    padded = x.new_empty(count + -count % unit, *x.shape[1:])
    padded[:count] = x
    padded[count:].zero_()
    results = [function(piece) for piece in padded.split(size)]
    return (results[0] if len(results) == 1 else torch.cat(results))[:count]


_library = torch.library.Library("linattn", "FRAGMENT")
_library.define("_invariant_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.define("_invariant_pointwise(Tensor x, str name, float[] options) -> Tensor")
_library.impl("_invariant_linear", _linear, "CompositeExplicitAutograd")
_library.impl("_invariant_pointwise", _pointwise, "CompositeExplicitAutograd")
_library.impl("_invariant_linear", lambda x, w, _: x.new_empty(*x.shape[:-1], w.size(0)), "Meta")
_library.impl("_invariant_pointwise", lambda x, *_: x.new_empty(x.shape), "Meta")

invariant_linear = torch.ops.linattn._invariant_linear.default
invariant_pointwise = torch.ops.linattn._invariant_pointwise.default
