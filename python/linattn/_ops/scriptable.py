"""What TorchScript compiles in place of the public calls, whose keyword-only defaults and callable
feature maps it refuses."""

import torch
from torch import Tensor

from linattn._ops.states import State


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    feature_map: str = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
) -> Tensor:
    return torch.ops.linattn.linear_attention(
        query,
        key,
        value,
        is_causal,
        feature_map,
        normalize,
        eps,
        scale,
        key_padding_mask,
        cu_seqlens,
        log_decay,
        beta,
    )


def linear_attention_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: State | None = None,
    feature_map: str = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
) -> tuple[Tensor, State]:
    kv: Tensor | None = None
    z: Tensor | None = None
    if state is not None:
        kv, z = state
    out, new_kv, new_z = torch.ops.linattn.linear_attention_with_state(
        query,
        key,
        value,
        kv,
        z,
        feature_map,
        normalize,
        eps,
        scale,
        key_padding_mask,
        cu_seqlens,
        log_decay,
        beta,
    )
    return out, State(new_kv, new_z)


def decode_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: tuple[Tensor, Tensor],
    feature_map: str = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    read_slots: Tensor | None = None,
    snapshot_at: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
    accepted: Tensor | None = None,
    dry_run: bool = False,
) -> Tensor:
    kv, z = state
    return torch.ops.linattn.decode_step(
        query,
        key,
        value,
        kv,
        z,
        feature_map,
        normalize,
        eps,
        scale,
        key_padding_mask,
        log_decay,
        beta,
        slots,
        cu_seqlens=cu_seqlens,
        read_slots=read_slots,
        snapshot_at=snapshot_at,
        snapshot_slots=snapshot_slots,
        accepted=accepted,
        dry_run=dry_run,
    )


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    return torch.ops.linattn.causal_conv1d(
        x, weight, bias, activation, key_padding_mask, cu_seqlens
    )


def causal_conv1d_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    activation: str | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return torch.ops.linattn.causal_conv1d_with_state(
        x, weight, bias, state, activation, key_padding_mask, cu_seqlens
    )


def causal_conv1d_step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    activation: str | None = None,
    key_padding_mask: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    read_slots: Tensor | None = None,
    snapshot_at: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
    accepted: Tensor | None = None,
    dry_run: bool = False,
) -> Tensor:
    return torch.ops.linattn.causal_conv1d_step(
        x,
        weight,
        bias,
        state,
        activation,
        key_padding_mask,
        slots,
        cu_seqlens=cu_seqlens,
        read_slots=read_slots,
        snapshot_at=snapshot_at,
        snapshot_slots=snapshot_slots,
        accepted=accepted,
        dry_run=dry_run,
    )
