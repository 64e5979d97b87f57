"""Calls gated_attention, the operator behind RetNet, GLA, Gated DeltaNet and KDA, or
weighted_attention, that of Mamba-3 and the mLSTM, on ``[B, T, heads, ...]`` tensors of any floating
dtypes."""

from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import as_float, check_floating, check_layout, check_state
from linattn._core.dtypes import autocast_dtype, cast, common_dtype, state_dtype
from linattn._core.kinds import with_kind_errors
from linattn._core.serving import Integers, Serving, as_step

Result = tuple[Tensor, Tensor | None]
#: use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log, dt_bias, lower_bound,
#: use_beta_sigmoid_in_kernel and allow_neg_eigval, which are the operator's last arguments.
DeltaOptions = tuple[bool, bool, Tensor | None, Tensor | None, float | None, bool, bool]

_attend = with_kind_errors(torch.ops.linattn.gated_attention.default)
_attend_with_state = with_kind_errors(torch.ops.linattn.gated_attention_with_state.default)
_attend_step = as_step(torch.ops.linattn.gated_attention_step.default)
_weighted = with_kind_errors(torch.ops.linattn.weighted_attention.default)
_weighted_with_state = with_kind_errors(torch.ops.linattn.weighted_attention_with_state.default)
_weighted_step = as_step(torch.ops.linattn.weighted_attention_step.default)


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
    delta: DeltaOptions | None = None,
    weight: Tensor | None = None,
    divisor: Tensor | None = None,
    own_weight: Tensor | None = None,
    rank: int = 1,
) -> Result:
    """The output, and the final state or None. With ``delta`` it is the delta rule.

    ``weight``, ``[B, T, H]``, multiplies each token's write. It allows one of these:

    - ``divisor``, ``[B, T, heads]``, divides each output.
    - With ``own_weight`` the token itself reads its write under that weight, and no bit of its
      output depends on its ``weight``. Then ``rank`` positions may be one token, and each reads
      all of that token's writes.
    """
    tokens = _in_common_dtype(q, k, v)
    dtype = tokens[2].dtype
    operands: tuple[Tensor | None, ...]
    if weight is None:
        plain, with_state, operands = _attend, _attend_with_state, tokens
        options = _options(tokens[2], g, beta, scale, key_padding_mask, cu_seqlens, delta)
    else:
        plain, with_state = _weighted, _weighted_with_state
        operands = (*tokens, _beside("g", g, dtype), _beside("weight", weight, dtype))
        reads = _beside("divisor", divisor, dtype), _beside("own_weight", own_weight, dtype)
        options = (as_float("scale", scale), key_padding_mask, cu_seqlens, *reads, rank)
    if state is None and not returns_state:
        return _output(plain(*operands, *options), tokens[2], v), None
    if state is not None:
        check_state("initial_state", state)
        state = cast(state, state_dtype(dtype))
    out, final = with_state(*operands, state, *options)
    return _output(out, tokens[2], v), final if returns_state else None


def attend_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    state: Tensor,
    *,
    scale: float | None,
    key_padding_mask: Tensor | None,
    slots: Integers | None,
    serving: Serving | None = None,
    beta: Tensor | None = None,
    delta: DeltaOptions | None = None,
    weight: Tensor | None = None,
    divisor: Tensor | None = None,
) -> Tensor:
    """:func:`attend` in place. It updates ``state`` itself, so it cannot convert it."""
    tokens = _in_common_dtype(q, k, v)
    check_state("state", state)
    if weight is None:
        options = _options(tokens[2], g, beta, scale, key_padding_mask, slots, delta)
        out = _attend_step(*tokens, state, *options, **(serving or {}))
    else:
        gates = _beside("g", g, tokens[2].dtype), _beside("weight", weight, tokens[2].dtype)
        divisor = _beside("divisor", divisor, tokens[2].dtype)
        options = (as_float("scale", scale), key_padding_mask, slots, divisor)
        out = _weighted_step(*tokens, *gates, state, *options, **(serving or {}))
    return _output(out, tokens[2], v)


def _in_common_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_layout(q=q, k=k, v=v)
    if q.dtype == k.dtype == v.dtype:
        return q, k, v
    check_floating(q=q, k=k, v=v)
    dtype = common_dtype(q, k, v)
    return cast(q, dtype), cast(k, dtype), cast(v, dtype)


def _options(
    value: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    key_padding_mask: Tensor | None,
    offsets_or_slots: Integers | None,
    delta: DeltaOptions | None,
) -> tuple[Any, ...]:
    """The operator's arguments from g on."""
    dtype = value.dtype
    g = _beside("g", g, dtype)
    scale = as_float("scale", scale)
    if delta is None:
        return g, None, scale, key_padding_mask, offsets_or_slots
    beta = value.new_ones(value.shape[:3]) if beta is None else _beside("beta", beta, dtype)
    l2norm, raw_decay, A_log, dt_bias, lower_bound, raw_beta, doubles_beta = delta
    lower_bound = as_float("lower_bound", lower_bound)
    if A_log is not None or dt_bias is not None:
        A_log, dt_bias = _flat("A_log", A_log, dtype), _flat("dt_bias", dt_bias, dtype)
    decay = (raw_decay, A_log, dt_bias, lower_bound)
    common = (g, beta, scale, key_padding_mask, offsets_or_slots)
    return *common, bool(l2norm), *decay, raw_beta, doubles_beta


def _beside(name: str, x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A gate or a weight, in a dtype that the operator takes beside tokens of ``dtype``."""
    if x is None:
        return None
    if not isinstance(x, Tensor):
        raise TypeError(f"linattn: {name} must be a tensor or None, got {type(x).__name__}")
    if x.dtype == dtype or (x.dtype == torch.float32 and dtype != torch.float64):
        return x
    check_floating(**{name: x})
    return x.to(state_dtype(dtype))


def _flat(name: str, weight: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Models keep these weights in many shapes, such as ``[1, 1, H, 1]``."""
    weight = _beside(name, weight, dtype)
    return weight if weight is None or weight.dim() == 1 else weight.flatten()


def _output(out: Tensor, value: Tensor, v: Tensor) -> Tensor:
    """``value`` is what the operator was given for the caller's ``v``."""
    return out if value is v else out.to(autocast_dtype(v))
