"""RWKV-6, whose tokens read the state before they write to it."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import as_float, check_floating, check_layout, check_state
from linattn._core.dtypes import autocast_dtype, beside, cast, common_dtype, state_dtype
from linattn._core.kinds import check_tensors, with_kind_errors
from linattn._core.serving import Integers, Serving, as_step
from linattn.models._attend import Result

_rwkv6 = with_kind_errors(torch.ops.linattn.rwkv6.default)
_rwkv6_with_state = with_kind_errors(torch.ops.linattn.rwkv6_with_state.default)
_rwkv6_step = as_step(torch.ops.linattn.rwkv6_step.default)


def rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """RWKV-6: ``out = scale·rᵀ(S + diag(u)·kvᵀ)``, and then ``S ← diag(exp w)·S + kvᵀ``.

    Args:
        r, k: ``[B, T, H, K]``.
        v: ``[B, T, H, V]``.
        w: the log decay, ``[B, T, H, K]``: ``-exp`` of what the layer computes.
        u: the bonus of a token's own key, ``[H, K]``.
        scale: the model itself has none, so it is 1 by default.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, H, V]``, and the ``[N, H, K, V]`` state or None.
    """
    operands = _in_common_dtype(r, k, v, w, u)
    options = (as_float("scale", scale), key_padding_mask, cu_seqlens)
    if initial_state is None and not output_final_state:
        return cast(_rwkv6(*operands, *options), autocast_dtype(v)), None
    if initial_state is not None:
        check_state("initial_state", initial_state)
        initial_state = cast(initial_state, state_dtype(operands[0].dtype))
    out, state = _rwkv6_with_state(*operands, initial_state, *options)
    return cast(out, autocast_dtype(v)), state if output_final_state else None


def rwkv6_step(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    state: Tensor,
    scale: float | None = 1.0,
    *,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`rwkv6` in place: it updates ``state``, ``[N, H, K, V]``."""
    operands = _in_common_dtype(r, k, v, w, u)
    check_state("state", state)
    scale = as_float("scale", scale)
    out = _rwkv6_step(*operands, state, scale, key_padding_mask, slots, **serving)
    return out if operands[2] is v else cast(out, autocast_dtype(v))


def _in_common_dtype(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> tuple[Tensor, ...]:
    """As the operator takes them: w and u in that dtype too, or else in the state's."""
    check_layout(r=r, k=k, v=v, w=w)
    check_tensors(u=u)
    dtype = r.dtype
    if dtype == k.dtype == v.dtype == w.dtype == u.dtype:
        return r, k, v, w, u
    check_floating(r=r, k=k, v=v, w=w)
    if not dtype == k.dtype == v.dtype:
        dtype = common_dtype(r, k, v)
    return cast(r, dtype), cast(k, dtype), cast(v, dtype), beside(w, dtype), beside(u, dtype)
