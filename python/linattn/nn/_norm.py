"""The blocks' ``norm``, and how a block calls another module in its place."""

import inspect

import torch
from torch import Tensor, nn

from linattn._core.checks import check_counts
from linattn._core.dtypes import state_dtype
from linattn._ops.norm import check_norm_options, gated_rms_norm
from linattn.nn._options import stored_float
from linattn.nn._parameters import KeepsFloat32

_GATE_NAMES = ("gate", "g", "z")


class GatedRMSNorm(KeepsFloat32, nn.RMSNorm):
    """:func:`linattn.gated_rms_norm` with a learned ``weight``, on ``[..., channels]``.

    The options are that function's. The weight starts at 1, and stays float32 in half precision.
    """

    _float32_names = ("weight",)
    eps: float

    def __init__(
        self,
        channels: int,
        *,
        eps: float = 1e-6,
        group_size: int | None = None,
        activation: str = "silu",
        gate_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_counts(channels=channels)
        eps = stored_float("eps", eps)
        check_norm_options(channels, eps, group_size, activation)
        dtype = state_dtype(dtype or torch.get_default_dtype())
        super().__init__(channels, eps, device=device, dtype=dtype)
        self.group_size = group_size
        self.activation = activation
        self.gate_first = gate_first

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        """Normalise x, and gate it by ``gate``, which has x's shape. The output is like x."""
        return gated_rms_norm(
            x,
            gate,
            self.weight,
            eps=self.eps,
            group_size=self.group_size,
            activation=self.activation,
            gate_first=self.gate_first,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape[0]}, eps={self.eps}, group_size={self.group_size}, "
            f"activation={self.activation!r}, gate_first={self.gate_first}"
        )


def takes_gate(norm: nn.Module) -> bool:
    """Whether ``norm(x, gate)`` means what it says. An optional second argument may be something
    else, such as a residual, so it counts only under a gate's name."""
    if type(norm) is GatedRMSNorm:
        return True
    if type(norm) is nn.Identity:  # reading a signature would slow a step down
        return False
    for i, x in enumerate(inspect.signature(norm.forward).parameters.values()):
        if x.kind == x.VAR_POSITIONAL:
            return True
        if i == 1 and x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD):
            return x.default is x.empty or x.name in _GATE_NAMES
    return False
