"""Softmax over the last few tokens and linear attention over all earlier ones."""

import torch
from torch import Tensor

from linattn import _window_parts as parts
from linattn._exponential import Exponential, map_tokens
from linattn._functional import FeatureMap, check_constants, map_features, scripted_as
from linattn._transforms import autocast, without_autocast
from linattn._window_state import WindowState


def _scriptable_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: WindowState | None = None,
    window: int = -1,
    feature_map: str = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
) -> tuple[Tensor, WindowState]:
    parts.check(query, key, value, state, window, feature_map, eps, key_padding_mask)
    history = parts.extend(state, key, value, key_padding_mask)
    return parts.attend(
        query, history, query, history.key, feature_map, state, window, softmax_scale,
        _as_vector(linear_log_weight, history.key), eps,
    )  # fmt: skip


def _scriptable(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int,
    feature_map: str = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
) -> Tensor:
    return _scriptable_with_state(
        query, key, value, None, parts.stateless_window(window, key), feature_map, softmax_scale,
        linear_log_weight, eps, key_padding_mask,
    )[0]  # fmt: skip


def _as_vector(weight: float | Tensor, like: Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return torch.atleast_1d(weight)
    return like.new_full([1], weight)


@scripted_as(_scriptable)
def windowed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    window: int,
    feature_map: FeatureMap = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
) -> Tensor:
    """Causal softmax over the last ``window`` tokens and linear attention over all earlier ones,
    under one denominator.

    The tensors, ``feature_map`` and ``key_padding_mask`` are as for :func:`linear_attention`.

    Args:
        window: counted in unmasked tokens, a query's own included. With ``window >= T`` this is
            causal softmax attention, and with 0 it is causal linear attention.
        softmax_scale: a key in the window weighs ``exp(softmax_scale·q·k)``, on q and k before φ.
            By default ``K ** -0.5``.
        linear_log_weight: an earlier key weighs ``exp(linear_log_weight)·φ(q)·φ(k)``. A float, or
            a differentiable tensor with one entry per head. At 0, elu features soon drown the
            window; :class:`linattn.nn.WindowedAttention` learns it.
        eps: added to the denominator at ``window=0`` only, as in :func:`linear_attention`.
    """
    return windowed_attention_with_state(
        query, key, value, window=parts.stateless_window(window, key), feature_map=feature_map,
        softmax_scale=softmax_scale, linear_log_weight=linear_log_weight, eps=eps,
        key_padding_mask=key_padding_mask,
    )[0]  # fmt: skip


@scripted_as(_scriptable_with_state)
def windowed_attention_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: WindowState | None = None,
    *,
    window: int,
    feature_map: FeatureMap = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
) -> tuple[Tensor, WindowState]:
    """Continue :func:`windowed_attention` from ``state``; return the output and a new state.

    It takes any number of tokens and leaves ``state`` alone. Gradients pass through both states.
    """
    if state is not None and not isinstance(state, WindowState):
        raise TypeError(f"linattn: state must be a WindowState, got {type(state).__name__}")
    if isinstance(window, float):
        raise TypeError(f"linattn: window must be an int, got {window}")
    check_constants(eps=eps)
    query, key, value = map(autocast, (query, key, value))
    named = feature_map if isinstance(feature_map, str) else "identity"
    parts.check(query, key, value, state, window, named, eps, key_padding_mask)
    history = parts.extend(state, key, value, key_padding_mask)
    all_keys = history.key.to(key.dtype)
    if isinstance(feature_map, Exponential):
        # Beside a window the size of φ(q) matters, and eps is not used.
        mapped = map_tokens(feature_map, query, all_keys, value, window == 0, eps)
        features, eps = (mapped.query, mapped.key, "identity"), mapped.eps
    else:
        features = map_features(query, all_keys, feature_map, None, None)
    weight = _as_vector(linear_log_weight, history.key)
    with without_autocast(query):
        return parts.attend(query, history, *features, state, window, softmax_scale, weight, eps)
