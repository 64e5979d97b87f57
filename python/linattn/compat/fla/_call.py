"""flash-linear-attention's conventions for states, and what its kernels do before a recurrence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import check_layout, check_shape, check_state, describe
from linattn._core.dtypes import common_dtype, state_dtype, widen
from linattn._core.in_place import may_step
from linattn._core.padding import ignored_tokens, zeroed
from linattn.compat._checks import check_dims
from linattn.models._attend import Result
from linattn.models._raw_inputs import decay_gate


def call(
    recurrence: Callable[..., Result],
    tokens: tuple[Any, ...],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    state_v_first: bool = False,
    step: Callable[..., Tensor] | None = None,
    **options: Any,
) -> Result:
    """Run one of :mod:`linattn.models`. Both results are contiguous, since layers view them.

    ``tokens`` start with q, k and v. A state with V first is transposed on the way in and out,
    which takes several times as long as one token. The recurrence's ``step`` takes it as it lies,
    so without gradients that runs on a plain copy.
    """
    if initial_state is not None and state_v_first:
        check_state("initial_state", initial_state)
        q, k, v = tokens[:3]
        check_layout(q=q, k=k, v=v)
        dtype = state_dtype(common_dtype(q, k, v))
        is_one_token = cu_seqlens is None and v.size(1) == 1
        if step and may_step(initial_state, dtype, is_one_token, *tokens, *options.values()):
            final = initial_state.to(dtype, copy=True, memory_format=torch.contiguous_format)
            out = step(*tokens, final.mT, scale=scale, cu_seqlens=cu_seqlens, **options)
            return out.contiguous(), final if output_final_state else None
        initial_state = initial_state.mT
    out, state = recurrence(
        *tokens,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        **options,
    )
    if state is not None:
        state = (state.mT if state_v_first else state).contiguous()
    return out.contiguous(), state


def as_pair(state: Any) -> tuple[Any, Any]:
    """The two parts of an ``initial_state``. None is a pair of them."""
    if state is None:
        return None, None
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"linattn: initial_state must be a pair, got {describe(state)}")
    return state[0], state[1]


def without_tail(cu_seqlens: Tensor | None, *tokens: Tensor) -> list[Tensor]:
    """Zeros past the last packed sequence, where 0·NaN would otherwise reach the gradients."""
    tail = ignored_tokens(tokens[0], None, cu_seqlens)
    return [zeroed(x, tail) for x in tokens]


def channel_decay(
    g: Tensor,
    use_gate_in_kernel: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    cu_seqlens: Tensor | None,
) -> Tensor:
    """The log decay of a call with one per key channel."""
    check_dims("g", g, "B, T, H, K")
    if not use_gate_in_kernel:
        return g
    return decay_gate(without_tail(cu_seqlens, g)[0], A_log, dt_bias, lower_bound)


def raw_decay(
    use_gate_in_kernel: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
) -> dict[str, Any]:
    """The keywords of a raw decay. Layers pass these weights also where they are not used."""
    weights = {"A_log": A_log, "dt_bias": dt_bias, "lower_bound": lower_bound}
    return {"use_gate_in_kernel": True, **weights} if use_gate_in_kernel else {}


def joined_decay(g: Tensor | None, gk: Tensor | None) -> Tensor | None:
    """A log decay per head and one per key channel, either of which may be None, as one."""
    if g is None or gk is None:
        return gk if g is None else g
    check_dims("gk", gk, "B, T, H, K")
    check_shape(gk.shape[:3], g=g)
    return widen(gk) + g[..., None]


def check_beta(beta: Tensor | None, v: Tensor) -> None:
    if isinstance(beta, Tensor) and beta.dim() == 4:
        raise NotImplementedError("linattn: a beta per value channel is not supported")
    if beta is not None:
        check_shape(v.shape[:3], beta=beta)


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """KDA's log decay, ``-exp(A_log)·softplus(g + dt_bias)``, for g of shape ``[..., H, K]``.

    With a ``lower_bound`` L it is ``L·sigmoid(exp(A_log)·(g + dt_bias))``. ``A_log`` has H values,
    and ``dt_bias`` H·K.
    """
    if not isinstance(g, Tensor) or g.dim() < 2:
        raise ValueError(f"linattn: g must be a tensor of shape [..., H, K], got {describe(g)}")
    return decay_gate(g, A_log, dt_bias, lower_bound).to(output_dtype)
