"""Mamba-3's recurrence in plain PyTorch, one token at a time."""

import torch
from torch import Tensor

from linattn._ops.mamba3_states import Mamba3State
from linattn.reference._scans import common_state_dtype, scan_tokens


def mamba3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    dt: Tensor,
    lam: Tensor,
    scale: float | None = 1.0,
    initial_state: Mamba3State | tuple[Tensor, Tensor, Tensor] | None = None,
    output_final_state: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Mamba3State | None]:
    """See :func:`linattn.models.mamba3`."""
    heads, key_dim, value_dim = v.size(-2), k.size(-1), v.size(-1)
    factor = key_dim**-0.5 if scale is None else scale
    shapes = [torch.Size((heads, key_dim, value_dim)), k.shape[2:], v.shape[2:]]
    sizes = [x.numel() for x in shapes]  # of the fields, which the loop carries in one row
    out_shape = (*v.shape[:-2], max(q.size(-2), heads), value_dim)

    def by_head(x: Tensor, like: Tensor, count: int = heads) -> Tensor:
        """One token of ``like`` as ``[count, R, D]``."""
        x = x.reshape(-1, *like.shape[-2:]).transpose(0, 1)
        return x.repeat_interleave(count // like.size(-2), 0)

    def step(row: Tensor, _: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
        s, earlier_key, earlier_value = row.split(sizes)
        query, key, value = token[:3]
        g, dt, lam = (x[:, None, None] for x in token[3:])
        earlier = by_head(earlier_key, k).mT @ by_head(earlier_value, v)
        own = by_head(key, k).mT @ by_head(value, v)
        s = g.exp() * (s.view(shapes[0]) + (1 - lam) * dt * earlier) + lam * dt * own
        out = by_head(query, q, out_shape[-2]) @ s.repeat_interleave(out_shape[-2] // heads, 0)
        return factor * out.transpose(0, 1).flatten(), torch.cat([s.flatten(), key, value])

    tokens = [x.flatten(2).contiguous() for x in (v.new_zeros(out_shape), q, k, v, g, dt, lam)]
    empty = v.new_zeros(sum(sizes), dtype=common_state_dtype(q, k, v))
    first = None if initial_state is None else torch.cat([x.flatten(1) for x in initial_state], 1)
    out, rows = scan_tokens(step, tokens, empty, first, key_padding_mask, cu_seqlens)
    fields = [x.unflatten(1, shape) for x, shape in zip(rows.split(sizes, 1), shapes, strict=True)]
    return out.view(out_shape), Mamba3State(*fields) if output_final_state else None
