"""RWKV-4, 6 and 7, HGRN, and the generalised delta rules, which are RWKV-7 under other names."""

from torch import Tensor

from linattn import models
from linattn._core.checks import check_layout, check_shape
from linattn._core.dtypes import autocast_dtype, widen, without_autocast
from linattn.compat._checks import check_dims, refuse
from linattn.compat.fla._call import call, without_tail
from linattn.models._attend import Result


def fused_recurrent_hgrn(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """:func:`linattn.models.gated_scan`."""
    return models.gated_scan(x, g, initial_state, output_final_state, cu_seqlens=cu_seqlens)


def fused_recurrent_rwkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """:func:`linattn.models.rwkv4` with the log decay ``-exp(w)``. States are ``[B, 3, 1, C]``."""
    check_dims("k", k, "B, T, C")
    check_shape(k.shape[2:], w=w)
    check_shape((k.size(0), 3, 1, k.size(2)), state=state)
    out, final = models.rwkv4(k, v, -widen(w).exp(), u, state[:, :, 0], True)
    assert final is not None
    return out, final[:, :, None]


def chunk_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> Result:
    """:func:`linattn.models.rwkv6`, but by default with the scale ``K ** -0.5``."""
    return call(models.rwkv6, (r, k, v, w, u), scale, initial_state, output_final_state, cu_seqlens)


def fused_recurrent_rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """:func:`chunk_rwkv6`."""
    refuse(reverse=reverse)
    return chunk_rwkv6(r, k, v, w, u, scale, initial_state, output_final_state, cu_seqlens)


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """:func:`linattn.models.rwkv7`, with w before k, and by default the scale ``K ** -0.5``."""
    return call(
        models.rwkv7, (r, k, v, w, a, b), scale, initial_state, output_final_state, cu_seqlens
    )


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
) -> Result:
    """:func:`linattn.models.rwkv7`, with w before k. ``lower_bound`` only promises w's range."""
    refuse(cp_context=cp_context)
    return fused_recurrent_rwkv7(
        r, w, k, v, a, b, scale, initial_state, output_final_state, cu_seqlens
    )


def fused_mul_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """:func:`chunk_rwkv7` with ``-kk`` for a and ``kk·a`` for b.

    It runs in float32 at least, since the rounding errors of b would add up under a repeated key.
    """
    refuse(reverse=reverse)
    check_layout(k=k, v=v)
    check_shape(k.shape, kk=kk, a=a)
    kk, a = without_tail(cu_seqlens, kk, a)
    with without_autocast(k):
        out, state = chunk_rwkv7(
            r, w, k, v, -kk, widen(kk) * a, scale, initial_state, output_final_state, cu_seqlens
        )
    return out.to(autocast_dtype(v)), state


def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    chunk_size: int | None = None,
    disable_recompute: bool = False,
    cp_context: object = None,
    lower_bound: float | None = None,
) -> Result:
    """:func:`linattn.models.rwkv7`, with q for r and ``gk`` for w."""
    refuse(cp_context=cp_context)
    return chunk_rwkv7(q, gk, k, v, a, b, scale, initial_state, output_final_state, cu_seqlens)


def fused_recurrent_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """:func:`chunk_dplr_delta_rule`."""
    refuse(reverse=reverse)
    return chunk_rwkv7(q, gk, k, v, a, b, scale, initial_state, output_final_state, cu_seqlens)


def chunk_iplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> Result:
    """:func:`chunk_dplr_delta_rule` without a decay."""
    check_layout(k=k)
    w = k.new_zeros(k.size(3)).expand(k.shape)
    return chunk_rwkv7(q, w, k, v, a, b, scale, initial_state, output_final_state, cu_seqlens)
