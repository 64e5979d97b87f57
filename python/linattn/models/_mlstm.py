"""xLSTM's mLSTM. One operator forms the gates. Weighted attention on values of 1 then gives the
denominator, another operator the divisor, and weighted attention on v the output."""

from numbers import Real

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import (
    as_float,
    check_floating,
    check_layout,
    check_operand,
    check_shape,
    check_state,
)
from linattn._core.dtypes import (
    autocast_dtype,
    cast,
    common_dtype,
    state_dtype,
    without_autocast,
)
from linattn._core.heads import per_value_head
from linattn._core.kinds import with_kind_errors
from linattn._core.limits import MAX_FEATURES
from linattn._core.serving import Integers, Serving, as_step, as_vector, read_serving
from linattn._core.torch_private import is_intercepted
from linattn._ops.invariance.mode import is_batch_invariant
from linattn._ops.states import MLSTMState
from linattn.models._attend import Result, attend, attend_step
from linattn.models._fields import check_fields

_gates = with_kind_errors(torch.ops.linattn.mlstm_gates.default)
_gates_with_state = with_kind_errors(torch.ops.linattn.mlstm_gates_with_state.default)
_gates_step = as_step(torch.ops.linattn.mlstm_gates_step.default)
_divisor = torch.ops.linattn.mlstm_divisor.default

_Parts = tuple[Tensor, Tensor, Tensor]
_MOST_STEPPED_TOKENS = 8  # a GPU's step kernel takes up to this many, at any width


def mlstm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    i: Tensor,
    f: Tensor,
    scale: float | None = None,
    initial_state: MLSTMState | _Parts | None = None,
    output_final_state: bool = False,
    *,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, MLSTMState | None]:
    """xLSTM's mLSTM, whose state is S, z and the stabiliser m::

        c = logsigmoid(f) + m
        m ← max(c, i)
        S ← exp(c - m)·S + exp(i - m)·kvᵀ
        z ← exp(c - m)·z + exp(i - m)·k
        out = scale·qᵀS / (max(|scale·q·z|, exp(-m)) + eps)

    float16 tokens are computed in float32, since the denominator can pass their range.

    Args:
        q: ``[B, T, Hq, K]``.
        k: ``[B, T, Hk, K]``.
        v: ``[B, T, H, V]``.
        i: the input gate's logits, ``[B, T, H]``. -inf writes nothing.
        f: the forget gate's logits, ``[B, T, H]``. -inf forgets all earlier tokens.
        initial_state: an :class:`MLSTMState`, or a tuple of its fields. None is zeros.
        eps: added to the denominator.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and an :class:`MLSTMState` or None.
    """
    eps = _read_eps(eps)
    (q, k, values), (i, f) = _operands(q, k, v, i, f)
    columns = _denominator_columns(values)
    kv = z = m = None
    if initial_state is not None:
        kv, z, m = _read_state("initial_state", initial_state)
        kv, z, m = (cast(x, state_dtype(values.dtype)) for x in (kv, z, m))
        kv, z = _tied_to_exponent(kv, z, m, 1)
        z = z.unsqueeze(3).expand(-1, -1, -1, columns)
    if m is None and not output_final_state:
        stabilizers, g, weight = _gates(i, f, key_padding_mask, cu_seqlens)
    else:
        stabilizers, g, weight, m = _gates_with_state(i, f, m, key_padding_mask, cu_seqlens)

    def sums(values: Tensor, state: Tensor | None, divisor: Tensor | None = None) -> Result:
        return attend(
            q,
            k,
            values,
            g,
            state,
            output_final_state,
            scale=scale,
            key_padding_mask=key_padding_mask,
            cu_seqlens=cu_seqlens,
            weight=weight,
            divisor=divisor,
        )

    with without_autocast(values):
        denominator, z = sums(_ones(values, columns), z)
        out, kv = sums(values, kv, _find_divisor(denominator, stabilizers, eps))
    out = cast(out, autocast_dtype(v))
    if kv is None or z is None or m is None:
        return out, None
    return out, MLSTMState(*_tied_to_exponent(kv, z[..., 0].contiguous(), m, -1), m)


