"""The blocks of xLSTM: the recurrence, the layer around it, and the norms.

A block's state is (C, n, m), of ``[B, H, K, V]``, ``[B, H, K]`` and ``[B, H, 1]``. A block returns
its new state, and leaves the old one alone unless the backbone lets it take a step in place.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from linattn import models
from linattn._core.dtypes import cast, scan_precision, state_dtype
from linattn._core.forwards import forward_function
from linattn._core.in_place import may_reuse_temporaries
from linattn._core.limits import MAX_FEATURES
from linattn._core.torch_private import has_hooks, member
from linattn._ops.norm import gated_rms_norm

from ...layer_call import copy_for_backward, layer_call
from ...submodules import plain

State = tuple[Tensor, Tensor, Tensor]


def check_layer(layer: Any) -> None:
    """Refuse an ``xLSTMLayer`` whose heads are too wide for ``mlstm``."""
    name, size = type(layer).__name__, max(layer.qk_dim, layer.v_dim) // layer.config.num_heads
    if size > MAX_FEATURES:
        raise ValueError(f"linattn: {name}'s head size must be at most {MAX_FEATURES}, got {size}")


def check_backend(module: Any) -> None:
    """Refuse the kernels of the xlstm package that compute another recurrence."""
    if "siging" in (kernel := module.config.chunkwise_kernel):
        raise ValueError(
            f"linattn: xLSTM's chunkwise_kernel must have an exponential input gate, but "
            f"{kernel!r} has a sigmoid"
        )


def block(
    layer: Any, x: Tensor, state: State | None = None, **options: Any
) -> tuple[Tensor, State | None]:
    """``xLSTMBlock.forward``, which hands the call on to its layer."""
    is_reentrant = not torch.is_grad_enabled() and not layer_call(options).in_place
    if is_reentrant and options.get("may_overwrite"):  # no gradient would pass through the cache
        raise ValueError("linattn: gradient checkpointing with a cache needs use_reentrant=False")
    mixed, state = member(layer, "mlstm_layer")(member(layer, "norm_mlstm")(x), state, **options)
    x = x + mixed
    return x + member(layer, "ffn")(member(layer, "norm_ffn")(x)), state


def mlstm_layer(
    layer: Any, x: Tensor, state: State | None = None, **options: Any
) -> tuple[Tensor, State | None]:
    """``xLSTMLayer.forward``."""
    if x.dim() != 3:
        raise ValueError(f"linattn: x must have shape [B, T, E], got {list(x.shape)}")
    heads, (*tokens, output_gate, gates) = layer.config.num_heads, _project(layer, x)
    q, k, v = (y.unflatten(2, (heads, -1)).transpose(1, 2) for y in tokens)
    i, f = soft_cap(gates, layer.config.gate_soft_cap).transpose(1, 2).chunk(2, 1)
    out, state = member(layer, "mlstm_backend")(q, k, v, i, f, *(state or ()), **options)
    gated = _norm_and_gate(layer, out.transpose(1, 2), output_gate)
    return member(layer, "out_proj")(cast(gated, x.dtype)), state


def _project(layer: Any, x: Tensor) -> list[Tensor]:
    """q, k, v, the output gate, and the input and forget gates side by side."""
    if layer.config.weight_mode == "fused":
        sizes = (layer.qk_dim, layer.qk_dim, layer.v_dim, layer.v_dim)
        fused = member(layer, "qkv_opreact")(x).split_with_sizes(sizes, 2)
        return [*fused, member(layer, "ifgate_preact")(x)]
    names = ("q", "k", "v", "ogate_preact", "igate_preact", "fgate_preact")
    *wide, i, f = (member(layer, name)(x) for name in names)
    return [*wide, torch.cat([i, f], 2)]


def soft_cap(x: Tensor, cap: float | None, may_overwrite: bool = False) -> Tensor:
    """``cap·tanh(x / cap)``, or x if there is no cap."""
    if cap is None:
        return x
    if not may_reuse_temporaries():
        return cap * (x / cap).tanh_()
    return (x.div_(cap) if may_overwrite else x / cap).tanh_().mul_(cap)


def backend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    igate: Tensor,
    fgate: Tensor,
    c_initial: Tensor | None = None,
    n_initial: Any = None,
    m_initial: Any = None,
    *,
    may_overwrite: bool = False,
    returns_state: bool = True,
    **options: Any,
) -> tuple[Tensor, State | None]:
    """``xLSTMBackend.forward``, in every mode. Its tensors have the heads before the tokens."""
    call, eps = layer_call(options), module.config.eps
    tokens_first = (x.transpose(1, 2) for x in (query, key, value, igate, fgate))
    (q, k, v, i, f), context = scan_precision(*tokens_first)
    start = None
    if c_initial is not None and call.documents is None:
        # An untouched model's half-precision state gives way to a float32 one, which cannot drift.
        parts = (c_initial, n_initial, m_initial.squeeze(2))
        start = models.MLSTMState(*(cast(x, state_dtype(value.dtype)) for x in parts))
    with context:
        if start is not None and may_overwrite and all(call.can_step(v, x) for x in start):
            out = models.mlstm_step(q, k, v, i, f, start, eps=eps, key_padding_mask=call.padding)
            final = start
        else:
            initial: Any = None if start is None else tuple(map(copy_for_backward, start))
            recurrence = partial(
                models.mlstm, initial_state=initial, output_final_state=returns_state, eps=eps
            )
            out, final = call.run(recurrence, q, k, v, i, f)
    state = None if final is None else (final.kv, final.z, final.m.unsqueeze(2))
    return out.transpose(1, 2), state


def _norm_and_gate(layer: Any, x: Tensor, gate: Tensor) -> Tensor:
    """The norm applies the output gate too, unless a hook or a replacement would notice."""
    norm, activation = member(layer, "multihead_norm"), member(layer, "ogate_act_fn")
    is_ours = forward_function(norm) is head_norm and not has_hooks(norm)
    if is_ours and norm.bias is None and plain(activation, nn.Sigmoid) is not None:
        return norm(x, gate)
    return activation(gate) * norm(x).flatten(2)


def head_norm(norm: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """``xLSTMMultiHeadLayerNorm.forward`` of ``[B, T, H, V]``: the RMS norm of each centred head.
    ``gate`` multiplies it by a sigmoid, before any bias."""
    centred = (x - x.mean(3, keepdim=True, dtype=state_dtype(x.dtype))).flatten(2)
    weight = member(norm, "weight")
    out = gated_rms_norm(
        centred, gate, weight, eps=norm.eps, group_size=norm.head_dim, activation="sigmoid"
    )
    return _with_bias(norm, cast(out, x.dtype))


def rms_norm(norm: Any, x: Tensor) -> Tensor:
    """``xLSTMRMSNorm.forward``."""
    return _with_bias(norm, gated_rms_norm(x, None, member(norm, "weight"), eps=norm.eps))


def _with_bias(norm: Any, x: Tensor) -> Tensor:
    bias = member(norm, "bias")
    return x if bias is None else x + bias
