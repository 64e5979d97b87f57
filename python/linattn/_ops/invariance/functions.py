"""What ``batch_invariant()`` runs in place of torch's functions.

Each takes the arguments of the function that it replaces, and returns None for a call that it does
not cover. Additions, products and quotients of single numbers round alike everywhere, so they need
no replacement.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from linattn._core.dtypes import autocast_dtype, cast, widen
from linattn._core.in_place import needs_gradient
from linattn._core.torch_private import has_forward_ad, transforms_are_active
from linattn._ops.invariance.kernels import POINTWISE, invariant_linear, invariant_pointwise
from linattn._ops.norm import gated_rms_norm

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not _are_plain(input, weight, bias) or weight.dim() != 2:
        return None
    if input.size(-1) != weight.size(1) or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    operands = [x if x is None else cast(x, autocast_dtype(x)) for x in (input, weight, bias)]
    if len({x.dtype for x in operands if x is not None}) > 1:
        return None
    out = invariant_linear(*[x if x is None else x.detach() for x in operands])
    return _with_gradients(out, functional.linear, *operands)


def _matmul(input: Tensor, other: Tensor) -> Tensor | None:
    """Covers a product with one matrix, and ``[B, H, T, K] @ [H, K, F]``, as in a feature map."""
    if not _are_plain(input, other):
        return None
    if other.dim() == 2:
        return _linear(input, other.mT)
    if (input.dim(), other.dim()) != (4, 3) or input.size(1) != other.size(0):
        return None
    heads: list[Any] = [_linear(input[:, h], other[h].mT) for h in range(other.size(0))]
    return None if heads[0] is None else torch.stack(heads, 1)


def _pointwise(name: str, input: Tensor, *options: float, inplace: bool = False) -> Tensor | None:
    """A GPU runs the same code for every element."""
    if not (_are_plain(input) and input.is_cpu):
        return None
    out = invariant_pointwise(input.detach(), name, [float(x) for x in options])
    x = input.clone() if inplace and needs_gradient(input) else input  # autograd may save it
    out = _with_gradients(out, POINTWISE[name], x, *options)
    if inplace:
        return input.copy_(out)
    return out if input.is_contiguous() else torch.empty_like(input).copy_(out)  # torch's strides


def _gelu(input: Tensor, approximate: str = "none") -> Tensor | None:
    name = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return None if name is None else _pointwise(name, input)


def _elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor | None:
    return _pointwise("elu", input, alpha, inplace=inplace)


def _softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor | None:
    return _pointwise("softplus", input, beta, threshold)


def _reduce(is_mean: bool, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    if not (_are_plain(input) and _is_last(input, dim)):
        return None
    dtype = torch.float32 if not is_mean and _may_widen(input) else input.dtype
    total = _sum_rows(widen(input))
    out = cast(total / input.size(-1) if is_mean else total, dtype)
    return out if keepdim else out.squeeze(-1)


def _softmax(
    is_log: bool, input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3
) -> Tensor | None:
    if not (_are_plain(input) and _is_last(input, dim)) or dtype not in (None, *_DTYPES):
        return None
    dtype = dtype or (torch.float32 if _may_widen(input) else input.dtype)
    x = widen(cast(input, dtype))
    x = x - x.detach().amax(-1, keepdim=True)
    weights = _apply("exp", x)
    total = _sum_rows(weights)
    return cast(x - _apply("log", total) if is_log else weights / total, dtype)


def _norm(
    is_centred: bool,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
) -> Tensor | None:
    shape = tuple(input.shape[-1:])
    if not _are_plain(input, weight, bias) or tuple(normalized_shape) != shape:
        return None
    if any(x is not None and tuple(x.shape) != shape for x in (weight, bias)):
        return None
    x = widen(input)
    if is_centred:
        x = x - _sum_rows(x) / shape[0]
    out = gated_rms_norm(x, None, weight, eps=torch.finfo(x.dtype).eps if eps is None else eps)
    out = out if bias is None else out + bias
    return cast(out, torch.float32 if is_centred and _may_widen(input) else input.dtype)


def _sum_rows(x: Tensor) -> Tensor:
    """The sum over the last dimension, kept. It adds halves, so the order is the same anywhere."""
    while (size := x.size(-1)) > 1:
        x = functional.pad(x, (0, 1)) if size % 2 else x
        x = x[..., : (size + 1) // 2] + x[..., (size + 1) // 2 :]
    return x.clone()


def _apply(name: str, x: Tensor) -> Tensor:
    out = _pointwise(name, x)
    return POINTWISE[name](x) if out is None else out


def _with_gradients(out: Tensor, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """``out`` with the derivatives of torch's ``function``, by subtracting a zero that has them."""
    if not (needs_gradient(*arguments) or transforms_are_active() or has_forward_ad()):
        return out
    own = function(*arguments)
    return out - (own.detach() - own).nan_to_num()


def _are_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether all are dense floating tensors with dimensions and elements, on one device."""
    return all(
        type(x) in (Tensor, nn.Parameter)
        and x.dtype in _DTYPES
        and x.layout == torch.strided
        and not x.is_nested
        and (x.is_cpu or x.is_cuda)
        and x.device == first.device
        and x.dim() > 0
        and x.numel() > 0
        for x in (first, *[y for y in others if y is not None])
    )


def _is_last(x: Tensor, dim: Any) -> bool:
    dims = list(dim) if isinstance(dim, (list, tuple)) else [dim]
    return dims in ([-1], [x.dim() - 1])


def _may_widen(x: Tensor) -> bool:
    """Whether autocast gives a float32 sum, softmax or layer norm of x, as it does on a GPU."""
    return x.is_cuda and x.element_size() == 2 and torch.is_autocast_enabled("cuda")


def _replacements() -> dict[Any, Callable[..., Tensor | None]]:
    by_name: dict[str, Callable[..., Tensor | None]] = {
        name: partial(_pointwise, name)
        for name in ("cos", "exp", "log", "rsqrt", "sigmoid", "sin", "tanh")
    }
    by_name |= {"sum": partial(_reduce, False), "mean": partial(_reduce, True), "matmul": _matmul}
    by_name |= {"softmax": partial(_softmax, False), "log_softmax": partial(_softmax, True)}
    return {getattr(owner, name): x for name, x in by_name.items() for owner in (torch, Tensor)} | {
        Tensor.__matmul__: _matmul,
        Tensor.exp_: partial(_pointwise, "exp", inplace=True),
        functional.elu: _elu,
        functional.gelu: _gelu,
        functional.layer_norm: partial(_norm, True),
        functional.linear: _linear,
        functional.log_softmax: by_name["log_softmax"],
        functional.rms_norm: partial(_norm, False),
        functional.silu: partial(_pointwise, "silu"),
        functional.softmax: by_name["softmax"],
        functional.softplus: _softplus,
    }


#: By torch's function: its replacement, and the keywords which that takes.
REPLACEMENTS = {
    function: (x, frozenset(inspect.signature(x).parameters))
    for function, x in _replacements().items()
}
