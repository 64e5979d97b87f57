"""Linear attention on whole sequences, from a state, and in place.

The operators check the arguments and do the work.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import as_floats
from linattn._core.dtypes import autocast_dtype, without_autocast
from linattn._core.kinds import with_kind_errors
from linattn._core.serving import Integers, Serving, as_step
from linattn._core.torchscript import scripted_as
from linattn._ops import scriptable
from linattn._ops.features import FeatureMap, exponential_arguments, is_exponential, plain_arguments
from linattn._ops.states import State

_attention = with_kind_errors(torch.ops.linattn.linear_attention.default)
_attention_with_state = with_kind_errors(torch.ops.linattn.linear_attention_with_state.default)
_decode_step = as_step(torch.ops.linattn.decode_step.default)


def _unpack(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"linattn: state must be a (kv, z) pair, got {type(state).__name__}")
    return state[0], state[1]


def _with_exponential_map(
    call: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, *state: Any, **options: Any
) -> Any:
    """Apply the feature map, and make ``call``, a public function, again on the features."""
    tokens, mapped = exponential_arguments(query, key, value, options)
    dtype = autocast_dtype(value)
    with without_autocast(query):
        result = call(*tokens, *state, **mapped)
    return result.to(dtype) if isinstance(result, Tensor) else (result[0].to(dtype), result[1])


@scripted_as(scriptable.linear_attention)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    feature_map: FeatureMap = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
) -> Tensor:
    """Compute ``scale·φ(q)ᵀS / (scale·φ(q)ᵀz + eps)``, with ``S = Σφ(k)vᵀ`` and ``z = Σφ(k)``.

    Args:
        query: ``[B, Hq, Tq, K]``. Hq divides H or is a multiple of it.
        key: ``[B, Hk, T, K]``. Hk divides H.
        value: ``[B, H, T, V]``.
        is_causal: sum only up to each query's own token. Needs Tq = T.
        feature_map: φ. ``"elu"``, ``"relu"``, ``"identity"`` and ``"l2norm"`` are fused into the
            kernels. A callable acts per token on ``[B, heads, T, K]``, and may change K.
        normalize: divide by the denominator, which needs non-negative features. A zero denominator
            gives 0.
        eps: added to the denominator. ``RandomFeatures`` and ``Learned`` go without the default.
        scale: multiplies φ(q); it is no softmax temperature. By default 1 when normalising, else
            ``K ** -0.5``.
        key_padding_mask: bool ``[B, T]``, True for the keys and values to ignore.
        cu_seqlens: ``[N + 1]`` offsets of N sequences packed into a batch of one.
        log_decay: g ≤ 0. Before a token writes, S and z are multiplied by ``exp(g)``. ``[H]``,
            ``[B, H, T]`` per token, or ``[B, H, T, K]`` per channel. Causal only.
        beta: ``[B, H, T]``, for the delta rule: a token writes ``β·(v - Sᵀφ(k))`` in place of v.
            Causal only, with ``normalize=False``.

    Returns:
        ``[B, max(Hq, H), Tq, V]``, in the query's dtype and memory order.
    """
    if type(eps) is not float or (scale is not None and type(scale) is not float):
        eps, scale = as_floats(eps=eps, scale=scale)
    if is_exponential(feature_map):
        return _with_exponential_map(
            linear_attention,
            query,
            key,
            value,
            is_causal=is_causal,
            feature_map=feature_map,
            normalize=normalize,
            eps=eps,
            scale=scale,
            key_padding_mask=key_padding_mask,
            cu_seqlens=cu_seqlens,
            log_decay=log_decay,
            beta=beta,
        )
    query, key, feature_map = plain_arguments(query, key, feature_map, key_padding_mask, cu_seqlens)
    if key_padding_mask is None and cu_seqlens is None and log_decay is None and beta is None:
        # Converting defaults would take a fifth of a tiny call's time.
        if scale is None and eps == 1e-6 and normalize is True and feature_map == "elu":
            return _attention(query, key, value, is_causal)
        return _attention(query, key, value, is_causal, feature_map, normalize, eps, scale)
    return _attention(
        query,
        key,
        value,
        is_causal,
        feature_map,
        normalize,
        eps,
        scale,
        key_padding_mask,
        cu_seqlens,
        log_decay,
        beta,
    )


@scripted_as(scriptable.linear_attention_with_state)
def linear_attention_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: tuple[Tensor, Tensor] | None = None,
    *,
    feature_map: FeatureMap = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
) -> tuple[Tensor, State]:
    """Continue causal :func:`linear_attention` from ``state``; return the output and a new state.

    S and z start from ``state`` in place of zeros. It is left as it was, and gradients pass into
    and out of both states. The other arguments are those of :func:`linear_attention`, with Tq = T.

    Args:
        state: S, ``[N, H, K, V]``, and z, ``[N, H, K]``, as in :class:`State`. N is B, or the
            number of packed sequences. None is zeros.

    Returns:
        The output, ``[B, max(Hq, H), T, V]``, and the :class:`State` after the last token.
    """
    if type(eps) is not float or (scale is not None and type(scale) is not float):
        eps, scale = as_floats(eps=eps, scale=scale)
    if is_exponential(feature_map):
        return _with_exponential_map(
            linear_attention_with_state,
            query,
            key,
            value,
            state,
            feature_map=feature_map,
            normalize=normalize,
            eps=eps,
            scale=scale,
            key_padding_mask=key_padding_mask,
            cu_seqlens=cu_seqlens,
            log_decay=log_decay,
            beta=beta,
        )
    query, key, feature_map = plain_arguments(query, key, feature_map, key_padding_mask, cu_seqlens)
    kv, z = (None, None) if state is None else _unpack(state)
    out, kv, z = _attention_with_state(
        query,
        key,
        value,
        kv,
        z,
        feature_map,
        normalize,
        eps,
        scale,
        key_padding_mask,
        cu_seqlens,
        log_decay,
        beta,
    )
    return out, State(kv, z)


@scripted_as(scriptable.decode_step)
def decode_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: tuple[Tensor, Tensor],
    *,
    feature_map: FeatureMap = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """Attend from T new tokens, usually one, and update ``state`` in place.

    For each token ``S ← S + φ(k)vᵀ`` and ``z ← z + φ(k)``, and then its query reads both. The
    output and the options, the gates among them, are those of :func:`linear_attention`. It is not
    differentiable.

    Every step in linattn takes the keywords from ``slots`` on. All but ``dry_run`` are int32 or
    int64 tensors, or lists, with a number for each of the N sequences.

    Args:
        query, key, value: ``[B, Hq, T, K]``, ``[B, Hk, T, K]`` and ``[B, H, T, V]``.
        state: S, ``[N, H, K, V]``, and z, ``[N, H, K]``, as in :class:`State`. Both may be
            bfloat16 or float16 in place of float32.
        slots: the state is then a pool with any number of rows, and sequence n's state is written
            to row ``slots[n]``. A negative slot skips the sequence, and gives 0.
        cu_seqlens: ``[N + 1]`` offsets of N sequences packed into a batch of one. Otherwise N is B.
        read_slots: the row that each starts from, by default its slot. Negative is the empty
            state. They may repeat, but may not name a row that another sequence writes.
        snapshot_at, snapshot_slots: the state after that many of the sequence's tokens is also
            written to that row. Negative is none.
        accepted: advance each state by only that many of its tokens. The output then has T = 0.
        dry_run: give the output, and write no state.

    Returns:
        ``[B, max(Hq, H), T, V]``.
    """
    if type(eps) is not float or (scale is not None and type(scale) is not float):
        eps, scale = as_floats(eps=eps, scale=scale)
    if is_exponential(feature_map):
        return _with_exponential_map(
            partial(decode_step, slots=slots, **serving),
            query,
            key,
            value,
            state,
            feature_map=feature_map,
            normalize=normalize,
            eps=eps,
            scale=scale,
            key_padding_mask=key_padding_mask,
            log_decay=log_decay,
            beta=beta,
        )
    query, key, feature_map = plain_arguments(query, key, feature_map, key_padding_mask, None)
    kv, z = _unpack(state)
    return _decode_step(
        query,
        key,
        value,
        kv,
        z,
        feature_map,
        normalize,
        eps,
        scale,
        key_padding_mask,
        log_decay,
        beta,
        slots,
        **serving,
    )
