"""Linear attention in plain PyTorch, for reading and for tests.

It computes in the state's dtype, checks no arguments, and is never used by the library itself.
"""

from itertools import pairwise

import torch
from torch import Tensor

from linattn._functional import FeatureMap
from linattn._state import State

__all__ = ["linear_attention", "linear_attention_with_state"]

_BLOCK = 64  # tokens whose scores are held at once; 1 would be the plain recurrence

_FEATURE_MAPS = {
    "elu": lambda x: torch.where(x > 0, x + 1, x.clamp(max=0).exp()),
    "relu": torch.relu,
    "identity": lambda x: x,
    "l2norm": lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt(),
}


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    feature_map: FeatureMap = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """See :func:`linattn.linear_attention`."""
    options = (feature_map, normalize, eps, scale, key_padding_mask, cu_seqlens)
    return _attend(query, key, value, None, is_causal, *options)[0]


def linear_attention_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: tuple[Tensor, Tensor] | None = None,
    *,
    feature_map: FeatureMap = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, State]:
    """See :func:`linattn.linear_attention_with_state`."""
    options = (feature_map, normalize, eps, scale, key_padding_mask, cu_seqlens)
    return _attend(query, key, value, state, True, *options)


def _sequence(q: Tensor, k: Tensor, v: Tensor, s: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Return qᵀS for each token, and the last S."""
    if not causal:
        s = s + k.mT @ v
        return q @ _share(s, q.size(1)), s
    outs = []
    for qs, ks, vs in zip(*(x.split(_BLOCK, 2) for x in (q, k, v)), strict=True):
        before, keys, values = (_share(x, q.size(1)) for x in (s, ks, vs))
        outs.append(qs @ before + (qs @ keys.mT).tril() @ values)
        s = s + ks.mT @ vs
    return torch.cat(outs, 2), s


def _features(x: Tensor, feature_map: FeatureMap) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    if isinstance(feature_map, str):
        return _FEATURE_MAPS[feature_map](x.to(dtype))
    return feature_map(x).to(dtype)


def _share(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.size(1), 1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: tuple[Tensor, Tensor] | None,
    causal: bool,
    feature_map: FeatureMap,
    normalize: bool,
    eps: float,
    scale: float | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, State]:
    out_dtype, dtype = query.dtype, torch.promote_types(query.dtype, torch.float32)
    batch, heads, length, value_dim = value.shape
    offsets = None if cu_seqlens is None else cu_seqlens.tolist()
    ignored = key.new_zeros(batch, length, dtype=torch.bool) if mask is None else mask
    if offsets is not None:
        tail = torch.arange(length, device=key.device) >= offsets[-1]
        ignored, query = ignored | tail, query.masked_fill(tail[:, None], 0)
    ignored = ignored[:, None, :, None]

    q = _share(_features(query, feature_map), max(heads, query.size(1)))
    k = _share(_features(key.masked_fill(ignored, 0), feature_map), heads).masked_fill(ignored, 0)
    v = value.to(dtype).masked_fill(ignored, 0)
    q = q * (scale if scale is not None else 1 if normalize else q.size(3) ** -0.5)
    if state is None:
        rows = batch if offsets is None else len(offsets) - 1
        size = (rows, heads, k.size(3), value_dim)
        state = State.zeros(*size, normalize=normalize, dtype=dtype, device=k.device)

    # z is the column of S that a value of 1 would write.
    s, z = state
    if normalize:
        s, v = torch.cat([s, z[..., None]], 3), torch.nn.functional.pad(v, (0, 1), value=1)
    if offsets is None:
        out, s = _sequence(q, k, v, s, causal)
    else:
        runs = [
            _sequence(q[:, :, a:b], k[:, :, a:b], v[:, :, a:b], s[n : n + 1], causal)
            for n, (a, b) in enumerate(pairwise(offsets))
        ]
        rest = q[:, :, offsets[-1] :] @ q.new_zeros(q.size(3), v.size(3))
        out = torch.cat([*(run[0] for run in runs), rest], 2)
        s = torch.cat([s[:0], *(run[1] for run in runs)])
    if normalize:
        denominator = out[..., -1:] + eps
        zero = denominator == 0
        out = (out[..., :-1] / denominator.masked_fill(zero, 1)).masked_fill(zero, 0)
        s, z = s[..., :-1], s[..., -1]
    return out.to(out_dtype), State(s, z)
