"""The gated RMS norm that ends a Gated DeltaNet or Mamba-2 block."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from linattn._core.checks import check_counts
from linattn._core.dtypes import cast
from linattn._core.in_place import may_reuse_temporaries
from linattn._core.kinds import reword

_norm = torch.ops.linattn.gated_rms_norm.default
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
        A contiguous tensor like x and in its dtype, also under autocast.
    """
    if not isinstance(eps, (int, float)):  # torch would take a tensor, and drop its gradient
        raise TypeError(f"linattn: eps must be a float, got {type(eps).__name__}")
    try:
        return _norm(x, gate, weight, eps, group_size, activation, gate_first)
    except RuntimeError as error:
        reword(error)


def apply_gate(x: Tensor, gate: Tensor, activation: str) -> Tensor:
    """``x·activation(gate)``, in the dtype that holds both."""
    factor = _ACTIVATIONS[activation](cast(gate, torch.promote_types(x.dtype, gate.dtype)))
    return factor.mul_(x) if may_reuse_temporaries() else factor * x


def check_norm_options(size: int, eps: float, group_size: int | None, activation: str) -> None:
    """What the operator would refuse, for a module to refuse when it is built."""
    if activation not in _ACTIVATIONS:
        raise ValueError(f"linattn: activation must be 'silu' or 'sigmoid', got {activation!r}")
    if not eps >= 0:
        raise ValueError(f"linattn: eps must not be negative, got {eps}")
    if group_size is not None:
        check_counts(group_size=group_size)
        if size % group_size != 0:
            raise ValueError(f"linattn: group_size must divide {size} channels, got {group_size}")
