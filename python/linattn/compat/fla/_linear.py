"""Linear attention without a decay, on given features or on Based's and ReBased's polynomials."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import check_floating, check_given, check_layout, check_state
from linattn._core.dtypes import autocast_dtype, common_dtype, state_dtype, widen, without_autocast
from linattn._ops.attention import linear_attention, linear_attention_with_state
from linattn.compat._checks import check_dims, refuse
from linattn.compat.fla._call import as_pair
from linattn.compat.fla._decayed import chunk_simple_gla
from linattn.feature_maps import Taylor


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """``out = scale·qᵀS``, divided by ``scale·qᵀz + 1e-10`` if ``normalize``, where
    ``S = Σkvᵀ`` and ``z = Σk`` over the tokens so far.

    With ``normalize`` the state is the pair of S and z, ``[N, 1, H, K]``. The pair is always
    returned, but its S is None without ``output_final_state``.
    """
    if not normalize:
        return chunk_simple_gla(
            q, k, v, None, None, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens
        )
    check_layout(q=q, k=k, v=v)
    check_floating(q=q, k=k, v=v)
    dtype = common_dtype(q, k, v)
    query, key, value = (x.to(dtype).transpose(1, 2) for x in (q, k, v))
    out, final = linear_attention_with_state(
        query,
        key,
        value,
        _with_normalizer(initial_state, v, state_dtype(dtype)),
        feature_map="identity",
        eps=1e-10,
        scale=k.size(3) ** -0.5 if scale is None else scale,
        cu_seqlens=cu_seqlens,
    )
    out = out.transpose(1, 2).to(autocast_dtype(q)).contiguous()
    return out, (final.kv if output_final_state else None, final.z[:, None])


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """:func:`chunk_linear_attn`, but by default without the normaliser."""
    refuse(reverse=reverse, out=out)
    return chunk_linear_attn(
        q, k, v, scale, initial_state, output_final_state, normalize, cu_seqlens
    )


def parallel_based(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, use_norm: bool = True
) -> Tensor:
    """Causal attention with the scores ``1 + s + s² / 2``, where ``s = scale·q·k``.

    ``use_norm`` divides by a query's sum of scores. It returns only the output, which is like v.
    """
    check_layout(q=q, k=k, v=v)
    size = q.size(3)
    query = q if scale is None else widen(q) * (scale * size**0.5)  # Taylor divides s by √K
    return _polynomial(query, k, v, Taylor(size, None), 1.0, use_norm, 1e-6).to(autocast_dtype(q))


def parallel_rebased(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-5,
    use_scale: bool = True,
    use_normalize: bool = True,
    return_both: bool = False,
) -> Tensor:
    """Causal attention with the scores ``(q·k)²``, divided by K if ``use_scale``.

    ``use_normalize`` divides by a query's sum of scores plus eps. It returns only the output.
    """
    refuse(return_both=return_both)
    check_layout(q=q, k=k, v=v)
    size = q.size(3)
    taylor = Taylor(size, None)  # its features of the second order give (q·k)² / 2K
    scale = 2.0 if use_scale else 2.0 * size
    out = _polynomial(q, k, v, lambda x: taylor(x)[..., 1 + size :], scale, use_normalize, eps)
    return out.to(autocast_dtype(q))


def _polynomial(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    features: Callable[[Tensor], Tensor],
    scale: float,
    normalize: bool,
    eps: float,
) -> Tensor:
    """In float32 at least. The features have both signs, so a small score is a difference of large
    products, and rounding those to half precision would spoil it."""
    check_floating(q=q, k=k, v=v)
    dtype = state_dtype(common_dtype(q, k, v))
    query, key, value = (x.to(dtype).transpose(1, 2) for x in (q, k, v))
    with without_autocast(q):
        out = linear_attention(
            query,
            key,
            value,
            is_causal=True,
            feature_map=features,
            normalize=normalize,
            eps=eps,
            scale=scale,
        )
    return out.transpose(1, 2).contiguous()


def _with_normalizer(state: Any, v: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """linattn's state, from S alone or from a pair of which either part may be None."""
    kv, z = as_pair(state) if isinstance(state, tuple | list) else (state, None)
    if kv is None:
        if z is None:
            return None
        check_dims("initial_state[1]", z, "N, 1, H, K")
        kv = z.new_zeros(z.size(0), *z.shape[2:], v.size(3))
    check_state("initial_state", kv)
    check_given((kv.size(0), 1, *kv.shape[1:3]), **{"initial_state[1]": z})
    return kv.to(dtype), (kv.new_zeros(kv.shape[:3]) if z is None else z[:, 0]).to(dtype)
