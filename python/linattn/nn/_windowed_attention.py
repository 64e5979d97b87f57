import math

import torch
from torch import Tensor, nn

from linattn import _window_parts as parts
from linattn._functional import FeatureMap, scripted_too
from linattn._window_state import WindowState
from linattn._windowed import windowed_attention_with_state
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
