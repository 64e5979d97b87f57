"""Gated DeltaProduct: the delta rule on a longer sequence, with a position for each write."""

from typing import NoReturn

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import check_counts, check_given, check_layout, check_shape
from linattn._core.padding import ignored_tokens, zeroed
from linattn._core.serving import Integers, Serving, read_serving
from linattn.models._attend import Result
from linattn.models._delta import gated_delta_rule, gated_delta_rule_step
from linattn.models._raw_inputs import RawDecay, check_operands, log_decay
from linattn.models._writes import COUNTS, for_each_write, in_writes, serving_in_writes


def gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    num_householder: int,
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
    """Gated DeltaProduct, which is :func:`gated_delta_rule` with n = ``num_householder`` writes a
    token: ``S ← exp(g)·S``, then n times ``S ← S + beta·k(v - Sᵀk)ᵀ``, and ``out = scale·qᵀS``.

    Args:
        q: ``[B, T, Hq, K]``.
        k: ``[B, n·T, Hk, K]``, in which a token's n writes are adjacent.
        v: ``[B, n·T, H, V]``.
        g: the log decay, ``[B, T, H]``. None is no decay.
        beta: ``[B, n·T, H]``. None is 1.
        key_padding_mask, cu_seqlens: these count tokens, as q does.

    :func:`gated_delta_rule` describes the other arguments.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the ``[N, H, K, V]`` state or None.
    """
    n = _check(q, k, v, g, beta, num_householder, key_padding_mask)
    if use_gate_in_kernel and g is not None:
        g = zeroed(g, ignored_tokens(q, key_padding_mask, cu_seqlens))
    g = _decays(g, q, n, (use_gate_in_kernel, A_log, dt_bias, lower_bound), is_step=False)
    try:
        out, state = gated_delta_rule(
            _at_write(q, n - 1, n),
            k,
            v,
            g,
            beta,
            scale,
            initial_state,
            output_final_state,
            use_qk_l2norm_in_kernel,
            use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
            allow_neg_eigval=allow_neg_eigval,
            key_padding_mask=for_each_write(key_padding_mask, n),
            cu_seqlens=in_writes(cu_seqlens, n),
        )
    except ValueError as error:
        _explain(error, n)
    return out[:, n - 1 :: n].contiguous(), state


def gated_delta_product_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    state: Tensor,
    num_householder: int,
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
    """:func:`gated_delta_product` in place: it updates ``state``, ``[N, H, K, V]``.
    ``snapshot_at`` and ``accepted`` count tokens too."""
    n = _check(q, k, v, g, beta, num_householder, key_padding_mask)
    g = _decays(g, q, n, (use_gate_in_kernel, A_log, dt_bias, lower_bound), is_step=True)
    given = serving_in_writes(read_serving(serving, q), n)
    try:
        out = gated_delta_rule_step(
            _at_write(q, n - 1, n),
            k,
            v,
            g,
            beta,
            state,
            scale,
            use_qk_l2norm_in_kernel,
            use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
            allow_neg_eigval=allow_neg_eigval,
            key_padding_mask=for_each_write(key_padding_mask, n),
            slots=slots,
            **given,
        )
    except ValueError as error:
        _explain(error, n)
    return out[:, n - 1 :: n].contiguous()


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    n: int,
    mask: Tensor | None,
) -> int:
    """Refuse wrong lengths in the caller's own shapes. Returns the writes of a token."""
    check_layout(q=q, k=k, v=v)
    check_counts(num_householder=n)
    writes = (q.size(0), n * q.size(1))
    check_shape((*writes, *k.shape[2:]), k=k)
    check_shape((*writes, *v.shape[2:]), v=v)
    check_given((*writes, v.size(2)), beta=beta)
    check_given((*q.shape[:2], v.size(2)), g=g)
    ignored_tokens(q, mask, None)
    return int(n)


def _decays(g: Tensor | None, q: Tensor, n: int, raw: RawDecay, *, is_step: bool) -> Tensor | None:
    """Puts each token's log decay at its first write, and zeros at the others."""
    if g is None:
        if raw[0] or any(x is not None for x in raw[1:]):
            raise ValueError("linattn: use_gate_in_kernel and its weights need g, got None")
        return None
    check_operands(q, is_step=is_step, g=g)
    return _at_write(log_decay(g[..., None], raw, is_step=is_step).squeeze(3), 0, n)


def _at_write(x: Tensor, write: int, n: int) -> Tensor:
    """``[B, T, ...]`` as ``[B, n·T, ...]``, with each token at one of its writes and zeros at the
    others. ``pad`` would gather a DTensor."""
    zeros = torch.zeros_like(x)
    return torch.stack([x if j == write else zeros for j in range(n)], 2).flatten(1, 2)


def _explain(error: ValueError, n: int) -> NoReturn:
    """Raise the operator's error again. If it quotes counts, say that they are of writes."""
    if n > 1 and any(f"{name} must" in str(error) for name in COUNTS) and "shape" not in str(error):
        raise ValueError(f"{error} (counted in writes, {n} for each token)") from None
    raise error
