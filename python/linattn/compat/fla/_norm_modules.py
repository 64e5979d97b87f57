"""The norms of ``fla.modules`` as modules. Their parameters follow every cast, as they do there."""

import torch
from torch import Tensor, nn

from linattn._core.checks import check_counts
from linattn._core.dtypes import widen
from linattn._ops.norm import check_norm_options
from linattn.compat.fla._norms import (
    Normed,
    gate_activation,
    l2norm,
    rms_norm,
    rms_norm_gated,
    rmsnorm_fn,
)

Device = torch.device | str | None


class _Norm(nn.Module):
    """Holds a norm's ``weight`` and ``bias``, ``[hidden_size]``, either of which may be None."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        has_weight: bool,
        has_bias: bool,
        eps: float,
        device: Device,
        dtype: torch.dtype | None,
        group_size: int | None = None,
    ) -> None:
        check_counts(hidden_size=hidden_size)
        check_norm_options(hidden_size, eps, group_size, "silu")
        super().__init__()
        self.hidden_size = hidden_size
        self.elementwise_affine = has_weight
        self.eps = eps
        for name, exists in (("weight", has_weight), ("bias", has_weight and has_bias)):
            values = torch.empty(hidden_size, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if exists else None)
        _Norm.reset_parameters(self)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}"


class RMSNorm(_Norm):
    """:func:`rms_norm`. With ``zero_centered_weight`` it scales by ``1 + weight``."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered_weight: bool = False,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)
        self.zero_centered_weight = zero_centered_weight
        RMSNorm.reset_parameters(self)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.zero_centered_weight and self.weight is not None:
            nn.init.zeros_(self.weight)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Normed:
        weight: Tensor | None = self.weight
        if self.zero_centered_weight and weight is not None:
            weight = widen(weight) + 1
        return rms_norm(x, weight, self.bias, residual, self.eps, prenorm, residual_in_fp32)


class FusedRMSNormGated(_Norm):
    """:func:`rms_norm_gated`."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        gate_activation(activation)  # refuses an unknown one
        super().__init__(hidden_size, elementwise_affine, False, eps, device, dtype)
        self.activation = activation

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Normed:
        options = (self.activation, residual, prenorm, residual_in_fp32, self.eps)
        return rms_norm_gated(x, g, self.weight, self.bias, *options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class FusedRMSNormSwishGate(FusedRMSNormGated):
    """:class:`FusedRMSNormGated` with its default activation."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps, "swish", device, dtype)


class RMSNormGated(_Norm):
    """:func:`rmsnorm_fn`, which here gates first by default."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, True, False, eps, device, dtype, group_size)
        self.group_size = group_size
        self.norm_before_gate = norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        options = (self.eps, self.group_size, self.norm_before_gate)
        return rmsnorm_fn(x, self.weight, self.bias, z, *options)


class L2Norm(nn.Module):
    """:func:`l2norm`."""

    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.eps = eps
        self.output_dtype = output_dtype

    def forward(self, x: Tensor) -> Tensor:
        return l2norm(x, self.eps, self.output_dtype)
