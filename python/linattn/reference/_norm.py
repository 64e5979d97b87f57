"""The gated RMS norm in plain PyTorch, for :mod:`linattn.reference`."""

from torch import Tensor

from linattn._core.dtypes import widen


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
    """See :func:`linattn.gated_rms_norm`."""
    factor: Tensor | float = 1.0
    if gate is not None:
        factor = widen(gate).sigmoid() * (gate if activation == "silu" else 1.0)
    y = widen(x) * factor if gate_first else widen(x)
    groups = y.unflatten(-1, (-1, group_size or x.size(-1)))
    y = (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)
    y = y if weight is None else y * weight
    return (y if gate_first else y * factor).to(x.dtype)
