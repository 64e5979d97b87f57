"""Mamba-2's scan, with its step size, skip and gate."""

import torch
from contract import F32, FLOAT32_DECAY_GRAD

from descriptions.arguments import without
from descriptions.base import MambaModel


class Ssd(MambaModel):
    name = "ssd"
    tokens = ("x", "dt", "B", "C", "z")
    lowered = ("x", "B", "C")

    def draw(
        self,
        device,
        shape,
        dtype=F32,
        *,
        rows=None,
        heads=4,
        groups=1,
        key_dim=16,
        value_dim=8,
        skip_per_channel=False,
        absent=(),
        **options,
    ):
        """`absent` leaves arguments out."""
        x, z = torch.randn(2, *shape, heads, value_dim)
        B, C = torch.randn(2, *shape, groups, key_dim)
        drawn = {"x": x, "dt": torch.randn(*shape, heads), "A": -torch.rand(heads), "B": B, "C": C}
        drawn["D"] = torch.randn(heads, value_dim) if skip_per_channel else torch.randn(heads)
        drawn |= {"z": z, "dt_bias": torch.randn(heads) - 2}
        drawn["state"] = torch.randn(shape[0] if rows is None else rows, heads, value_dim, key_dim)
        return (
            self.in_dtypes(without(drawn, *absent), device, dtype) | {"dt_softplus": True} | options
        )

    def vary(self, random):
        groups = random.choice([1, 1, 2])
        return {
            "heads": groups * random.choice([1, 3]),
            "groups": groups,
            "key_dim": random.choice([2, 7, 16, 40]),
            "value_dim": random.choice([1, 16, 40]),
            "skip_per_channel": random.random() < 0.5,
            "absent": [name for name in ("D", "z", "dt_bias") if random.random() < 0.4],
            "A_is_log": random.random() < 0.3,
        }

    def bound(self, name, result, dtype):
        is_constant_decay = name == "dA" and dtype == F32
        return max(super().bound(name, result, dtype), FLOAT32_DECAY_GRAD[1] * is_constant_decay)

    def norm(self, name, norm_of, inputs, floor):
        """A weight's gradient sums all tokens' shares, and may be near 0 by chance. The tokens' own
        gradient has about the usual size of such a sum."""
        tokens = {"dA": "ddt", "ddt_bias": "ddt", "dD": "dx"}.get(name, name)
        is_half = self.dtype(inputs).itemsize == 2
        return max(floor, norm_of(name), norm_of(tokens) * is_half)


SSD = Ssd()
