"""Fits one layer's linear part to recorded softmax attention, with no pass through the model."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .descent import descend
from .hybrid import Hybrid
from .observing import Observation

_START_ROWS = 8  # that set the means and the weight
_START_QUERIES = 128  # of each such row


class Sample(NamedTuple):
    """One row under softmax. The tensors are ``[1, heads, T, D]``."""

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    scale: float

    @classmethod
    def record(cls, call: Observation) -> "Sample":
        """In float16 on the CPU. bfloat16 would blur scores, which reach 100 in some heads."""
        limit = torch.finfo(torch.float16).max
        query, key, value, out = (
            x.float().clamp(-limit, limit).to("cpu", torch.float16)
            for x in (call.query, call.key, call.value, call.out)
        )
        return cls(query, key, value, out, call.scale)

    def like(self, other: Tensor) -> "Sample":
        query, key, value, out = (x.to(other) for x in self[:4])
        return Sample(query, key, value, out, self.scale)


def fit_layer(
    hybrid: Hybrid, samples: list[Sample], steps: int, rate: float, generator: torch.Generator
) -> Iterator[float]:
    """A generator: after each step it yields the relative error of the layer's output."""
    if not hybrid.has_statistics():
        _start(hybrid, [x.like(hybrid.log_weight) for x in samples[:_START_ROWS]], generator)

    def squared_error(step: int) -> Tensor:
        query, key, value, out, scale = samples[step % len(samples)].like(hybrid.log_weight)
        return (hybrid(query, key, value, scale)[0] - out).square().sum()

    sizes = [float(x.out.float().square().sum()) or 1.0 for x in samples]
    for step, loss in enumerate(descend([hybrid], squared_error, steps, rate)):
        yield (loss / sizes[step % len(sizes)]) ** 0.5


@torch.no_grad()
def _start(hybrid: Hybrid, samples: list[Sample], generator: torch.Generator) -> None:
    """Initialise the maps: the samples' means and spreads, and the same random directions for
    queries and keys. ``log_weight`` is set so that, for the median query, the keys beyond the
    window weigh as much in all as they do under softmax."""
    queries = torch.cat([x.query[0] for x in samples], 1)
    keys = torch.cat([x.key[0, :, hybrid.sinks :] for x in samples], 1)
    for tokens, mean, projection in (
        (queries, hybrid.query_mean, hybrid.query_map),
        (keys, hybrid.key_mean, hybrid.key_map),
    ):
        mean.copy_(tokens.mean(1, keepdim=True))
        spread = (tokens - mean).square().mean((1, 2), keepdim=True).sqrt()
        projection.spread.copy_(spread.clamp(min=1e-3))
        projection.weight.zero_()
        projection.bias.zero_()

    key_heads, _, head_dim = keys.shape
    shape = (key_heads, head_dim, hybrid.num_features)
    directions = torch.randn(shape, generator=generator, device="cpu") * head_dim**-0.5
    hybrid.key_map.weight[..., :-1].copy_(directions)
    hybrid.query_map.weight.copy_(directions.repeat_interleave(len(queries) // key_heads, 0))
    hybrid.log_weight.copy_(torch.cat([_log_ratios(hybrid, x) for x in samples], 1).median(1)[0])


def _log_ratios(hybrid: Hybrid, sample: Sample) -> Tensor:
    """``[heads, queries]``: ``log(Σ exp(scale·q·k) / Σ φ(q)·φ(k))`` beyond the window."""
    query = sample.query[:, :, hybrid.sinks + hybrid.window :]
    key = hybrid.centre(sample.key[:, :, hybrid.sinks : -hybrid.window])
    places = torch.arange(key.size(2), device=key.device)  # query n is beyond keys 0 to n
    chosen = places[:: max(1, len(places) // _START_QUERIES)]
    query, group = query[:, :, chosen], query.size(1) // key.size(1)

    scores = sample.scale * query @ key.repeat_interleave(group, 1).mT
    softmax = scores.masked_fill(places > chosen[:, None], -torch.inf).logsumexp(3)
    sums = hybrid.key_features(key).cumsum(2)[:, :, chosen].repeat_interleave(group, 1)
    return (softmax - (hybrid.query_features(query) * sums).sum(3).log())[0]
