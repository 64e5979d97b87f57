"""The operators as one would write them in plain PyTorch. Attention is normalised, with elu + 1."""

import torch
from torch import Tensor
from torch.nn.functional import elu

EPS = 1e-6


def all_chunks(query: Tensor, key: Tensor, value: Tensor, chunk: int) -> Tensor:
    """Causal attention on all chunks at once, with a cumulative sum over their states."""
    q, k, v = (x.unflatten(2, (-1, chunk)) for x in (elu(query) + 1, elu(key) + 1, value))
    kv, z = k.mT @ v, k.sum(3)[..., None]
    scores = (q @ k.mT).tril()
    numerator = q @ (kv.cumsum(2) - kv) + scores @ v
    denominator = q @ (z.cumsum(2) - z) + scores.sum(-1, keepdim=True)
    return (numerator / (denominator + EPS)).flatten(2, 3)


def chunk_loop(query: Tensor, key: Tensor, value: Tensor, chunk: int) -> Tensor:
    """Causal attention as a loop over chunks, which carries the state."""
    kv = query.new_zeros(*key.shape[:2], key.size(3), value.size(3))
    z = query.new_zeros(*key.shape[:2], key.size(3), 1)
    outs = []
    for q, k, v in zip(*(x.split(chunk, 2) for x in (query, key, value)), strict=True):
        q, k = elu(q) + 1, elu(k) + 1
        scores = (q @ k.mT).tril()
        outs.append((q @ kv + scores @ v) / (q @ z + scores.sum(-1, keepdim=True) + EPS))
        kv, z = kv + k.mT @ v, z + k.sum(2)[..., None]
    return torch.cat(outs, 2)


def two_products(query: Tensor, key: Tensor, value: Tensor, *, bare: bool = False) -> Tensor:
    """Non-causal attention. Each state is summed once, and its query heads read it as one matrix.

    ``bare`` leaves out the feature map, the normaliser and the scale.
    """
    q = query.view(*key.shape[:2], -1, key.size(3))
    if bare:
        return (q @ (key.mT @ value)).view(query.shape)
    q, k = elu(q).add_(1), elu(key).add_(1)
    return (q @ (k.mT @ value)).div_(q @ k.sum(2)[..., None] + EPS).view(query.shape)


def depthwise_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The short convolution as torch has it, which wants channels first."""
    channels, taps = weight.shape
    y = torch.conv1d(x.mT, weight[:, None], bias, padding=taps - 1, groups=channels)
    return torch.nn.functional.silu(y[..., : x.size(1)]).mT
