from typing import Any

import torch
from torch import Tensor, nn

from linattn._core.dtypes import pool_dtype, widen
from linattn._core.fsdp import call_for_shape
from linattn._core.kinds import check_integers, check_sizes, check_tensors
from linattn._core.padding import skipped_tokens
from linattn._ops.linear import project
from linattn._ops.states import State, WindowState
from linattn.nn._options import WithOptions, merge_heads, split_heads
from linattn.nn._parameters import reset_submodules
from linattn.nn._serving import Pending, Vector, read_pending, vector


class ProjectedAttention(WithOptions, nn.Module):
    """The four projections around a self-attention."""

    # A quantised or wrapped projection has no such weight, and must not stop TorchScript.
    __constants__ = (*WithOptions.__constants__, "_has_key_weight")  # type: ignore[assignment]
    __jit_unused_properties__ = (*WithOptions.__jit_unused_properties__, "_has_key_weight")  # type: ignore[assignment]

    @property
    def _has_key_weight(self) -> bool:
        return isinstance(getattr(self.k_proj, "weight", None), Tensor)

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_kv_heads: int | None,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_integers(embed_dim=embed_dim, num_heads=num_heads, num_kv_heads=num_kv_heads)
        if not 0 < num_heads <= embed_dim or embed_dim % num_heads != 0:
            raise ValueError(
                f"linattn: num_heads must divide embed_dim, {embed_dim}, got {num_heads}"
            )
        if num_kv_heads <= 0 or num_heads % num_kv_heads != 0:
            raise ValueError(
                f"linattn: num_kv_heads must divide num_heads, {num_heads}, got {num_kv_heads}"
            )
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_dim = embed_dim // num_heads

        kv_dim = num_kv_heads * self.head_dim
        self.q_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)
        self.k_proj = nn.Linear(embed_dim, kv_dim, bias, device, dtype)
        self.v_proj = nn.Linear(embed_dim, kv_dim, bias, device, dtype)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)

    def reset_parameters(self) -> None:
        """Draw every parameter anew, those of the projections and the feature map too."""
        reset_submodules(self)

    def verify(
        self,
        x: Tensor,
        state: State | WindowState,
        slots: Vector | None = None,
        *,
        key_padding_mask: Tensor | None = None,
    ) -> tuple[Tensor, Pending]:
        """The output of ``step_`` without its update, and what :meth:`commit_` needs.

        x is ``[B, T, E]``. Slots may repeat, since nothing is written.
        """
        q, k, v = self._project(x)
        slots = vector("slots", slots, x)
        out = self._step_projected(
            q, k, v, state, key_padding_mask=key_padding_mask, slots=slots, dry_run=True
        )
        return self._merge_step(out.to(q.dtype), slots, None), Pending((q, k, v), key_padding_mask)

    def commit_(
        self,
        pending: Pending,
        state: State | WindowState,
        accepted: Vector,
        slots: Vector | None = None,
    ) -> None:
        """Advance sequence b's state by the first ``accepted[b]`` tokens of :meth:`verify`."""
        (q, k, v), options = read_pending(pending, 3, accepted, slots)
        self._step_projected(q, k, v, state, **options)

    def _step_projected(
        self, q: Tensor, k: Tensor, v: Tensor, state: Any, **serving: Any
    ) -> Tensor:
        """The layer's functional step, with the layer's options."""
        raise NotImplementedError

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            check_tensors(x=x)
        if x.dim() != 3 or x.size(2) != self.embed_dim:
            raise ValueError(
                f"linattn: x must have shape [B, T, {self.embed_dim}], got {list(x.shape)}"
            )
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        else:  # TorchScript cannot pass a module to a function
            q, k, v = project(self.q_proj, x), project(self.k_proj, x), project(self.v_proj, x)
        size = self.head_dim
        return split_heads(q, size), split_heads(k, size), split_heads(v, size)

    def _merge(self, out: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self.out_proj(merge_heads(out))
        else:
            return project(self.out_proj, merge_heads(out))

    def _merge_step(self, out: Tensor, slots: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
        """:meth:`_merge`, with 0 for skipped sequences and past the last packed one."""
        y = self._merge(out)
        skipped = skipped_tokens(y, None, slots, cu_seqlens)
        return y if skipped is None else y.masked_fill(skipped.unsqueeze(2), 0.0)

    def _empty_state(self, n: int, normalize: bool, dtype: torch.dtype | None = None) -> State:
        """Zeros for n sequences, on the layer's device. ``dtype`` is that of ``init_state``."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            check_sizes(n=n)
        elif n < 0:
            raise ValueError(f"linattn: n must not be negative, got {n}")
        if self._has_key_weight:
            weight = self.k_proj.weight  # under FSDP, its new_zeros would be a DTensor
            shape = [1, self.num_kv_heads, 1, self.head_dim]
            key = torch.zeros(shape, dtype=weight.dtype, device=weight.device)
        else:
            raise RuntimeError(
                "linattn: init_state needs k_proj.weight for its device and dtype; "
                "step on no tokens gives the same state"
            )
        shape = [n, self.num_kv_heads, self._count_features(key), self.head_dim]
        kv = key.new_zeros(shape, dtype=pool_dtype(widen(key).dtype, dtype))
        return State(kv, kv.new_zeros([n, self.num_kv_heads, kv.size(2) if normalize else 0]))

    def _count_features(self, key: Tensor) -> int:
        if isinstance(self.feature_map, str):
            return key.size(3)
        elif torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self.feature_map(key).size(3)
        else:  # TorchScript compiles only the branch that applies
            return call_for_shape(self.feature_map, key).size(3)
