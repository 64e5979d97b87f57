"""Gated DeltaNet-2, and how RWKV-7 runs any delta rule that reads the state with one key and writes
with another."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import check_floating, check_layout, check_shape
from linattn._core.dtypes import (
    autocast_dtype,
    cast,
    common_dtype,
    state_dtype,
    without_autocast,
)
from linattn._core.heads import per_value_head
from linattn._core.padding import ignored_tokens, zeroed
from linattn._core.serving import Integers, Serving
from linattn.models._attend import Result
from linattn.models._raw_inputs import RawDecay, check_operands, log_decay, unit
from linattn.models._rwkv7 import rwkv7, rwkv7_step

_Six = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """Gated DeltaNet-2: ``S ← diag(exp g)·S``, then ``S ← S + k(w⊙v - Sᵀ(b⊙k))ᵀ``, and
    ``out = scale·qᵀS``. It runs in float32 at least.

    Args:
        q, k: ``[B, T, Hk, K]``.
        v: ``[B, T, H, V]``.
        g: the log decay, ``[B, T, H, K]``.
        b: the gate of erasing, like g.
        w: the gate of writing, like v.

    :func:`kda` describes the other arguments.

    Returns:
        The output, ``[B, T, H, V]``, and the ``[N, H, K, V]`` state or None.
    """
    dtype, out_dtype = _check(q, k, v, g, b, w, is_step=False)
    ignored = ignored_tokens(v, key_padding_mask, cu_seqlens)
    q, k, v, g, b, w = (zeroed(x, ignored) for x in (q, k, v, g, b, w))
    raw = (use_gate_in_kernel, A_log, dt_bias, lower_bound)
    with without_autocast(v):
        out, state = rwkv7(
            *_operands((q, k, v, g, b, w), use_qk_l2norm_in_kernel, raw, dtype, is_step=False),
            scale,
            initial_state,
            output_final_state,
            key_padding_mask=key_padding_mask,
            cu_seqlens=cu_seqlens,
        )
    return cast(out, out_dtype), state


def gdn2_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    state: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`gdn2` in place: it updates ``state``, ``[N, H, K, V]``."""
    dtype, out_dtype = _check(q, k, v, g, b, w, is_step=True)
    raw = (use_gate_in_kernel, A_log, dt_bias, lower_bound)
    with without_autocast(v):
        tokens = _operands((q, k, v, g, b, w), use_qk_l2norm_in_kernel, raw, dtype, is_step=True)
        out = rwkv7_step(
            *tokens, state, scale, key_padding_mask=key_padding_mask, slots=slots, **serving
        )
    return cast(out, out_dtype)


def _check(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, w: Tensor, *, is_step: bool
) -> tuple[torch.dtype, torch.dtype]:
    dtypes = check_tokens(q, k, v)
    check_shape((*v.shape[:3], k.size(3)), g=g, b=b)
    check_shape(v.shape, w=w)
    check_operands(q, is_step=is_step, q=q, k=k, v=v, g=g, b=b, w=w)
    return dtypes


def _operands(
    tokens: _Six, l2norm: bool, raw: RawDecay, dtype: torch.dtype, *, is_step: bool
) -> _Six:
    """RWKV-7's operands for those of Gated DeltaNet-2, whose key reads the decayed state."""
    q, k, v, g, b, w = tokens
    q, k, v, g = (
        cast(x, dtype) for x in (q, k, v, log_decay(cast(g, dtype), raw, is_step=is_step))
    )
    if l2norm:
        q, k = unit(q), unit(k)
    return as_rwkv7(q, k, w * v, g, g.exp() * b * per_value_head(k, v), dtype)


def check_tokens(q: Tensor, k: Tensor, v: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """Returns the dtype in which to run the recurrence, and that of its output."""
    check_layout(q=q, k=k, v=v)
    check_floating(q=q, k=k, v=v)
    check_shape((*v.shape[:2], *k.shape[2:]), k=k, q=q)
    if k.size(2) == 0 or v.size(2) % k.size(2):
        raise ValueError(f"linattn: k's heads must divide v's {v.size(2)}, got {k.size(2)}")
    return state_dtype(common_dtype(q, k, v)), autocast_dtype(v)


def as_rwkv7(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, reader: Tensor, dtype: torch.dtype
) -> _Six:
    """RWKV-7's r, k, v, w, a and b for ``S ← diag(exp g)·S + k(v - Sᵀreader)ᵀ``.

    ``dtype`` is float32 at least: rounded to half precision, k·reader could exceed 2, and a
    repeated key would then grow the state without bound.
    """
    q, k, v, a = (per_value_head(cast(x, dtype), v) for x in (q, k, v, -reader))
    return q, k, v, g.expand(k.shape), a, k
