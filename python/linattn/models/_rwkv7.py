"""RWKV-7, whose transition is a diagonal matrix plus one of rank one."""

from functools import reduce

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import as_float, check_floating, check_layout, check_state
from linattn._core.dtypes import autocast_dtype, state_dtype
from linattn._core.kinds import with_kind_errors
from linattn._core.serving import Integers, Serving, as_step
from linattn.models._attend import Result

_rwkv7 = with_kind_errors(torch.ops.linattn.rwkv7.default)
_rwkv7_with_state = with_kind_errors(torch.ops.linattn.rwkv7_with_state.default)
_rwkv7_step = as_step(torch.ops.linattn.rwkv7_step.default)


def rwkv7(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """RWKV-7: ``S ← (diag(exp w) + baᵀ)·S + kvᵀ``, and ``out = scale·rᵀS``.

    Args:
        r, k: ``[B, T, H, K]``.
        v: ``[B, T, H, V]``.
        w: the log decay, like k.
        a: like k. It reads the state before the decay. In the model it is minus a unit vector.
        b: like k. It writes what a has read. In the model it is -a times rates from 0 to 1.
        scale: the model itself has none, so it is 1 by default.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, H, V]``, and the ``[N, H, K, V]`` state or None.
    """
    tokens = _in_common_dtype(r, k, v, w, a, b)
    options = (as_float("scale", scale), key_padding_mask, cu_seqlens)
    if initial_state is None and not output_final_state:
        return _rwkv7(*tokens, *options).to(autocast_dtype(v)), None
    if initial_state is not None:
        check_state("initial_state", initial_state)
        check_floating(initial_state=initial_state)
        initial_state = initial_state.to(state_dtype(tokens[0].dtype))
    out, state = _rwkv7_with_state(*tokens, initial_state, *options)
    return out.to(autocast_dtype(v)), state if output_final_state else None


def rwkv7_step(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    scale: float | None = 1.0,
    *,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`rwkv7` in place: it updates ``state``, ``[N, H, K, V]``."""
    check_state("state", state)
    tokens = _in_common_dtype(r, k, v, w, a, b)
    scale = as_float("scale", scale)
    out = _rwkv7_step(*tokens, state, scale, key_padding_mask, slots, **serving)
    return out if tokens[2] is v else out.to(autocast_dtype(v))


def _in_common_dtype(
    r: Tensor, k: Tensor, v: Tensor, w: Tensor, a: Tensor, b: Tensor
) -> tuple[Tensor, ...]:
    """As the operator takes them: w in that dtype too, or else in the state's."""
    check_layout(r=r, k=k, v=v, w=w, a=a, b=b)
    if not r.dtype == k.dtype == v.dtype == a.dtype == b.dtype:
        check_floating(r=r, k=k, v=v, a=a, b=b)
        dtype = reduce(torch.promote_types, [autocast_dtype(x) for x in (r, k, v, a, b)])
        r, k, v, a, b = (x.to(dtype) for x in (r, k, v, a, b))
    if w.dtype != r.dtype:
        check_floating(w=w)
        w = w.to(state_dtype(r.dtype))
    return r, k, v, w, a, b
