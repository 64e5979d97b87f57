"""The recurrences whose state decays and is added to: GLA, Simple GLA, RetNet and Lightning."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from linattn import models
from linattn._core.checks import check_given, check_layout
from linattn._core.dtypes import state_dtype, widen
from linattn._core.serving import Serving
from linattn.compat._checks import check_dims, refuse
from linattn.compat.fla._call import call
from linattn.models._attend import Result, attend, attend_step


def _decayed_step(*arguments: Any, scale: float | None, cu_seqlens: Tensor | None) -> Tensor:
    serving: Serving = {"cu_seqlens": cu_seqlens}
    return attend_step(*arguments, scale=scale, key_padding_mask=None, slots=None, serving=serving)


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> Result:
    """:func:`linattn.models.gla`."""
    refuse(return_intermediate_states=return_intermediate_states)
    return call(
        models.gla,
        (q, k, v, g),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        state_v_first,
        models.gla_step,
    )


def fused_chunk_gla(*args: Any, **kwargs: Any) -> NoReturn:
    """Refuses every call, as in flash-linear-attention, whose layers still import it. They give it
    no ``cu_seqlens`` and another layout of the state than they decode with."""
    raise NotImplementedError(
        "linattn: fused_chunk_gla is not supported, as in flash-linear-attention; "
        "call chunk_gla, or give the layer mode='chunk'"
    )


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> Result:
    """:func:`linattn.models.gla`, with ``gk`` for g. None is no decay."""
    refuse(gv=gv, reverse=reverse, out=out)
    if gk is not None:
        check_dims("gk", gk, "B, T, H, K")
    return call(
        _decayed,
        (q, k, v, gk),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        state_v_first or transpose_state_layout,
        _decayed_step,
    )


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> Result:
    """GLA with a log decay per head: g, ``[B, T, H]``, plus the constant ``g_gamma``, ``[H]``."""
    check_layout(v=v)
    check_given(v.shape[:3], g=g)
    check_given(v.shape[2:3], g_gamma=g_gamma)
    if g_gamma is not None:
        g = g_gamma if g is None else widen(g) + g_gamma
    return call(
        _decayed,
        (q, k, v, g),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        state_v_first,
        _decayed_step,
    )


def fused_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """:func:`chunk_simple_gla`."""
    return chunk_simple_gla(
        q, k, v, g, g_gamma, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens
    )


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> Result:
    """:func:`chunk_simple_gla`."""
    refuse(reverse=reverse, out=out)
    return chunk_simple_gla(
        q,
        k,
        v,
        g,
        g_gamma,
        scale,
        initial_state,
        output_final_state,
        state_v_first or transpose_state_layout,
        cu_seqlens,
    )


def parallel_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> Result:
    """The output of :func:`chunk_simple_gla`, and None."""
    refuse(output_attentions=output_attentions)
    return chunk_simple_gla(q, k, v, g, scale=scale, cu_seqlens=cu_seqlens)


def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> Result:
    """:func:`linattn.models.retention`."""
    return call(models.retention, (q, k, v), scale, initial_state, output_final_state, cu_seqlens)


def fused_recurrent_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> Result:
    """:func:`linattn.models.retention`."""
    refuse(reverse=reverse, out=out)
    return call(
        models.retention,
        (q, k, v),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        state_v_first or transpose_state_layout,
        models.retention_step,
    )


def parallel_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """The output of :func:`linattn.models.retention`, and None."""
    refuse(output_attentions=output_attentions)
    return chunk_retention(q, k, v, scale, cu_seqlens=cu_seqlens)


def chunk_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    chunk_size: int | None = None,
) -> Result:
    """Head h of H has the constant log decay ``-8·(h / H)·(1 - layer_idx / num_layers)``."""
    check_layout(v=v)
    heads = torch.arange(v.size(2), dtype=state_dtype(v.dtype), device=v.device)
    g_gamma = heads / v.size(2) * (8 * (layer_idx / num_layers - 1))
    return fused_chunk_simple_gla(
        q, k, v, None, g_gamma, scale, initial_state, output_final_state, cu_seqlens
    )


def fused_recurrent_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> Result:
    """:func:`chunk_lightning_attn`."""
    refuse(reverse=reverse, out=out)
    return chunk_lightning_attn(
        q, k, v, layer_idx, num_layers, scale, initial_state, output_final_state, cu_seqlens
    )


def _decayed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    *,
    initial_state: Tensor | None,
    output_final_state: bool,
    **options: Any,
) -> Result:
    """:func:`linattn.models.gla` for a log decay of any of the operator's forms, or none."""
    check_layout(q=q, k=k, v=v)
    return attend(q, k, v, g, initial_state, output_final_state, key_padding_mask=None, **options)
