"""The RMS norms and the L2 norm of ``fla.modules``, on :func:`linattn.gated_rms_norm`.

Each normalises the last dimension, in float32 at least, and its output has x's dtype.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from linattn._core.checks import check_floating, check_given, describe
from linattn._core.dtypes import autocast_dtype, cast, state_dtype, widen
from linattn._core.kinds import check_tensors
from linattn._ops.norm import apply_gate, gated_rms_norm

# The output, or with `prenorm` the output and the norm's input.
Normed = Tensor | tuple[Tensor, Tensor]


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Normed:
    """``rms(x + residual)·weight + bias``.

    With ``prenorm`` it also returns ``x + residual``. That has the residual's dtype. Without a
    residual it has x's, or float32 with ``residual_in_fp32``.
    """
    total = _plus_residual(x, residual)
    y = cast(_norm(total, None, weight, bias, eps), x.dtype)
    return (y, _next_residual(total, residual, residual_in_fp32)) if prenorm else y


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Normed:
    """:func:`rms_norm` times ``activation(g)``, which is ``"swish"``, ``"silu"`` or ``"sigmoid"``.

    g has a row for each of x's, in any shape.
    """
    total = _plus_residual(x, residual)
    check_tensors(g=g)
    if g.shape != x.shape:
        if g.shape[-1:] != x.shape[-1:] or g.numel() != x.numel():
            raise ValueError(f"linattn: g must have x's shape {list(x.shape)}, got {describe(g)}")
        g = g.reshape(x.shape)
    y = cast(_norm(total, g, weight, bias, eps, gate_activation(activation)), x.dtype)
    return (y, _next_residual(total, residual, residual_in_fp32)) if prenorm else y


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """Mamba-2's norm, over groups of channels: ``(rms(x)·weight + bias)·silu(z)``, or without
    ``norm_before_gate``, ``rms(x·silu(z))·weight + bias``."""
    check_tensors(x=x)
    return cast(_norm(x, z, weight, bias, eps, "silu", group_size, not norm_before_gate), x.dtype)


def rms_norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Normed:
    """:func:`rms_norm`, and then a linear layer."""
    normed = rms_norm(x, norm_weight, norm_bias, residual, eps, prenorm, residual_in_fp32)
    return _projected(normed, linear_weight, linear_bias)


def rms_norm_swish_gate_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Normed:
    """:func:`rms_norm_gated`, and then a linear layer."""
    options = (residual, prenorm, residual_in_fp32, eps)
    normed = rms_norm_gated(x, g, norm_weight, norm_bias, "swish", *options)
    return _projected(normed, linear_weight, linear_bias)


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """``x / sqrt(sum(x²) + eps)``, in ``output_dtype`` if that is given."""
    check_tensors(x=x)
    check_floating(x=x)
    dtype = output_dtype or x.dtype
    x, size = cast(x, torch.promote_types(x.dtype, dtype)), max((1, *x.shape[-1:]))
    weight = x.new_full(x.shape[-1:], size**-0.5, dtype=state_dtype(x.dtype))
    return cast(gated_rms_norm(x, None, weight, eps=eps / size), dtype)


def gate_activation(name: str) -> str:
    """The operator's name for a gate's activation."""
    if name not in ("swish", "silu", "sigmoid"):
        raise ValueError(f"linattn: activation must be 'swish', 'silu' or 'sigmoid', got {name!r}")
    return "silu" if name == "swish" else name


def _norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str = "silu",
    group_size: int | None = None,
    gate_first: bool = False,
) -> Tensor:
    """The operator with a bias, which comes before a gate that is last. With a bias the result is
    left in float32 at least."""
    if bias is None:
        return gated_rms_norm(
            x,
            gate,
            weight,
            eps=eps,
            group_size=group_size,
            activation=activation,
            gate_first=gate_first,
        )
    check_floating(x=x)
    check_given(x.shape[-1:], bias=bias)
    check_given(x.shape, gate=gate)
    first, last = (gate, None) if gate_first else (None, gate)
    y = _norm(widen(x), first, weight, None, eps, activation, group_size, gate_first) + bias
    return y if last is None else apply_gate(y, last, activation)


def _plus_residual(x: Tensor, residual: Tensor | None) -> Tensor:
    """The norm's input, which is not rounded to half precision."""
    check_tensors(x=x)
    if residual is None:
        return x
    check_floating(x=x)
    check_given(x.shape, residual=residual)
    return widen(x) + residual


def _next_residual(total: Tensor, residual: Tensor | None, in_float32: bool) -> Tensor:
    if residual is not None:
        return cast(total, residual.dtype)
    return widen(total) if in_float32 else total


def _projected(normed: Normed, weight: Tensor, bias: Tensor | None) -> Normed:
    """The linear layer runs in its input's dtype, or in autocast's."""
    y = normed[0] if isinstance(normed, tuple) else normed
    dtype = autocast_dtype(y)
    y = linear(y, cast(weight, dtype), None if bias is None else cast(bias, dtype))
    return (y, normed[1]) if isinstance(normed, tuple) else y
