"""The gated RMS norm that ends a Gated DeltaNet or Mamba-2 block, composed from torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from linattn._core.checks import check_counts, check_floating, describe
from linattn._core.dtypes import cast
from linattn._core.in_place import may_reuse_temporaries

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": silu, "sigmoid": torch.sigmoid}


def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    group_size: int | None = None,
    activation: str = "silu",
    gate_first: bool = False,
) -> Tensor:
    """Compute ``rms(x)·weight·activation(gate)``, where ``rms(x) = x / sqrt(mean(x²) + eps)``.

    Args:
        x: ``[..., C]``.
        gate: like x, in any floating dtype. None is no gate.
        weight: ``[C]``, in any floating dtype. None is ones.
        eps: added to the mean square.
        group_size: how many adjacent channels share a mean, a divisor of C. None is C.
        activation: ``"silu"`` or ``"sigmoid"``.
        gate_first: compute ``rms(x·activation(gate))·weight``, as Mamba-2 does.

    Returns:
        Like x and in its dtype, also under autocast.
    """
    _check_tensors(x, gate, weight)
    size, dtype = x.size(-1), x.dtype
    check_norm_options(size, eps, group_size, activation)
    if dtype == torch.float16:  # only the result has to fit its range
        x = x.float()
    if gate is not None and gate_first:
        x = apply_gate(x, gate, activation)
    weight = None if weight is None else cast(weight, x.dtype)
    if group_size is None or group_size == size:
        x = rms_norm(x, (size,), weight, eps)
    else:
        groups = x.unflatten(-1, (size // group_size, group_size))
        x = rms_norm(groups, (group_size,), None, eps).flatten(-2)
        x = x if weight is None else x * weight
    if gate is not None and not gate_first:
        x = apply_gate(x, gate, activation)
    return cast(x, dtype)


def apply_gate(x: Tensor, gate: Tensor, activation: str) -> Tensor:
    """``x·activation(gate)``, in the dtype that holds both."""
    factor = _ACTIVATIONS[activation](cast(gate, torch.promote_types(x.dtype, gate.dtype)))
    return factor.mul_(x) if may_reuse_temporaries() else factor * x


def check_norm_options(size: int, eps: float, group_size: int | None, activation: str) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"linattn: activation must be 'silu' or 'sigmoid', got {activation!r}")
    if not isinstance(eps, (int, float)):
        raise TypeError(f"linattn: eps must be a float, got {type(eps).__name__}")
    if not eps >= 0:
        raise ValueError(f"linattn: eps must not be negative, got {eps}")
    if group_size is not None:
        check_counts(group_size=group_size)
        if size % group_size != 0:
            raise ValueError(f"linattn: group_size must divide {size} channels, got {group_size}")


def _check_tensors(x: Tensor, gate: Tensor | None, weight: Tensor | None) -> None:
    if not isinstance(x, Tensor) or x.dim() == 0:
        raise ValueError(f"linattn: x must be a tensor of shape [..., C], got {describe(x)}")
    check_floating(x=x)
    for name, given, shape in (("gate", gate, x.shape), ("weight", weight, x.shape[-1:])):
        if given is None:
            continue
        if not isinstance(given, Tensor) or given.shape != shape or given.device != x.device:
            raise ValueError(
                f"linattn: {name} must be a tensor of shape {list(shape)} on {x.device}, "
                f"got {describe(given)}"
            )
        check_floating(**{name: given})
