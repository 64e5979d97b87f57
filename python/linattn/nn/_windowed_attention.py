import math

import torch
from torch import Tensor, nn

from linattn import _window_parts as parts
from linattn._functional import FeatureMap, scripted_too
from linattn._window_state import WindowState
from linattn._windowed import windowed_attention_with_state
from linattn.nn import _window_pool as pool
from linattn.nn._options import stored_float
from linattn.nn._projected import ProjectedAttention


class WindowedAttention(ProjectedAttention):
    """:func:`linattn.windowed_attention` with its projections, from ``[B, T, E]`` to the same.

    The arguments are those of that function and of :class:`LinearAttention`. ``linear_log_weight``
    is where that parameter starts, for each head. By default it is ``-log(64 * head_dim)``, which
    with elu features leaves a window of 64 most of the weight over the first few thousand tokens.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        window: int,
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
        if window < 0:
            raise ValueError(f"window must not be negative, got {window}")
        self._set_feature_map(feature_map)
        self.window = window
        self.softmax_scale = (
            None if softmax_scale is None else stored_float("softmax_scale", softmax_scale)
        )
        self.eps = stored_float("eps", eps)
        start = -math.log(64 * self.head_dim) if linear_log_weight is None else linear_log_weight
        self.linear_log_weight = nn.Parameter(
            torch.full(
                (num_heads,), stored_float("linear_log_weight", start), device=device, dtype=dtype
            )
        )

    def forward(self, x: Tensor, key_padding_mask: Tensor | None = None) -> Tensor:
        """Attend over ``x``, causally.

        Args:
            x: ``[B, T, E]``, as is the output.
            key_padding_mask: bool ``[B, T]``, True for the keys and values to ignore.
        """
        q, k, v = self._project(x)
        window = parts.stateless_window(self.window, k)
        return self._attend(q, k, v, None, window, key_padding_mask)[0]

    @scripted_too
    def step(
        self, x: Tensor, state: WindowState | None = None, key_padding_mask: Tensor | None = None
    ) -> tuple[Tensor, WindowState]:
        """Continue from ``state`` over any number of tokens; return the output and a new state.

        Args:
            x, key_padding_mask: as for :meth:`forward`.
            state: for B sequences, ``num_kv_heads`` heads and this window; :class:`WindowState` has
                the shapes. None is the state before any token.
        """
        q, k, v = self._project(x)
        return self._attend(q, k, v, state, self.window, key_padding_mask)

    @scripted_too
    def step_(
        self,
        x: Tensor,
        state: WindowState,
        key_padding_mask: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        """Take one token, and update ``state`` in place. Not differentiable.

        It runs :meth:`step` and copies the result into the state, so it saves no time.

        Args:
            x: ``[B, 1, E]``, as is the output.
            state: as for :meth:`step`, or with ``slots`` of any number of sequences.
            key_padding_mask: bool ``[B, 1]``, True where the state is to stay as it is.
            slots: int32 or int64 ``[B]``, each sequence's row of the state. A negative slot skips
                the sequence, whose output is 0.
        """
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            pool.check_type(state)
        q, k, v = self._project(x)
        if x.size(1) != 1:
            raise ValueError(
                f"linattn: step_ takes one token, got {x.size(1)} in x; step takes any number"
            )
        pool.check_state(state, q)
        if slots is None:
            out, new = self._attend(q, k, v, state, self.window, key_padding_mask)
            _refuse_gradient(out)
            pool.write(state, new)
            return out
        is_live = pool.has_row(x, state, key_padding_mask, slots)
        if x.size(0) == 0 or state.kv.size(0) == 0:
            return q.new_zeros(x.shape)
        rows, skipped = slots.long().masked_fill(~is_live, 0), ~is_live[:, None]
        mask = skipped if key_padding_mask is None else skipped | key_padding_mask
        out, new = self._attend(q, k, v, pool.read(state, rows), self.window, mask)
        _refuse_gradient(out)
        pool.write_rows(state, new, rows, is_live)
        return out.masked_fill(skipped[:, :, None], 0.0)

    @scripted_too
    def init_state(self, n: int) -> WindowState:
        """The state of ``n`` sequences before any token, on the layer's device."""
        kv, z = self._empty_state(n, True)
        key = kv.new_zeros([n, self.num_kv_heads, self.window, self.head_dim])
        return WindowState(kv, z, key, torch.zeros_like(key), kv.new_zeros([n], dtype=torch.int64))

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, window={self.window}"

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        state: WindowState | None,
        window: int,
        mask: Tensor | None,
    ) -> tuple[Tensor, WindowState]:
        # In TorchScript a function cannot be given the feature map.
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            parts.check(q, k, v, state, window, "identity", self.eps, mask)
            history = parts.extend(state, k, v, mask)
            q_features, k_features, _, fused, eps = self._operands(
                q, history.key.to(k.dtype), v, window == 0, None, None
            )
            out, new_state = parts.attend(
                q, history, q_features, k_features, fused, state, window, self.softmax_scale,
                self.linear_log_weight, eps,
            )  # fmt: skip
        else:
            out, new_state = windowed_attention_with_state(
                q, k, v, state, window=window, feature_map=self.feature_map, eps=self.eps,
                softmax_scale=self.softmax_scale, linear_log_weight=self.linear_log_weight,
                key_padding_mask=mask,
            )  # fmt: skip
        return self._merge(out), new_state


def _refuse_gradient(out: Tensor) -> None:
    if out.requires_grad:
        raise RuntimeError("linattn: step_ is not differentiable; call it under torch.no_grad()")
