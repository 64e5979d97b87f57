"""Gated DeltaNet and KDA with a preconditioned key for writing: a gated scan, and then RWKV-7."""

import math

from torch import Tensor

from linattn import models
from linattn._core.checks import check_given, check_shape
from linattn._core.dtypes import widen, without_autocast
from linattn._core.heads import per_value_head
from linattn.compat._checks import refuse
from linattn.compat.fla._call import channel_decay, check_beta, joined_decay, without_tail
from linattn.compat.fla._two_keys import read_and_write
from linattn.models._raw_inputs import unit
from linattn.models._two_keys import check_tokens

Results = tuple[Tensor, Tensor | None, Tensor | None]


def fused_recurrent_precond_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    g_atk: Tensor | None = None,
    beta_atk: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    transpose_state_layout: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | float | None = None,
) -> Results:
    """The gated delta rule, reading with k and writing with ``k·x^(-r / (1 + |r|))``.

    ``r = log(A + eps) - log_atk_scale``, where ``A ← exp(g_atk)·A + beta_atk·k²``. The two gates
    are ``[B, T, Hk]``, and ``log_atk_scale`` is ``[Hk]``, by default -0.2.

    Returns:
        The output, then S and A, ``[N, Hk, K]``, or None for both.
    """
    refuse(gv=gv)
    dtypes = check_tokens(q, k, v)
    if g_atk is None or beta_atk is None:
        raise ValueError("linattn: the preconditioner needs g_atk and beta_atk")
    check_shape(k.shape[:3], g_atk=g_atk, beta_atk=beta_atk)
    check_given(v.shape[:3], g=g)
    check_given((*v.shape[:3], k.size(3)), gk=gk)
    check_beta(beta, v)
    decay = joined_decay(v.new_zeros(v.shape[:3]) if g is None and gk is None else g, gk)
    assert decay is not None
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    q, k, v, decay, beta, beta_atk = without_tail(cu_seqlens, q, k, v, decay, beta, beta_atk)
    q, k = (unit(q), unit(k)) if use_qk_l2norm_in_kernel else (q, widen(k))

    moments, final_moments = _second_moments(k, g_atk, beta_atk, initial_A_state, cu_seqlens)
    centre = -0.2 if log_atk_scale is None else log_atk_scale
    if isinstance(centre, Tensor):
        check_shape(k.shape[2:3], log_atk_scale=centre)
        centre = centre[:, None]
    r = (moments + eps).log() - centre
    writer = k * (-math.log(x) * r / (1 + r.abs())).exp()

    decay, beta = widen(decay if decay.dim() == 4 else decay[..., None]), widen(beta)[..., None]
    out, state = read_and_write(
        q,
        writer,
        beta * v,
        decay,
        beta * decay.exp() * per_value_head(k, v),
        dtypes,
        scale,
        initial_state,
        output_final_state,
        cu_seqlens,
        transpose_state_layout,
    )
    return out, state, final_moments if output_final_state else None


def _second_moments(
    k: Tensor, g: Tensor, beta: Tensor, start: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A at each token, and after each sequence."""
    sequences = k.size(0) if cu_seqlens is None else cu_seqlens.size(0) - 1
    check_given((sequences, *k.shape[2:]), initial_A_state=start)
    with without_autocast(k):
        moments, final = models.gated_scan(
            (beta[..., None] * k.square()).flatten(2),
            g[..., None].expand(k.shape).flatten(2),
            None if start is None else start.flatten(1),
            True,
            cu_seqlens=cu_seqlens,
        )
    assert final is not None
    return moments.view(k.shape), final.unflatten(1, k.shape[2:])


def chunk_precond_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g_atk: Tensor,
    g: Tensor,
    beta_atk: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    transpose_state_layout: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | float | None = None,
) -> Results:
    """:func:`fused_recurrent_precond_gated_delta_rule`."""
    refuse(cp_context=cp_context)
    return fused_recurrent_precond_gated_delta_rule(
        q,
        k,
        v,
        g,
        None,
        None,
        beta,
        g_atk,
        beta_atk,
        scale,
        initial_state,
        initial_A_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        transpose_state_layout,
        x,
        eps,
        log_atk_scale,
    )


def fused_recurrent_precond_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_atk: Tensor,
    beta_atk: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = True,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    transpose_state_layout: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | float | None = None,
) -> Results:
    """:func:`fused_recurrent_precond_gated_delta_rule` with KDA's decay."""
    gk = channel_decay(g, use_gate_in_kernel, A_log, dt_bias, lower_bound, cu_seqlens)
    return fused_recurrent_precond_gated_delta_rule(
        q,
        k,
        v,
        None,
        gk,
        None,
        beta,
        g_atk,
        beta_atk,
        scale,
        initial_state,
        initial_A_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        transpose_state_layout,
        x,
        eps,
        log_atk_scale,
    )


def chunk_precond_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    g_atk: Tensor,
    beta_atk: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = False,
    use_gate_in_kernel: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    transpose_state_layout: bool = False,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | float | None = None,
    solve_tril_precision: str | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = True,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> Results:
    """:func:`fused_recurrent_precond_kda`, always with q and k scaled to length 1."""
    refuse(
        cp_context=cp_context,
        return_intermediate_states=return_intermediate_states,
        use_qk_l2norm_in_kernel=not use_qk_l2norm_in_kernel,
    )
    return fused_recurrent_precond_kda(
        q,
        k,
        v,
        g,
        g_atk,
        beta_atk,
        beta,
        A_log,
        dt_bias,
        scale,
        initial_state,
        initial_A_state,
        output_final_state,
        True,
        use_gate_in_kernel,
        lower_bound,
        cu_seqlens,
        transpose_state_layout,
        x,
        eps,
        log_atk_scale,
    )
