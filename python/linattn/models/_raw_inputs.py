"""What the ``*_in_kernel`` keywords ask for, for the recurrences whose kernels cannot do it."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from linattn._core.checks import as_float, check_floating, check_operand, describe
from linattn._core.dtypes import widen

#: use_gate_in_kernel, A_log, dt_bias and lower_bound
RawDecay = tuple[bool, Tensor | None, Tensor | None, float | None]


def unit(x: Tensor) -> Tensor:
    """``use_qk_l2norm_in_kernel``, in float32 at least."""
    x = widen(x)
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def decay_gate(
    raw: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    """``use_gate_in_kernel``: the log decay, ``[..., H, K]``, from the layer's projection."""
    x, rate = widen(raw), None
    if dt_bias is not None:
        x = x + _as_shape("dt_bias", dt_bias, *x.shape[-2:])
    if A_log is not None:
        rate = widen(_as_shape("A_log", A_log, x.size(-2), 1)).exp()
    if lower_bound is not None:
        return lower_bound * (x if rate is None else rate * x).sigmoid()
    return _softplus(x) * (-1.0 if rate is None else -rate)


def log_decay(g: Tensor, raw: RawDecay, *, is_step: bool) -> Tensor:
    """The log decay that a call's g, ``[B, T, H, K or 1]``, and its keywords stand for."""
    is_raw, A_log, dt_bias, lower_bound = raw
    if is_raw:
        check_operands(g, is_step=is_step, A_log=A_log, dt_bias=dt_bias)
        return decay_gate(g, A_log, dt_bias, as_float("lower_bound", lower_bound))
    if not (A_log is None and dt_bias is None and lower_bound is None):
        raise ValueError("linattn: A_log, dt_bias and lower_bound need use_gate_in_kernel")
    return g


def check_operands(tokens: Tensor, *, is_step: bool, **operands: Tensor | None) -> None:
    """Refuse by its own name a tensor that the operator sees only after arithmetic."""
    for name, x in operands.items():
        if x is not None:
            check_operand(name, x, tokens, is_step=is_step)
            check_floating(**{name: x})


def _softplus(x: Tensor) -> Tensor:
    """A gate's gradient may come back transposed, and torch.compile mispredicts the strides that
    softplus's backward then gives, unless the tensor is flat."""
    return softplus(x.flatten()).view(x.shape) if torch.compiler.is_compiling() else softplus(x)


def _as_shape(name: str, x: Tensor, heads: int, size: int) -> Tensor:
    if not isinstance(x, Tensor) or x.numel() != heads * size:
        raise ValueError(f"linattn: {name} must have {heads * size} values, got {describe(x)}")
    return x.reshape(heads, size)
