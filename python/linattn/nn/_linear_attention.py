from typing import Any

import torch
from torch import Tensor

from linattn._core.dtypes import cast
from linattn._core.torchscript import Output, refuse_state_if_scripting, scripted_too
from linattn._ops.attention import decode_step, linear_attention, linear_attention_with_state
from linattn._ops.features import FeatureMap
from linattn._ops.states import State
from linattn.nn._projected import ProjectedAttention
from linattn.nn._serving import Vector, vector

_OPTIONS = ("feature_map", "normalize", "eps", "scale")


class LinearAttention(ProjectedAttention):
    """Multi-head linear self-attention with its projections, from ``[B, T, E]`` to ``[B, T, E]``.

    ``y = out_proj(linear_attention(q_proj(x), k_proj(x), v_proj(x)))``, with the projections split
    into heads for :func:`linattn.linear_attention`.

    Args:
        embed_dim: E.
        num_heads: query heads, each of size ``embed_dim // num_heads``.
        is_causal: whether a token sees only itself and earlier ones.
        num_kv_heads: key and value heads, a divisor of ``num_heads``; by default all of them.
        feature_map, normalize, eps, scale: as for :func:`linattn.linear_attention`. A feature map
            that is a module becomes a submodule.
        bias: whether the projections have biases.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        is_causal: bool,
        num_kv_heads: int | None = None,
        feature_map: FeatureMap = "elu",
        normalize: bool = True,
        eps: float = 1e-6,
        scale: float | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, num_kv_heads, bias, device, dtype)
        self.is_causal = is_causal
        self._set_options(feature_map, normalize, eps, scale)

    def forward(
        self,
        x: Tensor,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        state: State | None = None,
    ) -> Output:
        """Attend over ``x``.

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
        query, key, value = self._project(x)
        q, k, v, feature_map, eps = self._operands(
            query, key, value, self.normalize, key_padding_mask, cu_seqlens
        )
        out = linear_attention(
            q,
            k,
            v,
            is_causal=self.is_causal,
            feature_map=feature_map,
            normalize=self.normalize,
            eps=eps,
            scale=self.scale,
            key_padding_mask=key_padding_mask,
            cu_seqlens=cu_seqlens,
        )
        return self._merge(out.to(query.dtype))

    @scripted_too
    def step(
        self,
        x: Tensor,
        state: State | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Continue from ``state`` over any number of tokens; return the output and a new state.

        Args:
            x, key_padding_mask, cu_seqlens: as for :meth:`forward`.
            state: ``kv`` is ``[N, num_kv_heads, K, head_dim]`` and ``z`` ``[N, num_kv_heads, K]``,
                for N sequences and K features. None is the state before any token.
        """
        self._require_causal()
        query, key, value = self._project(x)
        q, k, v, feature_map, eps = self._operands(
            query, key, value, self.normalize, key_padding_mask, cu_seqlens
        )
        out, new_state = linear_attention_with_state(
            q,
            k,
            v,
            state,
            feature_map=feature_map,
            normalize=self.normalize,
            eps=eps,
            scale=self.scale,
            key_padding_mask=key_padding_mask,
            cu_seqlens=cu_seqlens,
        )
        return self._merge(out.to(query.dtype)), new_state

    @scripted_too
    def step_(
        self,
        x: Tensor,
        state: State,
        key_padding_mask: Tensor | None = None,
        slots: Vector | None = None,
        cu_seqlens: Vector | None = None,
        read_slots: Vector | None = None,
        snapshot_at: Vector | None = None,
        snapshot_slots: Vector | None = None,
    ) -> Tensor:
        """Take any number of tokens, and update ``state`` in place. Not differentiable.

        Args:
            x, key_padding_mask, cu_seqlens: as for :meth:`forward`.
            state: as for :meth:`step`, or with ``slots`` of any N.
            slots: each sequence's row of the state. A negative slot skips the sequence, whose
                output is 0.
            read_slots, snapshot_at, snapshot_slots: as for :func:`linattn.decode_step`. These,
                ``slots`` and ``cu_seqlens`` are int32 or int64 tensors, or lists.
        """
        self._require_causal()
        query, key, value = self._project(x)
        rows, offsets = vector("slots", slots, x), vector("cu_seqlens", cu_seqlens, x)
        q, k, v, feature_map, eps = self._operands(
            query, key, value, self.normalize, key_padding_mask, offsets
        )
        out = decode_step(
            q,
            k,
            v,
            state,
            feature_map=feature_map,
            normalize=self.normalize,
            eps=eps,
            scale=self.scale,
            key_padding_mask=key_padding_mask,
            slots=rows,
            cu_seqlens=offsets,
            read_slots=vector("read_slots", read_slots, x),
            snapshot_at=vector("snapshot_at", snapshot_at, x),
            snapshot_slots=vector("snapshot_slots", snapshot_slots, x),
        )
        return self._merge_step(cast(out, query.dtype), rows, offsets)

    @scripted_too
    def init_state(self, n: int, dtype: torch.dtype | None = None) -> State:
        """The state of ``n`` sequences before any token, on the layer's device.

        A ``dtype`` of bfloat16 or float16 makes a pool for the in-place calls only.
        """
        self._require_causal()
        return self._empty_state(n, self.normalize, dtype)

    def extra_repr(self) -> str:
        named = f", feature_map={self.feature_map!r}" if isinstance(self.feature_map, str) else ""
        return f"{self.embed_dim}, {self.num_heads}, is_causal={self.is_causal}{named}"

    def _step_projected(
        self, q: Tensor, k: Tensor, v: Tensor, state: Any, **serving: Any
    ) -> Tensor:
        self._require_causal()
        options = {name: getattr(self, name) for name in _OPTIONS}
        return decode_step(q, k, v, state, **options, **serving)

    def _require_causal(self) -> None:
        if not self.is_causal:
            raise RuntimeError(
                "linattn: step, step_ and init_state need a layer made with is_causal=True, "
                "as does forward with a state"
            )
