"""Mamba-3, which writes each token twice, and its MIMO form."""

import torch
from contract import F32, FLOAT32_DECAY_GRAD

from descriptions.base import NamedModel
from linattn.models import Mamba3State


class Mamba3(NamedModel):
    name = "mamba3"
    tokens = ("q", "k", "v", "g", "dt", "lam")
    lowered = ("v", "q", "k")
    copied = ("state.key", "state.value")

    def draw(
        self,
        device,
        shape,
        dtype=F32,
        *,
        rows=None,
        heads=(2, 2, 2),
        rank=None,
        key_dim=16,
        value_dim=8,
        **options,
    ):
        """`heads` are those of q, k and v."""
        ranks, rows = () if rank is None else (rank,), shape[0] if rows is None else rows
        sizes = zip("qkv", heads, (key_dim, key_dim, value_dim), strict=True)
        drawn = {name: torch.randn(*shape, *ranks, count, size) for name, count, size in sizes}
        g, dt, lam = torch.rand(3, *shape, heads[2])
        drawn = self.in_dtypes(drawn | {"g": -0.3 * g, "dt": dt, "lam": lam}, device, dtype, "g")
        last = [torch.randn(rows, *drawn[name].shape[2:]).to(dtype) for name in "kv"]
        state = Mamba3State(torch.randn(rows, heads[2], key_dim, value_dim), *last)
        return drawn | {"state": state.to(device, dtype)} | options

    def vary(self, random):
        return {
            "heads": random.choice([(1, 1, 1), (1, 2, 4), (4, 1, 2)]),
            "rank": random.choice([None, None, 1, 3, 4]),
            "key_dim": random.choice([2, 7, 16, 40]),
            "value_dim": random.choice([1, 16, 40]),
            "scale": random.choice([1.0, None, -0.5]),
        }

    def bound(self, name, result, dtype):
        if (name, dtype) == ("dg", F32):
            return FLOAT32_DECAY_GRAD[3]
        return super().bound(name, result, dtype)


MAMBA3 = Mamba3()
