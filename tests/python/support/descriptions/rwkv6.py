"""RWKV-6, whose tokens read the state before they write to it."""

import torch
from contract import F32, FLOAT32_DECAY_GRAD

from descriptions.base import NamedModel


class Rwkv6(NamedModel):
    name = "rwkv6"
    tokens = ("r", "k", "v", "w")
    lowered = ("v", "r", "k")

    def draw(
        self,
        device,
        shape,
        dtype=F32,
        *,
        rows=None,
        heads=2,
        single="",
        key_dim=16,
        value_dim=None,
        strength=0.6,
        **options,
    ):
        """`single` names those of r, k and v that have one head for all."""
        value_dim = value_dim or key_dim
        r, k, v = (1 if name in single else heads for name in "rkv")
        drawn = {"r": torch.randn(*shape, r, key_dim), "k": torch.randn(*shape, k, key_dim)}
        drawn |= {"v": torch.randn(*shape, v, value_dim)}
        drawn |= {"w": -strength * torch.rand(*shape, v, key_dim), "u": torch.randn(r, key_dim)}
        drawn["state"] = torch.randn(shape[0] if rows is None else rows, v, key_dim, value_dim)
        return self.in_dtypes(drawn, device, dtype, "w") | options

    def vary(self, random):
        return {
            "heads": random.choice([1, 3]),
            "single": random.choice(["", "", "r", "k", "rk", "kv"]),
            "key_dim": random.choice([2, 7, 16, 33]),
            "value_dim": random.choice([1, 16, 40]),
            "strength": random.choice([0.01, 0.6, 3.0]),
            "scale": random.choice([1.0, None, -0.5]),
        }

    def bound(self, name, result, dtype):
        if (name, dtype) == ("dw", F32):
            return FLOAT32_DECAY_GRAD[4]
        return super().bound(name, result, dtype)


RWKV6 = Rwkv6()
