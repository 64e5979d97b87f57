"""RWKV-7, whose transition is a diagonal matrix plus one of rank one."""

import torch
from contract import F32, FLOAT32_DECAY_GRAD
from torch.nn.functional import normalize

from descriptions.base import NamedModel


class Rwkv7(NamedModel):
    name = "rwkv7"
    tokens = ("r", "k", "v", "w", "a", "b")
    lowered = ("v", "r", "k", "a", "b")

    def draw(
        self,
        device,
        shape,
        dtype=F32,
        *,
        rows=None,
        heads=2,
        key_dim=16,
        value_dim=None,
        strength=0.6,
        **options,
    ):
        """As the model makes them."""
        size, value_dim = (*shape, heads, key_dim), value_dim or key_dim
        unit = normalize(torch.randn(size), dim=-1)
        drawn = {"r": torch.randn(size), "k": torch.randn(size)}
        drawn |= {"v": torch.randn(*shape, heads, value_dim), "w": -strength * torch.rand(size)}
        drawn |= {"a": -unit, "b": unit * torch.rand(size)}
        drawn["state"] = torch.randn(shape[0] if rows is None else rows, heads, key_dim, value_dim)
        return self.in_dtypes(drawn, device, dtype, "w") | options

    def vary(self, random):
        return {
            "heads": random.choice([1, 3]),
            "key_dim": random.choice([2, 7, 16, 33]),
            "value_dim": random.choice([1, 16, 40]),
            "strength": random.choice([0.01, 0.6, 3.0]),
            "scale": random.choice([1.0, None, -0.5]),
        }

    def bound(self, name, result, dtype):
        if (name, dtype) == ("dw", F32):
            return FLOAT32_DECAY_GRAD[4]
        return super().bound(name, result, dtype)


RWKV7 = Rwkv7()
