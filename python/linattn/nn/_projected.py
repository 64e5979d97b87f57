import torch
from torch import Tensor, nn

from linattn.nn._options import WithOptions, merge_heads, split_heads


class ProjectedAttention(WithOptions, nn.Module):
    """The four projections around a self-attention."""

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
        if not 0 < num_heads <= embed_dim or embed_dim % num_heads != 0:
            raise ValueError(f"num_heads must divide embed_dim, {embed_dim}, got {num_heads}")
        if num_kv_heads <= 0 or num_heads % num_kv_heads != 0:
            raise ValueError(f"num_kv_heads must divide num_heads, {num_heads}, got {num_kv_heads}")
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_dim = embed_dim // num_heads

        kv_dim = num_kv_heads * self.head_dim
        self.q_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)
        self.k_proj = nn.Linear(embed_dim, kv_dim, bias, device, dtype)
        self.v_proj = nn.Linear(embed_dim, kv_dim, bias, device, dtype)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if x.dim() != 3 or x.size(2) != self.embed_dim:
            raise ValueError(
                f"linattn: x must have shape [B, T, {self.embed_dim}], got {list(x.shape)}"
            )
        return (
            split_heads(self.q_proj(x), self.head_dim),
            split_heads(self.k_proj(x), self.head_dim),
            split_heads(self.v_proj(x), self.head_dim),
        )

    def _merge(self, out: Tensor) -> Tensor:
        return self.out_proj(merge_heads(out))
