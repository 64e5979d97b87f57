"""The short convolution of ``fla.modules``, on ``[B, T, C]``. Its state is the last W inputs.

The C channels may also come in heads, as ``[B, T, H, D]``. The output has x's shape.
"""

from torch import Tensor

from linattn._core.checks import check_given
from linattn.compat._checks import check_dims, refuse
from linattn.compat._convolution import advance, convolve, last_inputs
from linattn.models._attend import Result


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    *,
    seq_idx: Tensor | None = None,
) -> Result:
    """:func:`linattn.causal_conv1d` plus ``residual``, which is like x.

    Returns the output, and the state or None. Both states are ``[N, C, W]``.
    """
    refuse(cp_context=cp_context, seq_idx=seq_idx)
    check_dims("x", x, "B, T, C", "B, T, H, D")
    weight = _required(weight)
    check_given(x.shape, residual=residual)
    if initial_state is not None:
        check_dims("initial_state", initial_state, "N, C, W")
        check_given((initial_state.size(0), *weight.shape), initial_state=initial_state)
    tokens, width = x.flatten(2), weight.size(1)
    y = convolve(tokens, weight, bias, activation, initial_state, cu_seqlens)
    final = last_inputs(tokens, initial_state, width, cu_seqlens) if output_final_state else None
    return _plus(y.view(x.shape), residual), final


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """:func:`causal_conv1d` on one token per sequence: ``[N, C]``, ``[N, 1, C]`` or ``[1, N, C]``.

    Returns the output, and ``cache``, ``[N, C, W]``, which is updated in place.
    """
    check_dims("x", x, "N, C", "N, 1, C", "N, 1, H, D")
    check_given(x.shape, residual=residual)
    rows = x if x.dim() == 2 else x.flatten(2).flatten(0, 1)
    y = advance(rows[:, None], _required(weight), bias, activation, cache)
    return _plus(y.view(x.shape), residual), cache


def _required(weight: Tensor | None) -> Tensor:
    check_dims("weight", weight, "C, W")
    assert weight is not None
    return weight


def _plus(y: Tensor, residual: Tensor | None) -> Tensor:
    return y if residual is None else (y + residual).to(y.dtype)
