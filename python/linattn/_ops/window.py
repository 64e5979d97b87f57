"""Softmax over the first and the last few tokens, and linear attention over all between."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import as_floats
from linattn._core.dtypes import autocast, widen, without_autocast
from linattn._core.kinds import check_optional_tensors, check_tensors, reword
from linattn._core.padding import zero_ignored
from linattn._core.serving import Integers, Serving, as_step, as_vector, read_serving
from linattn._core.torchscript import scripted_as
from linattn._ops import window_calls as calls
from linattn._ops.features import (
    FeatureMap,
    SeparateMaps,
    map_features,
    map_keys,
    name_of_applied_map,
)
from linattn._ops.sinks import check_sinks, record_sinks, recorded_sinks
from linattn._ops.states import WindowState

_WIDEST = 1 << 60  # stands for any window beyond the length, math.inf included
_step = as_step(torch.ops.linattn.windowed_decode_step.default)


@scripted_as(calls.attend)
def windowed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    window: int,
    sinks: int = 0,
    feature_map: FeatureMap | None = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Causal softmax over the first ``sinks`` and the last ``window`` tokens, and linear attention
    over all between them, under one denominator.

    ``out[t] = Σ_j w[t, j]·v[j] / Σ_j w[t, j]`` over the tokens j ≤ t, where the weight is
    ``exp(softmax_scale·q·k)`` for a sink or a token in t's window, and otherwise
    ``exp(linear_log_weight)·φ(q)·φ(k)``. Shared heads, ``key_padding_mask`` and ``cu_seqlens`` are
    as for :func:`linear_attention`.

    Args:
        query, key, value: ``[B, Hq, T, K]``, ``[B, Hk, T, K]`` and ``[B, H, T, V]``.
        window: counted in unmasked tokens, a query's own included. With ``window >= T`` this is
            causal softmax attention, and with 0 and no sinks it is causal linear attention.
        sinks: so many of a sequence's first unmasked tokens stay in the softmax part for good.
        feature_map: φ, as for :func:`linear_attention`. None leaves the linear part out.
        softmax_scale: acts on q and k before φ. By default ``K ** -0.5``.
        linear_log_weight: a float, or a differentiable tensor with one entry per head. At 0, elu
            features soon outweigh the window; :class:`linattn.nn.WindowedAttention` learns it.
        eps: added to the denominator if ``window`` and ``sinks`` are both 0.

    Returns:
        A contiguous ``[B, max(Hq, H), T, V]``, in the query's dtype.
    """
    if isinstance(window, float) and window > key.size(2):  # math.inf, as a rule
        window = _WIDEST
    if isinstance(window, int) and window > _WIDEST:  # sys.maxsize, or beyond int64
        window = _WIDEST
    return _run(
        calls.attend,
        query,
        key,
        value,
        None,
        window,
        sinks,
        feature_map,
        softmax_scale,
        eps,
        linear_log_weight=linear_log_weight,
        key_padding_mask=key_padding_mask,
        cu_seqlens=cu_seqlens,
    )


@scripted_as(calls.attend_with_state)
def windowed_attention_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: WindowState | None = None,
    *,
    window: int,
    sinks: int = 0,
    feature_map: FeatureMap | None = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, WindowState]:
    """Continue :func:`windowed_attention` from ``state``; return the output and a new state.

    It takes any number of tokens and leaves ``state`` alone. Gradients pass through both states.
    :class:`WindowState` has their shapes, where N is B or the number of packed sequences. None is
    the state before any token.
    """
    if state is not None:
        _check_state(state, window, sinks)
        _check_fields(state)
    out, new_state = _run(
        calls.attend_with_state,
        query,
        key,
        value,
        state,
        window,
        sinks,
        feature_map,
        softmax_scale,
        eps,
        linear_log_weight=linear_log_weight,
        key_padding_mask=key_padding_mask,
        cu_seqlens=cu_seqlens,
    )
    return out, record_sinks(new_state, sinks)


@scripted_as(calls.step)
def windowed_decode_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: WindowState,
    *,
    window: int,
    sinks: int = 0,
    feature_map: FeatureMap | None = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """Attend from T new tokens, and update ``state`` in place. It is not differentiable.

    The tensors, the options and the output are those of :func:`windowed_attention`. ``slots`` and
    the keywords after it are as for :func:`decode_step`. The state's four floating tensors may all
    be bfloat16 or float16 in place of float32.
    """
    _check_state(state, window, sinks)
    is_named = feature_map is None or type(feature_map) is str
    is_plain = type(window) is type(sinks) is int and type(eps) is float
    if is_named and is_plain and (softmax_scale is None or type(softmax_scale) is float):
        # Nothing needs preparing, and _run would take as long as the kernel of a small window.
        weight, head_weights = calls.split_log_weight(linear_log_weight, query)
        options = (window, sinks, feature_map, softmax_scale, weight, eps, key_padding_mask, slots)
        return _step(query, key, value, *state, *options, head_weights, None, None, True, **serving)
    return _run(
        calls.step,
        query,
        key,
        value,
        state,
        window,
        sinks,
        feature_map,
        softmax_scale,
        eps,
        linear_log_weight=linear_log_weight,
        key_padding_mask=key_padding_mask,
        slots=as_vector("slots", slots, query),
        **read_serving(serving, query),
    )


