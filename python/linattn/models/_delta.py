"""Gated DeltaNet and KDA: the state decays, and each token corrects what its key reads."""

from torch import Tensor

from linattn._core.checks import check_layout
from linattn.models._attend import Result, attend, attend_step


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """Gated DeltaNet, with flash-linear-attention's arguments: ``S ← exp(g)·S``, then
    ``S ← S + beta·k(v - Sᵀk)ᵀ``, and ``out = scale·qᵀS``.

    Args:
        q: ``[B, T, Hq, K]``.
        k: ``[B, T, Hk, K]``.
        v: ``[B, T, H, V]``.
        g: the log decay, ``[B, T, H]``. None is no decay.
        beta: ``[B, T, H]``. None is 1.
        use_qk_l2norm_in_kernel: scale q and k to length 1 first.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the ``[N, H, K, V]`` state or None.
    """
    check_layout(q=q, k=k, v=v)
    return attend(
        q,
        k,
        v,
        g,
        initial_state,
        output_final_state,
        scale=scale,
        key_padding_mask=key_padding_mask,
        cu_seqlens=cu_seqlens,
        beta=v.new_ones(v.shape[:3]) if beta is None else beta,
        feature_map="l2norm" if use_qk_l2norm_in_kernel else "identity",
    )


def gated_delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    state: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """:func:`gated_delta_rule` for T = 1. It updates ``state``, ``[N, H, K, V]``, in place."""
    check_layout(q=q, k=k, v=v)
    return attend_step(
        q,
        k,
        v,
        g,
        state,
        scale=scale,
        key_padding_mask=key_padding_mask,
        slots=slots,
        beta=v.new_ones(v.shape[:3]) if beta is None else beta,
        feature_map="l2norm" if use_qk_l2norm_in_kernel else "identity",
    )


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """Kimi Delta Attention, which is :func:`gated_delta_rule` with a decay per key channel:
    ``S ← diag(exp g)·S``, then ``S ← S + beta·k(v - Sᵀk)ᵀ``, and ``out = scale·qᵀS``.

    Args:
        q: ``[B, T, Hq, K]``.
        k: ``[B, T, Hk, K]``.
        v: ``[B, T, H, V]``.
        g: the log decay, ``[B, T, H, K]``.
        beta: ``[B, T, H]``. None is 1.
        use_qk_l2norm_in_kernel: scale q and k to length 1 first.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the ``[N, H, K, V]`` state or None.
    """
    check_layout(g=g)
    return gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        key_padding_mask=key_padding_mask,
        cu_seqlens=cu_seqlens,
    )


def kda_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """:func:`kda` for T = 1. It updates ``state``, ``[N, H, K, V]``, in place."""
    check_layout(g=g)
    return gated_delta_rule_step(
        q,
        k,
        v,
        g,
        beta,
        state,
        scale,
        use_qk_l2norm_in_kernel,
        key_padding_mask=key_padding_mask,
        slots=slots,
    )
