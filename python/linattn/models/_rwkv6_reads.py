"""Causal linear attention without a normaliser, on ``[B, T, heads, ...]`` tensors of any floating
dtypes. All named recurrences but RWKV-7, Mamba-2 and the diagonal scans come down to it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from linattn._core.checks import check_floating, check_state
from linattn._core.dtypes import autocast_dtype, common_dtype, state_dtype
from linattn._core.padding import ignored_tokens, zeroed, zeroed_in_backward
from linattn._ops.attention import decode_step, linear_attention, linear_attention_with_state

Result = tuple[Tensor, Tensor | None]


def gate_softplus(x: Tensor) -> Tensor:
    """softplus, for what becomes a gate. Its gradient comes back transposed, and torch.compile
    mispredicts the strides that softplus's backward then gives, unless the tensor is flat."""
    return softplus(x.flatten()).view(x.shape) if torch.compiler.is_compiling() else softplus(x)


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not q.dtype == k.dtype == v.dtype:
        check_floating(q=q, k=k, v=v)
        dtype = common_dtype(q, k, v)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _gates(name: str, gates: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Heads first, and in a dtype that the operator takes beside tokens of ``dtype``."""
    if gates is None:
        return None
    if not isinstance(gates, Tensor):
        raise TypeError(f"linattn: {name} must be a tensor or None, got {type(gates).__name__}")
    if gates.dtype != dtype:
        check_floating(**{name: gates})
        gates = gates.to(state_dtype(dtype))
    return gates if gates.dim() < 3 else gates.transpose(1, 2)


def _output(out: Tensor, value: Tensor, v: Tensor) -> Tensor:
    """``value`` is what the operator was given for the caller's ``v``."""
    return (out if value.dtype == v.dtype else out.to(autocast_dtype(v))).transpose(1, 2)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    state: Tensor | None,
    returns_state: bool,
    *,
    scale: float | None,
    key_padding_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    beta: Tensor | None = None,
    feature_map: str = "identity",
    masked_queries_read: bool = False,
) -> Result:
    """A masked token's output is 0, unless its query is to read the state as the operator's do."""
    if state is not None:
        check_state("initial_state", state)
    ignored = None if masked_queries_read else ignored_tokens(v, key_padding_mask, None)
    query, key, value = _heads_first(zeroed(q, ignored), k, v)
    options: dict[str, Any] = {
        "feature_map": feature_map,
        "normalize": False,
        "scale": scale,
        "key_padding_mask": key_padding_mask,
        "cu_seqlens": cu_seqlens,
        "log_decay": _gates("g", g, value.dtype),
        "beta": _gates("beta", beta, value.dtype),
    }
    if state is None and not returns_state:
        out = linear_attention(query, key, value, is_causal=True, **options)
        return zeroed_in_backward(_output(out, value, v), ignored), None
    kv = None if state is None else state.to(state_dtype(value.dtype))
    start = None if kv is None else (kv, kv.new_zeros(*kv.shape[:2], 0))
    out, final = linear_attention_with_state(query, key, value, start, **options)
    return zeroed_in_backward(_output(out, value, v), ignored), final.kv if returns_state else None


def attend_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    state: Tensor,
    *,
    scale: float | None,
    key_padding_mask: Tensor | None,
    slots: Tensor | None,
    beta: Tensor | None = None,
    feature_map: str = "identity",
    masked_queries_read: bool = False,
) -> Tensor:
    """:func:`attend` for one token. It updates ``state`` itself, so it cannot convert it."""
    check_state("state", state)
    query, key, value = _heads_first(q, k, v)
    out = decode_step(
        query,
        key,
        value,
        (state, state.new_empty(state.size(0), state.size(1), 0)),
        feature_map=feature_map,
        normalize=False,
        scale=scale,
        key_padding_mask=key_padding_mask,
        log_decay=_gates("g", g, value.dtype),
        beta=_gates("beta", beta, value.dtype),
        slots=slots,
    )
    out = _output(out, value, v)
    return out if masked_queries_read else zeroed(out, key_padding_mask)
