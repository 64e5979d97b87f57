"""Gated DeltaNet and KDA: the state decays, and each token corrects what its key reads."""

from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import check_layout
from linattn._core.serving import Integers, Serving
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
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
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
        use_gate_in_kernel: g is the layer's raw projection, and the log decay is
            ``-exp(A_log)·softplus(g + dt_bias)``.
        A_log, dt_bias: H values each. None is 0.
        lower_bound: makes that log decay ``lower_bound·sigmoid(exp(A_log)·(g + dt_bias))``.
        use_beta_sigmoid_in_kernel: beta is raw too, and the kernel takes its sigmoid.
        allow_neg_eigval: doubles that sigmoid.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the ``[N, H, K, V]`` state or None.
    """
    decay = (use_gate_in_kernel, A_log, dt_bias, lower_bound)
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
        beta=beta,
        delta=(use_qk_l2norm_in_kernel, *decay, use_beta_sigmoid_in_kernel, allow_neg_eigval),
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
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`gated_delta_rule` in place: it updates ``state``, ``[N, H, K, V]``."""
    decay = (use_gate_in_kernel, A_log, dt_bias, lower_bound)
    return attend_step(
        q,
        k,
        v,
        g,
        state,
        scale=scale,
        key_padding_mask=key_padding_mask,
        slots=slots,
        serving=serving,
        beta=beta,
        delta=(use_qk_l2norm_in_kernel, *decay, use_beta_sigmoid_in_kernel, allow_neg_eigval),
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
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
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
        dt_bias: H·K values.

    :func:`gated_delta_rule` describes the other arguments.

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
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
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
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`kda` in place: it updates ``state``, ``[N, H, K, V]``."""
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
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        key_padding_mask=key_padding_mask,
        slots=slots,
        **serving,
    )
