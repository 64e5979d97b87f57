"""Delta rules that read the state with one key and write with another: Comba and Gated DeltaNet-2.
Each is RWKV-7 with operands of its own."""

import torch
from torch import Tensor

from linattn import models
from linattn._core.checks import check_given, check_shape
from linattn._core.dtypes import widen, without_autocast
from linattn._core.heads import per_value_head
from linattn.compat._checks import refuse
from linattn.compat.fla._call import call, check_beta, raw_decay, without_tail
from linattn.models._attend import Result
from linattn.models._raw_inputs import unit
from linattn.models._two_keys import as_rwkv7, check_tokens


def chunk_comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> Result:
    """Comba: ``S ← exp(g)·S + beta·k(v - Sᵀp)ᵀ``, and ``out = scale·qᵀS``.

    p is like k, and None is k. g and beta are ``[B, T, H]``.
    """
    dtypes = check_tokens(q, k, v)
    check_given(k.shape, p=p)
    check_shape(v.shape[:3], g=g)
    check_beta(beta, v)
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    q, k, v, p, beta = without_tail(cu_seqlens, q, k, v, k if p is None else p, beta)
    if use_qk_l2norm_in_kernel:
        q, k, p = unit(q), unit(k), unit(p)
    beta = widen(beta)[..., None]
    return read_and_write(
        q,
        k,
        beta * v,
        g[..., None],
        beta * per_value_head(p, v),
        dtypes,
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
    )


def fused_recurrent_comba(
    q: Tensor,
    k: Tensor,
    p: Tensor | None,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """:func:`chunk_comba`, with p before v."""
    return chunk_comba(
        q,
        k,
        v,
        p,
        g,
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
    )


def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> Result:
    """:func:`linattn.models.gdn2`."""
    return call(
        models.gdn2,
        (q, k, v, g, b, w),
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        state_v_first or transpose_state_layout,
        models.gdn2_step,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        **raw_decay(use_gate_in_kernel, A_log, dt_bias, lower_bound),
    )


def chunk_gdn2(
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
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: object = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = None,
    transpose_state_layout: bool = False,
) -> Result:
    """:func:`linattn.models.gdn2`."""
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    return fused_recurrent_gdn2(
        q,
        k,
        v,
        g,
        b,
        w,
        A_log,
        dt_bias,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        use_gate_in_kernel,
        lower_bound,
        state_v_first or transpose_state_layout,
        cu_seqlens,
    )


def read_and_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    reader: Tensor,
    dtypes: tuple[torch.dtype, torch.dtype],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    state_v_first: bool = False,
) -> Result:
    """``S ← diag(exp g)·S + k(v - Sᵀreader)ᵀ``. ``dtypes`` are those of ``check_tokens``."""
    with without_autocast(q):
        out, state = call(
            models.rwkv7,
            as_rwkv7(q, k, v, g, reader, dtypes[0]),
            scale,
            initial_state,
            output_final_state,
            cu_seqlens,
            state_v_first,
            models.rwkv7_step,
        )
    return out.to(dtypes[1]), state
