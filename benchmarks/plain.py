"""Causal, normalised linear attention with elu + 1, as one would write it in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import elu

EPS = 1e-6


def all_chunks(query: Tensor, key: Tensor, value: Tensor, chunk: int) -> Tensor:
    """All chunks at once, with a cumulative sum over their states."""
    q, k, v = (x.unflatten(2, (-1, chunk)) for x in (elu(query) + 1, elu(key) + 1, value))
    kv, z = k.mT @ v, k.sum(3)[..., None]
    scores = (q @ k.mT).tril()
    numerator = q @ (kv.cumsum(2) - kv) + scores @ v
    denominator = q @ (z.cumsum(2) - z) + scores.sum(-1, keepdim=True)
    return (numerator / (denominator + EPS)).flatten(2, 3)


def chunk_loop(query: Tensor, key: Tensor, value: Tensor, chunk: int) -> Tensor:
    """A loop over chunks, which carries the state."""
    kv = query.new_zeros(*key.shape[:2], key.size(3), value.size(3))
    z = query.new_zeros(*key.shape[:2], key.size(3), 1)
    outs = []
    for q, k, v in zip(*(x.split(chunk, 2) for x in (query, key, value)), strict=True):
        q, k = elu(q) + 1, elu(k) + 1
        scores = (q @ k.mT).tril()
        outs.append((q @ kv + scores @ v) / (q @ z + scores.sum(-1, keepdim=True) + EPS))
        kv, z = kv + k.mT @ v, z + k.sum(2)[..., None]
    return torch.cat(outs, 2)


def depthwise_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The short convolution as torch has it, which wants channels first."""
    channels, taps = weight.shape
    y = torch.conv1d(x.mT, weight[:, None], bias, padding=taps - 1, groups=channels)
    return torch.nn.functional.silu(y[..., : x.size(1)]).mT
