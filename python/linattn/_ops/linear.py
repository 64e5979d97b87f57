"""torch's ``linear``, by the fastest of three products on this CPU.

Those are torch's own, our kernel that streams the weight once for a few rows, and torch's oneDNN
operator. The choice depends on the sizes and the processor, and never on a timing. It is torch's
own wherever another is not known to be faster, and whenever anything records or rewrites the call.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from linattn._core import torch_private
from linattn._core.in_place import needs_gradient
from linattn._core.library import build_info
from linattn._core.torch_private import member

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_FEWEST_WEIGHTS = 1 << 17  # below this, choosing costs as much as a better product saves
_FEWEST_OUTPUTS = 64
_FEWEST_INPUTS = 128  # the kernel ends each dot product with a sum across a vector
_FEWEST_ONEDNN_INPUTS = 256
# In multiplications for each thread. oneDNN compiles for a millisecond when it meets a new shape.
_LARGE = 1 << 26
_DENSE = (Tensor, nn.Parameter)
_PLAIN = (nn.Linear, NonDynamicallyQuantizableLinear)
_TORCHS_FORWARD, _TORCHS_LINEAR = nn.Linear.forward, functional.linear


class Limits(NamedTuple):
    """What beats torch's own product in one dtype."""

    streamed_rows: float = 0  # our kernel does, up to this many rows
    onednn: bool = False  # oneDNN does on more, in a large product


def limits_for(dtype: torch.dtype, isa: str, is_amd: bool, in_onednn: bool) -> Limits:
    """The limits on a processor with this instruction set, if torch's BLAS is MKL.

    ``in_onednn`` says whether torch's oneDNN takes the dtype there.
    """
    if isa == "portable":
        return Limits()
    if dtype == torch.float32 and is_amd:  # MKL keeps its good kernels for Intel's processors
        return Limits(16) if isa == "avx2" else Limits(32, in_onednn)
    if dtype in (torch.bfloat16, torch.float16):  # torch calls oneDNN, or else a plain loop
        return Limits(8 if is_amd else 4) if in_onednn else Limits(math.inf)
    return Limits()


@functools.cache
def _limits(dtype: torch.dtype) -> Limits:
    if not torch.backends.mkl.is_available():
        return Limits()
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return limits_for(dtype, build_info()["cpu_isa"], is_amd, torch_private.onednn_takes(dtype))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``torch.nn.functional.linear``."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        product = _choose(x, weight, bias) if _is_eager_on_cpu(x) else functional.linear
        return product(x, weight, bias)
    return functional.linear(x, weight, bias)


def project(layer: Any, x: Tensor) -> Tensor:
    """``layer(x)``. A plain ``nn.Linear`` whose call nothing observes is run by :func:`linear`."""
    if (
        _is_eager_on_cpu(x)
        and type(layer) in _PLAIN
        and has_torchs_forward(layer)
        and "forward" not in vars(layer)
        and not torch_private.has_hooks(layer)
        and not torch_private.has_global_hooks()
    ):
        weight, bias = member(layer, "weight"), member(layer, "bias")
        return _choose(x, weight, bias)(x, weight, bias)
    return layer(x)


def is_worthwhile(layer: Any) -> bool:
    """Whether the layer is an ``nn.Linear``, and large enough to gain from :func:`linear`."""
    return type(layer) in _PLAIN and layer.in_features * layer.out_features >= _FEWEST_WEIGHTS


def has_torchs_forward(layer: nn.Module) -> bool:
    return type(layer).forward is _TORCHS_FORWARD


def is_dense(x: Tensor) -> bool:
    """Whether x is an ordinary tensor on the CPU."""
    return type(x) in _DENSE and x.is_cpu and x.layout is torch.strided and not x.is_nested


def _is_eager_on_cpu(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(x) in _DENSE
        and x.is_cpu
        and not torch_private.is_intercepted()
    )


def _choose(x: Tensor, weight: Tensor, bias: Tensor | None) -> Product:
    """The fastest product. The sizes are tested first, so that torch's own is reached soonest."""
    if type(weight) not in _DENSE or weight.numel() < _FEWEST_WEIGHTS or weight.dim() != 2:
        return functional.linear
    outputs, inputs = weight.shape
    is_wide = outputs >= _FEWEST_OUTPUTS and inputs >= _FEWEST_INPUTS
    product = _by_size(x.numel() // inputs, weight) if is_wide else None
    if product is None or not _are_ordinary(x, weight, bias):
        return functional.linear
    if not needs_gradient(x, weight, bias):
        return product
    if _is_large(x.numel() * outputs):
        return functools.partial(_Linear.apply, product)
    return functional.linear


def _are_ordinary(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether torch's ``linear`` would only multiply these: not cast, broadcast or refuse them."""
    dtype, (outputs, inputs) = weight.dtype, weight.shape
    return (
        functional.linear is _TORCHS_LINEAR
        and is_dense(x)
        and is_dense(weight)
        and (weight.is_contiguous() or weight.mT.is_contiguous())
        and x.dtype == dtype
        and x.shape[-1:] == (inputs,)
        and (bias is None or (is_dense(bias) and bias.dtype == dtype and bias.shape == (outputs,)))
        and not (torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != dtype)
    )


def _by_size(rows: int, weight: Tensor) -> Product | None:
    streamed_rows, onednn = _limits(weight.dtype)
    if 0 < rows <= streamed_rows:
        if weight.layout is not torch.strided or not weight.is_contiguous():
            return None
        product: Product = torch.ops.linattn._streamed_linear.default
    elif (
        onednn
        and _is_large(rows * weight.numel())
        and weight.size(1) >= _FEWEST_ONEDNN_INPUTS
        and torch.backends.mkldnn.enabled
    ):
        product = torch_private.onednn_linear
    else:
        return None
    # A lower precision lets torch multiply in bfloat16, which is faster on all but a few rows.
    return None if rows > 8 and weight.dtype == torch.float32 and _may_round_float32() else product


def _is_large(multiplications: int) -> bool:
    return multiplications >= _LARGE * torch.get_num_threads()


def _may_round_float32() -> bool:
    return torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")  # type: ignore[attr-defined]


class _Linear(torch.autograd.Function):
    """A product with its gradients, each of which is again a :func:`linear`."""

    @staticmethod
    def forward(
        ctx: Any, product: Product, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        _, of_x, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        return product(x, weight, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.size(-1))
        return (
            None,
            None if weight is None else linear(grad, weight.t()),
            None if x is None else linear(rows.t(), x.reshape(-1, x.size(-1)).t()),
            rows.sum(0) if ctx.needs_input_grad[3] else None,
        )
