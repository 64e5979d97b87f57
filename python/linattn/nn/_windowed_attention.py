import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from linattn._core.kinds import check_sizes
from linattn._core.torchscript import Output, refuse_state_if_scripting, scripted_too
from linattn._ops import window_calls as calls
from linattn._ops.features import FeatureMap
from linattn._ops.sinks import record_sinks
from linattn._ops.states import WindowState
from linattn._ops.window import (
    windowed_attention,
    windowed_attention_with_state,
    windowed_decode_step,
)
from linattn.nn._options import stored_float
from linattn.nn._parameters import WithGates, wide_parameter
from linattn.nn._projected import ProjectedAttention
from linattn.nn._serving import Vector, vector


class WindowedAttention(ProjectedAttention, WithGates):
    """:func:`linattn.windowed_attention` with its projections, from ``[B, T, E]`` to the same.

    The arguments are those of that function and of :class:`LinearAttention`. ``linear_log_weight``
    is where that parameter starts, for each head. By default it is ``-log(64 * head_dim)``, which
    with elu features leaves a window of 64 most of the weight over the first few thousand tokens.
    """

    _float32_names = ("linear_log_weight",)

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        window: int,
        sinks: int = 0,
        num_kv_heads: int | None = None,
        feature_map: FeatureMap = "elu",
        softmax_scale: float | None = None,
        linear_log_weight: float | None = None,
        eps: float = 1e-6,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, num_kv_heads, bias, device, dtype)
        check_sizes(window=window, sinks=sinks)
        self._set_feature_map(feature_map)
        self.window = window
        self.sinks = sinks
        self.softmax_scale = (
            None if softmax_scale is None else stored_float("softmax_scale", softmax_scale)
        )
        self.eps = stored_float("eps", eps)
        start = _default_start(self.head_dim) if linear_log_weight is None else linear_log_weight
        self._start = stored_float("linear_log_weight", start)
        self.linear_log_weight = wide_parameter(num_heads, device, dtype)
        self.reset_gates()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of 0.1.0 lack both, and those of 0.2.0 the start.
        super().__setstate__({"sinks": 0, "_start": _default_start(state["head_dim"])} | state)

    def reset_parameters(self) -> None:
        """Draw every parameter anew, and put ``linear_log_weight`` back where it started."""
        super().reset_parameters()
        self.reset_gates()

    def reset_gates(self) -> None:
        """Put ``linear_log_weight`` back where it started, and leave the submodules alone."""
        nn.init.constant_(self.linear_log_weight, self._start)

    def forward(
        self,
        x: Tensor,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        state: WindowState | None = None,
    ) -> Output:
        """Attend over ``x``, causally.

        Args:
            x: ``[B, T, E]``, as is the output.
            key_padding_mask: bool ``[B, T]``, True for the keys and values to ignore.
            cu_seqlens: ``[N + 1]`` offsets of N sequences packed into a batch of one.
            state: as for :meth:`step`. With one, the result is ``(y, new_state)``.
        """
        if state is not None:
            refuse_state_if_scripting()
            if not torch.jit.is_scripting():  # type: ignore[attr-defined]
                return self.step(x, state, key_padding_mask, cu_seqlens)
        q, k, v = self._project(x)
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            features, name, eps = self._features(q, k, None, key_padding_mask, cu_seqlens)
            tokens = _in_features_dtype(features, q, k, v)
            out = calls.attend(
                tokens[0],
                tokens[1],
                tokens[2],
                self.window,
                name,
                self.softmax_scale,
                self.linear_log_weight,
                eps,
                key_padding_mask,
                self.sinks,
                cu_seqlens,
                features,
            ).to(q.dtype)
        else:
            out = self._with_options(windowed_attention)(
                q, k, v, key_padding_mask=key_padding_mask, cu_seqlens=cu_seqlens
            )
        return self._merge(out)

    @scripted_too
    def step(
        self,
        x: Tensor,
        state: WindowState | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, WindowState]:
        """Continue from ``state`` over any number of tokens; return the output and a new state.

        Args:
            x, key_padding_mask, cu_seqlens: as for :meth:`forward`.
            state: for N sequences, ``num_kv_heads`` heads and this window and sinks;
                :class:`WindowState` has the shapes. None is the state before any token.
        """
        q, k, v = self._project(x)
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            held = calls.held_keys(k, state)
            features, name, eps = self._features(q, k, held, key_padding_mask, cu_seqlens)
            tokens = _in_features_dtype(features, q, k, v)
            out, new_state = calls.attend_with_state(
                tokens[0],
                tokens[1],
                tokens[2],
                state,
                self.window,
                name,
                self.softmax_scale,
                self.linear_log_weight,
                eps,
                key_padding_mask,
                self.sinks,
                cu_seqlens,
                features,
            )
        else:
            out, new_state = self._with_options(windowed_attention_with_state)(
                q, k, v, state, key_padding_mask=key_padding_mask, cu_seqlens=cu_seqlens
            )
        return self._merge(out.to(q.dtype)), new_state

    @scripted_too
    def step_(
        self,
        x: Tensor,
        state: WindowState,
        key_padding_mask: Tensor | None = None,
        slots: Vector | None = None,
        cu_seqlens: Vector | None = None,
        read_slots: Vector | None = None,
        snapshot_at: Vector | None = None,
        snapshot_slots: Vector | None = None,
    ) -> Tensor:
        """Take any number of tokens, and update ``state`` in place. Not differentiable.

        The arguments are those of :meth:`LinearAttention.step_`.
        """
        q, k, v = self._project(x)
        rows, offsets = vector("slots", slots, x), vector("cu_seqlens", cu_seqlens, x)
        read_rows = vector("read_slots", read_slots, x)
        positions = vector("snapshot_at", snapshot_at, x)
        snapshot_rows = vector("snapshot_slots", snapshot_slots, x)
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            keys, held = calls.keys_of_step(
                k, state, self.window, self.sinks, rows, read_rows, offsets
            )
            features, name, eps = self._features(q, keys, held, key_padding_mask, offsets)
            tokens = _in_features_dtype(features, q, k, v)
            out = calls.step(
                tokens[0],
                tokens[1],
                tokens[2],
                state,
                self.window,
                name,
                self.softmax_scale,
                self.linear_log_weight,
                eps,
                key_padding_mask,
                self.sinks,
                rows,
                features,
                offsets,
                read_rows,
                positions,
                snapshot_rows,
            )
        else:
            out = self._step_projected(
                q,
                k,
                v,
                state,
                key_padding_mask=key_padding_mask,
                slots=rows,
                cu_seqlens=offsets,
                read_slots=read_rows,
                snapshot_at=positions,
                snapshot_slots=snapshot_rows,
            )
        return self._merge_step(out.to(q.dtype), rows, offsets)

    @scripted_too
    def init_state(self, n: int, dtype: torch.dtype | None = None) -> WindowState:
        """The state of ``n`` sequences before any token, on the layer's device.

        A ``dtype`` of bfloat16 or float16 makes a pool for the in-place calls only.
        """
        kv, z = self._empty_state(n, True, dtype)
        key = kv.new_zeros([n, self.num_kv_heads, self.sinks + self.window, self.head_dim])
        state = WindowState(kv, z, key, torch.zeros_like(key), kv.new_zeros([n], dtype=torch.int64))
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            state = record_sinks(state, self.sinks)
        return state

    def extra_repr(self) -> str:
        sinks = f", sinks={self.sinks}" if self.sinks else ""
        return f"{self.embed_dim}, {self.num_heads}, window={self.window}{sinks}"

    def _step_projected(
        self, q: Tensor, k: Tensor, v: Tensor, state: Any, **serving: Any
    ) -> Tensor:
        return self._with_options(windowed_decode_step)(q, k, v, state, **serving)

    def _with_options(self, call: Callable[..., Any]) -> Callable[..., Any]:
        names = ("window", "sinks", "feature_map", "softmax_scale", "linear_log_weight", "eps")
        return partial(call, **{name: getattr(self, name) for name in names})

    def _features(
        self,
        q: Tensor,
        k: Tensor,
        held: Tensor | None,
        key_padding_mask: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> tuple[calls.Features, str, float]:
        """``features``, ``feature_map`` and ``eps`` for TorchScript, where a function cannot be
        given a callable map."""
        features: calls.Features = (None, None, None)
        if isinstance(self.feature_map, str):
            return features, self.feature_map, self.eps
        else:  # TorchScript compiles only the branch that applies
            is_linear = self.window + self.sinks == 0
            of_q, of_k, _, name, eps = self._operands(
                q, k, q[:0], is_linear, key_padding_mask, cu_seqlens
            )
            if held is not None:
                held = self._operands(q[:0], held, q[:0], False, None, None)[1]
            features = (of_q, of_k, held)
            return features, name, eps


def _default_start(head_dim: int) -> float:
    return -math.log(64 * head_dim)


def _in_features_dtype(features: calls.Features, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Float16 tokens follow their features into float32."""
    of_q = features[0]
    return [x if of_q is None else x.to(of_q.dtype) for x in [q, k, v]]
