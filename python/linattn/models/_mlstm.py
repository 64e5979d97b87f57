"""xLSTM's mLSTM. Weighted attention gives its numerator, and on values of 1 its denominator. An
operator before those two calls forms their gates, and one after them divides."""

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
    may_store,
    state_dtype,
    without_autocast,
)
from linattn._core.in_place import check_writable, needs_gradient
from linattn._core.kinds import with_kind_errors
from linattn._core.serving import Integers, Serving, as_step, as_vector, read_serving
from linattn._core.torch_private import is_intercepted
from linattn._ops.invariance.mode import is_batch_invariant
from linattn._ops.linear import is_eager_on_cpu
from linattn._ops.states import MLSTMState
from linattn.models._attend import attend, attend_step

_gates = with_kind_errors(torch.ops.linattn.mlstm_gates.default)
_gates_with_state = with_kind_errors(torch.ops.linattn.mlstm_gates_with_state.default)
_gates_step = as_step(torch.ops.linattn.mlstm_gates_step.default)
_output = torch.ops.linattn.mlstm_output.default
_output_in_place = torch.ops.linattn._mlstm_output_.default

_Parts = tuple[Tensor, Tensor, Tensor]
_MOST_STEPPED_TOKENS = 8  # a GPU's step kernel takes up to this many, at any width
_FEWEST_DIVIDED_IN_PLACE = 1 << 16  # numbers; a smaller result finds its pages in the heap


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

    float16 tokens are computed in float32, since the undivided sums can pass their range.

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

    def sums(values: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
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
        )

    with without_autocast(values):
        numerator, kv = sums(values, kv)
        denominator, z = sums(_ones(values, columns), z)
    out = cast(_divide(numerator, denominator, stabilizers, eps), autocast_dtype(v))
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
    _check_z_of_step(z, values)
    slots, keywords = as_vector("slots", slots, values), read_serving(serving, values)

    def sums(values: Tensor, state: Tensor) -> Tensor:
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
        )

    is_stepped = values.size(1) <= _MOST_STEPPED_TOKENS and not is_batch_invariant()
    columns = 1 if is_stepped else _denominator_columns(values)
    wide_z = z.unsqueeze(3) if columns == 1 else z.unsqueeze(3).repeat(1, 1, 1, columns)
    m_before = m.clone()
    stabilizers, g, weight = _gates_step(i, f, m, key_padding_mask, slots, **keywords)
    with without_autocast(values):
        try:
            numerator = sums(values, kv)
        except Exception:  # attention has refused q, k, v or kv, and written nothing
            m.copy_(m_before)
            raise
        denominator = sums(_ones(values, columns), wide_z)
    if columns > 1 and not keywords.get("dry_run"):
        z.copy_(wide_z[..., 0])
    return cast(_divide(numerator, denominator, stabilizers, eps), autocast_dtype(v))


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


def _check_z_of_step(z: Tensor, values: Tensor) -> None:
    """Refuses now what the denominator's step would refuse after kv and m have been written."""
    check_operand("state.z", z, values, is_step=True)
    check_writable("state.z", z)
    if not may_store(sums := state_dtype(values.dtype), z.dtype):
        raise TypeError(f"linattn: state.z must be {sums}, got {z.dtype}")


def _denominator_columns(values: Tensor) -> int:
    """Tensor cores take values whose width is a multiple of 8."""
    return 8 if values.dtype == torch.bfloat16 and not values.is_cpu else 1


def _ones(values: Tensor, columns: int) -> Tensor:
    return values.new_ones(columns).expand(*values.shape[:3], columns)


def _divide(numerator: Tensor, denominator: Tensor, stabilizers: Tensor, eps: float) -> Tensor:
    if numerator.size(2) != stabilizers.size(2):  # query heads share a state
        stabilizers = stabilizers.repeat_interleave(numerator.size(2) // stabilizers.size(2), 2)
    operands = numerator, denominator, stabilizers
    is_large = is_eager_on_cpu(numerator) and numerator.numel() >= _FEWEST_DIVIDED_IN_PLACE
    if not is_large or needs_gradient(*operands):
        return _output(*operands, eps)
    _output_in_place(*operands, eps)
    return numerator
