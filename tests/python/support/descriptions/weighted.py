"""Attention with a decay per token and a weight for each write, which has no public function."""

import itertools
from types import SimpleNamespace

import torch
from contract import F32, FLOAT32_DECAY_GRAD

from descriptions.base import NamedModel
from linattn.models._attend import attend, attend_step


def on_kernels(q, k, v, g, initial_state, output_final_state, **options):
    options = {"key_padding_mask": None, "cu_seqlens": None} | options
    return attend(q, k, v, g, initial_state, output_final_state, **options)


def step_on_kernels(q, k, v, g, state, **options):
    return attend_step(q, k, v, g, state, key_padding_mask=None, slots=None, **options)


def token_by_token(q, k, v, g, weight, scale, initial_state, output_final_state, **options):
    own, mask = options.get("own_weight", weight), options.get("key_padding_mask")
    offsets, rank = options.get("cu_seqlens"), options.get("rank", 1)
    spans = [(b, 0, v.size(1)) for b in range(len(v))]
    if offsets is not None:
        spans = [(0, *ends) for ends in itertools.pairwise(offsets.tolist())]
    heads = max(q.size(2), v.size(2))
    out, states = v.new_zeros(*v.shape[:2], heads, v.size(3)), []

    def for_each(x, count):
        return x.repeat_interleave(count // len(x), 0)

    for n, (b, first, end) in enumerate(spans):
        state = initial_state[n]
        for start in range(first, end, rank):
            kept = [t for t in range(start, start + rank) if mask is None or not mask[b, t]]
            writes = {t: for_each(k[b, t], v.size(2))[:, :, None] * v[b, t, :, None] for t in kept}
            earlier, own_writes = state, sum(own[b, t, :, None, None] * writes[t] for t in kept)
            for t in kept:
                decay = g[b, t, :, None, None].exp()
                earlier = decay * earlier
                state = decay * state + weight[b, t, :, None, None] * writes[t]
                seen = for_each(earlier + own_writes, heads)
                out[b, t] = scale * (for_each(q[b, t], heads)[:, :, None] * seen).sum(1)
        states.append(state)
    return out, torch.stack(states) if output_final_state else None


class Weighted(NamedModel):
    name = "weighted"
    tokens = ("q", "k", "v", "g", "weight", "own_weight")
    lowered = ("v", "q", "k")
    library = SimpleNamespace(weighted=on_kernels, weighted_step=step_on_kernels)
    reference = SimpleNamespace(weighted=token_by_token)

    def draw(
        self, device, shape, dtype=F32, *, rows=None, heads=(1, 1, 1), sizes=(16, 8), own=True
    ):
        """`heads` are those of q, k and v, and `sizes` are K and V. The weights have both signs."""
        widths = (sizes[0], *sizes)
        drawn = {
            x: torch.randn(*shape, *each) for x, *each in zip("qkv", heads, widths, strict=True)
        }
        drawn["g"] = -0.3 * torch.rand(*shape, heads[2])
        drawn |= {name: torch.randn(*shape, heads[2]) for name in self.tokens[4 : 5 + own]}
        drawn["state"] = torch.randn(shape[0] if rows is None else rows, heads[2], *sizes)
        return self.in_dtypes(drawn, device, dtype, "g", "weight") | {"scale": 0.4}

    def bound(self, name, result, dtype):
        if (name, dtype) == ("dg", F32):
            return FLOAT32_DECAY_GRAD[3]
        return super().bound(name, result, dtype)


WEIGHTED = Weighted()