def _check_state(state: object, window: int, sinks: int) -> None:
    if not isinstance(state, WindowState):
        raise TypeError(f"linattn: state must be a WindowState, got {type(state).__name__}")
    if recorded_sinks(state) == sinks or not isinstance(sinks, Integral):
        return
    if isinstance(state.key, Tensor) and [x - sinks for x in state.key.shape[2:3]] == [window]:
        check_sinks(state, sinks)  # the operator refuses every other mismatch, by its shapes


def _run(
    call: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: WindowState | None,
    window: int,
    sinks: int,
    feature_map: FeatureMap | SeparateMaps | None,
    softmax_scale: float | Tensor | None,
    eps: float,
    **options: Any,
) -> Any:
    """Run ``call``, one of :mod:`window_calls`.

    The operators take only a named φ and a float scale. So a callable φ is applied here, and its
    features are passed beside q and k. A tensor scale is multiplied into the query, and the
    unscaled query is then passed as what φ acts on.
    """
    for name, size in (("window", window), ("sinks", sinks)):
        if type(size) is not int and not hasattr(size, "__index__"):
            raise TypeError(f"linattn: {name} must be an int, got {size!r}")
    if type(eps) is not float:
        (eps,) = as_floats(eps=eps)
    rest = (window,) if call is calls.attend else (state, window)
    features: calls.Features = (None, None, None)
    is_named = feature_map is None or isinstance(feature_map, str)
    if is_named and not isinstance(softmax_scale, Tensor):
        arguments = (query, key, value, *rest, feature_map, softmax_scale)
        try:
            return call(*arguments, eps=eps, sinks=sinks, **options)
        except RuntimeError as error:
            reword(error)

    check_tensors(query=query, key=key, value=value)
    rows = {name: options.get(name) for name in ("slots", "read_slots", "cu_seqlens")}
    check_optional_tensors(**rows)
    _check_fields(state)
    query, key, value = map(autocast, (query, key, value))
    dtype = query.dtype
    for name, x in (("key", key), ("value", value)):
        if x.dtype != dtype:
            raise TypeError(f"linattn: {name} must have query's dtype, {dtype}, got {x.dtype}")
    if isinstance(softmax_scale, Tensor):
        query, key, value = map(widen, (query, key, value))
    tokens = zero_ignored(query, key, options["key_padding_mask"], rows["cu_seqlens"])
    if not is_named:
        if call is calls.step and state is not None:
            keys, held = calls.keys_of_step(tokens[1], state, window, sinks, **rows)
        else:
            keys, held = tokens[1], calls.held_keys(key, state)
        features, eps = _features(feature_map, tokens[0], keys, held, window + sinks, eps)
        feature_map = name_of_applied_map()
    if isinstance(softmax_scale, Tensor):  # it may need a gradient, or differ from head to head
        query, softmax_scale = (tokens[0] * softmax_scale).to(query.dtype), 1.0
        if feature_map is not None:
            unscaled = tokens[0] if features[0] is None else features[0]
            features = (unscaled.expand(*query.shape[:3], -1), *features[1:])
    if features[0] is not None:
        query, key, value = (x.to(features[0].dtype) for x in (query, key, value))
    arguments = (query, key, value, *rest, feature_map, softmax_scale)
    try:
        with without_autocast(query):
            result = call(*arguments, eps=eps, sinks=sinks, features=features, **options)
    except RuntimeError as error:
        reword(error)
    return result.to(dtype) if isinstance(result, Tensor) else (result[0].to(dtype), result[1])


def _check_fields(state: WindowState | None) -> None:
    """For the calls that read a state's fields before the operator does."""
    if state is not None:
        check_tensors(**{f"state.{name}": x for name, x in zip(state._fields, state, strict=True)})


def _features(
    feature_map: Any, query: Tensor, key: Tensor, held: Tensor | None, softmax_keys: int, eps: float
) -> tuple[calls.Features, float]:
    """φ of the query, the key and the state's keys ``held``, and the eps to go with them.

    The call runs in the features' dtype. ``softmax_keys`` is ``window + sinks``.
    """
    if not isinstance(feature_map, SeparateMaps) and not callable(feature_map):
        raise TypeError(
            f"linattn: feature_map must be a name, a callable or None, got {feature_map!r}"
        )
    # Beside a softmax part the size of φ(q) matters, and eps is not used.
    of_query, of_key, eps = map_features(feature_map, query, key, query, softmax_keys == 0, eps)
    is_widened = query.dtype == torch.float16 and of_query.dtype != torch.float16
    dtype = torch.float32 if is_widened else query.dtype
    of_held = None if held is None else map_keys(feature_map, held).to(dtype)
    return (of_query.to(dtype), of_key.to(dtype), of_held), eps
