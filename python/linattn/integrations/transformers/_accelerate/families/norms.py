"""RMS norms on ``gated_rms_norm``: the gated ones that end the Mamba-2, gated-delta and KDA layers,
and for inference on the CPU the models' plain ones."""

from typing import Any

import torch
from torch import Tensor

from linattn._core.torch_private import member
from linattn._ops.linear import is_dense
from linattn._ops.norm import gated_rms_norm

from ..family import Family

ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}  # their names, and ours
_NARROW = (torch.float32, torch.bfloat16, torch.float16)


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


def plain_norm(norm: Any, hidden_states: Tensor) -> Tensor | None:
    weight = member(norm, "weight")
    if not _is_plain(norm, hidden_states, weight) or hidden_states.dtype not in (
        weight.dtype,
        torch.float32,
    ):
        return None  # the models differ in the dtype of that result
    return gated_rms_norm(hidden_states, None, weight, eps=norm.variance_epsilon)


def centred_norm(norm: Any, x: Tensor) -> Tensor | None:
    """The weight is stored less one."""
    weight, group_size = member(norm, "weight"), vars(norm).get("group_size")
    if not _is_plain(norm, x, weight):
        return None
    return gated_rms_norm(x, None, weight.float() + 1, eps=norm.eps, group_size=group_size)


def _is_plain(norm: Any, x: Tensor, weight: Tensor) -> bool:
    """Whether both are ordinary CPU tensors that fit, and not float64, which the models round.

    In training, checkpointing repeats a call without gradients with them, and must get its values.
    """
    return (
        not norm.training
        and is_dense(x)
        and is_dense(weight)
        and x.shape[-1:] == weight.shape
        and x.dtype in _NARROW
        and weight.dtype in _NARROW
    )


_PLAIN_MODELS = {
    plain_norm: (
        *("Mamba", "FalconMamba", "Jamba", "Zamba", "Mamba2", "Bamba", "FalconH1", "NemotronH"),
        *("GraniteMoeHybrid", "Zamba2", "OlmoHybrid", "LaraMini", "KimiLinear", "BailingHybrid"),
        *("Glm5NextText", "MiniMax"),
    ),
    centred_norm: (
        *("Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "Qwen4Text", "Qwen4MoeText", "Qwen4ExpText"),
        "RecurrentGemma",
    ),
}
_MODELS = {
    mamba2_norm: ("Mamba2", "Bamba", "GraniteMoeHybrid", "NemotronH", "Zamba2"),
    falcon_norm: ("FalconH1",),
    delta_norm: (
        *("Qwen3Next", "Qwen3_5", "Qwen3_5Moe", "Qwen4Text", "Qwen4MoeText", "Qwen4ExpText"),
        *("OlmoHybrid", "LaraMini", "KimiLinear", "BailingHybrid", "Glm5NextText"),
    ),
}
FAMILY = Family(
    norms={f"{name}RMSNormGated": forward for forward, names in _MODELS.items() for name in names},
    shortcuts={f"{name}RMSNorm": norm for norm, names in _PLAIN_MODELS.items() for name in names},
)