def mlstm_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    i: Tensor,
    f: Tensor,
    state: MLSTMState | _Parts,
    scale: float | None = None,
    *,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`mlstm` in place: it updates ``state``, whose m cannot be in half precision."""
    eps = _read_eps(eps)
    (q, k, values), (i, f) = _operands(q, k, v, i, f)
    kv, z, m = _read_state("state", state)
    _check_last_step(kv, z, values)
    slots, keywords = as_vector("slots", slots, values), read_serving(serving, values)

    def sums(values: Tensor, state: Tensor, divisor: Tensor | None = None) -> Tensor:
        return attend_step(
            q,
            k,
            values,
            g,
            state,
            scale=scale,
            key_padding_mask=key_padding_mask,
            slots=slots,
            serving=keywords,  # type: ignore[arg-type]
            weight=weight,
            divisor=divisor,
        )

    is_narrow = values.is_cpu or values.size(1) <= _MOST_STEPPED_TOKENS
    columns = 1 if is_narrow and not is_batch_invariant() else _denominator_columns(values)
    wide_z = z.unsqueeze(3) if columns == 1 else z.unsqueeze(3).repeat(1, 1, 1, columns)
    m_before = m.clone()
    stabilizers, g, weight = _gates_step(i, f, m, key_padding_mask, slots, **keywords)
    with without_autocast(values):
        try:
            denominator = sums(_ones(values, columns), wide_z)
        except Exception:  # attention has refused q, k or z, and written nothing
            m.copy_(m_before)
            raise
        has_output = "accepted" not in keywords
        out = sums(values, kv, _find_divisor(denominator, stabilizers, eps) if has_output else None)
    if columns > 1 and not keywords.get("dry_run"):
        z.copy_(wide_z[..., 0])
    return cast(out, autocast_dtype(v))


def _read_eps(eps: float) -> float:
    eps = as_float("eps", eps)
    if not isinstance(eps, (float, Real)):
        raise TypeError(f"linattn: eps must be a float, got {type(eps).__name__}")
    if not eps >= 0:
        raise ValueError(f"linattn: eps must not be negative, got {eps}")
    return eps


def _operands(
    q: Tensor, k: Tensor, v: Tensor, i: Tensor, f: Tensor
) -> tuple[_Parts, tuple[Tensor, Tensor]]:
    """The tokens in the dtype that the call runs in, and the logits in dtypes that go with it."""
    check_layout(q=q, k=k, v=v)
    check_shape(v.shape[:3], i=i, f=f)
    check_floating(q=q, k=k, v=v, i=i, f=f)
    dtype = common_dtype(q, k, v)
    sums = state_dtype(dtype)
    dtype = sums if dtype == torch.float16 else dtype
    if sums == torch.float64 or torch.float64 in (i.dtype, f.dtype):
        i, f = cast(i, sums), cast(f, sums)
    return (cast(q, dtype), cast(k, dtype), cast(v, dtype)), (i, f)


def _read_state(name: str, state: MLSTMState | _Parts) -> _Parts:
    if not isinstance(state, tuple | list) or len(state) != 3:
        raise TypeError(
            f"linattn: {name} must be an MLSTMState or its kv, z and m, got {type(state).__name__}"
        )
    kv, z, m = state
    check_state(f"{name}.kv", kv)
    check_shape(kv.shape[:3], **{f"{name}.z": z})
    check_shape(kv.shape[:2], **{f"{name}.m": m})
    if not kv.device == z.device == m.device:
        raise ValueError(
            f"linattn: {name} must be on one device, got {kv.device}, {z.device} and {m.device}"
        )
    return kv, z, m


def _tied_to_exponent(kv: Tensor, z: Tensor, m: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """kv and z times a factor of 1, whose gradient is that of ``exp(sign·m)``.

    The gates' operator treats the sums' scale, exp(-m), as a constant. A state's sums come in with
    the caller's m and go out with the last one, so there m gets its gradient.
    """
    if not (m.requires_grad or torch.compiler.is_compiling() or is_intercepted()):
        return kv, z
    finite = m.clamp(min=-1e30)
    factor = (sign * (finite - finite.detach())).exp()[..., None]
    return kv * factor[..., None], z * factor


def _check_last_step(kv: Tensor, z: Tensor, values: Tensor) -> None:
    """Refuses now what the last operator of a step would refuse after m and z have been written.
    z is checked too, since attention may get only a copy of it."""
    check_operand("v", values, values, is_step=True)
    if not 1 <= values.size(3) <= MAX_FEATURES:
        size = values.size(3)
        raise ValueError(f"linattn: v's last size must be from 1 to {MAX_FEATURES}, got {size}")
    fields, shapes = {"state.kv": kv, "state.z": z}, [(*z.shape, values.size(3)), z.shape]
    check_fields(fields, shapes, state_dtype(values.dtype), values, is_pool=True)


def _denominator_columns(values: Tensor) -> int:
    """Tensor cores take values whose width is a multiple of 8."""
    return 8 if values.dtype == torch.bfloat16 else 1


def _ones(values: Tensor, columns: int) -> Tensor:
    return values.new_ones(columns).expand(*values.shape[:3], columns)


def _find_divisor(denominator: Tensor, stabilizers: Tensor, eps: float) -> Tensor:
    """Query heads that share a state share its m."""
    return _divisor(denominator[..., 0], per_value_head(stabilizers, denominator), eps)
