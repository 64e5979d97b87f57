"""The mLSTM in plain PyTorch, one token at a time."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from linattn._ops.states import MLSTMState
from linattn.reference._scans import common_state_dtype, scan_tokens


def mlstm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    i: Tensor,
    f: Tensor,
    scale: float | None = None,
    initial_state: MLSTMState | tuple[Tensor, Tensor, Tensor] | None = None,
    output_final_state: bool = False,
    *,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, MLSTMState | None]:
    """See :func:`linattn.models.mlstm`."""
    key_dim, (heads, value_dim) = k.size(3), v.shape[2:]
    out_heads = max(q.size(2), heads)
    factor = key_dim**-0.5 if scale is None else scale
    sizes = [key_dim * value_dim, key_dim, 1]  # a head's kv, z and m lie in one row

    def by_head(x: Tensor, wanted: int) -> Tensor:
        x = x.view(-1, key_dim)
        return x.repeat_interleave(wanted // x.size(0), 0).view(heads, -1, key_dim)

    def step(state: Tensor, _: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
        q, k = factor * by_head(token[0], out_heads), by_head(token[1], heads)
        v, i, f = (x.view(heads, 1, -1) for x in token[2:])
        kv, z, m = state[:, None].split(sizes, 2)
        carried = logsigmoid(f) + m
        m = torch.maximum(carried, i).clamp(min=-1e4)
        decay, weight = (carried - m).exp(), (i - m).exp()
        kv = decay * kv.view(heads, key_dim, value_dim) + weight * k.mT * v
        z = decay * z + weight * k
        # An infinite floor would give NaN for a gradient.
        floor = (-m).clamp(max=math.log(torch.finfo(m.dtype).max) - 1).exp()
        out = q @ kv / (torch.maximum((q @ z.mT).abs(), floor) + eps)
        return out.flatten(), torch.cat([x.flatten(1) for x in (kv, z, m)], 1)

    initial = None
    if initial_state is not None:
        kv, z, m = initial_state
        initial = torch.cat([kv.flatten(2), z, m[..., None]], 2)
    like_out = v.new_zeros(*v.shape[:2], out_heads, value_dim)
    empty = v.new_zeros(heads, sum(sizes), dtype=common_state_dtype(q, k, v))
    tokens = [x.flatten(2).contiguous() for x in (like_out, q, k, v, i, f)]
    out, final = scan_tokens(step, tokens, empty, initial, key_padding_mask, cu_seqlens)
    kv, z, m = final.split(sizes, 2)
    state = MLSTMState(kv.unflatten(2, (key_dim, value_dim)), z, m[..., 0])
    return out.view(like_out.shape), state if output_final_state else None
