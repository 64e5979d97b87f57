"""The gated RMS norms that end the Mamba-2, gated-delta and KDA layers, on ``gated_rms_norm``."""

from typing import Any

from torch import Tensor

from linattn._ops.norm import gated_rms_norm

from ..family import Family

ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}  # their names, and ours


def mamba2_norm(norm: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    """The gate comes first, and the mean is of each group."""
    return gated_rms_norm(
        hidden_states,
        gate,
        norm.weight,
        eps=norm.variance_epsilon,
        group_size=getattr(norm, "group_size", None),
        gate_first=True,
    )


def falcon_norm(norm: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    """Falcon-H1 has either order."""
    return gated_rms_norm(
        hidden_states,
        gate,
        norm.weight,
        eps=norm.variance_epsilon,
        group_size=hidden_states.size(-1) // norm.n_groups,
        gate_first=not norm.norm_before_gate,
    )


def delta_norm(norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    """The gate comes last, and the channels are one head's."""
    activation = ACTIVATIONS[norm.activation]
    return gated_rms_norm(
        hidden_states, gate, norm.weight, eps=norm.variance_epsilon, activation=activation
    )


_MODELS = {
    mamba2_norm: ("Mamba2", "Bamba", "GraniteMoeHybrid", "NemotronH", "Zamba2"),
    falcon_norm: ("FalconH1",),
    delta_norm: (
        *("Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "Qwen4Text", "Qwen4MoeText", "Qwen4ExpText"),
        *("OlmoHybrid", "LaraMini", "KimiLinear", "BailingHybrid", "Glm5NextText"),
    ),
}
FAMILY = Family(
    norms={f"{name}RMSNormGated": forward for forward, names in _MODELS.items() for name in names}
)
