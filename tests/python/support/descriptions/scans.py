"""The diagonal scans: Mamba-1's, that of HGRN and RG-LRU, and RWKV-4's."""

import pytest
import torch
from contract import BOUNDS, F32, F64, FLOAT32_DECAY_GRAD

from descriptions.arguments import without
from descriptions.base import MambaModel, NamedModel


class Scan(NamedModel):
    family = "scans"
    agreement = 0.2
    steps_like_a_call = True
    log_decay: str  # the argument

    def draw(self, device, shape, dtype=F32, *, rows=None, channels=8, absent=(), **sizes):
        """`absent` leaves arguments out. `planes` and `groups` concern only the selective scan."""
        rows = shape[0] if rows is None else rows
        x, gate = torch.randn(*shape, channels), torch.randn(*shape, channels)
        drawn = self.tensors(x, gate, rows, **sizes)
        return self.in_dtypes(without(drawn, *absent), device, dtype)

    def vary(self, random):
        groups = random.choice([1, 1, 3])
        return {
            "channels": groups * random.choice([1, 7, 16, 36]),
            "groups": groups,
            "planes": random.choice([1, 3, 8]),
            "absent": [name for name in ("D", "z", "dt_bias") if random.random() < 0.4],
        }

    def state_dtype(self, inputs):
        summed = [inputs[name] for name in ("x", "B", "C", "k", "v") if name in inputs]
        return F64 if any(x.dtype == F64 for x in summed) else F32

    def bound(self, name, result, dtype):
        if name == "state":  # which is never rounded to the tokens' dtype
            return BOUNDS[result.dtype]
        is_constant_decay = name in ("dw", "dA") and dtype == F32
        return max(super().bound(name, result, dtype), FLOAT32_DECAY_GRAD[1] * is_constant_decay)


class SelectiveScan(MambaModel, Scan):
    name = "selective_scan"
    tokens = ("x", "dt", "B", "C", "z")
    lowered = ("x",)
    log_decay = "A"

    def draw(self, *arguments, dt_softplus=True, **sizes):
        return super().draw(*arguments, **sizes) | {"dt_softplus": dt_softplus}

    def tensors(self, x, gate, rows, planes=4, groups=1):
        batch, length, channels = x.shape
        B, C = torch.randn(2, batch, length, groups, planes)
        drawn = {"x": x, "dt": gate, "A": -torch.rand(channels, planes), "B": B, "C": C}
        drawn |= {"D": torch.randn(channels), "z": torch.randn(x.shape)}
        return drawn | {
            "dt_bias": torch.randn(channels) - 1,
            "state": torch.randn(rows, channels, planes),
        }


class GatedScan(Scan):
    name = "gated_scan"
    tokens = ("x", "g")
    lowered = ("x",)
    log_decay = "g"

    def tensors(self, x, gate, rows, **_):
        return {"x": x, "g": -0.1 * gate.abs(), "state": torch.randn(rows, x.size(2))}


def rescaled(state, exponent):
    """RWKV-4's numerator and denominator for another exponent. They make up for its rounding."""
    exponent = exponent.to(state.device).nan_to_num(neginf=0)
    return state[:, :2] * (state[:, 2:].double() - exponent).exp()


class Rwkv4(Scan):
    name = "rwkv4"
    tokens = ("v", "k")
    lowered = ("v",)
    log_decay = "w"

    def tensors(self, x, gate, rows, **_):
        size = (rows, x.size(2))
        drawn = {"k": gate, "v": x, "w": -0.3 * torch.rand(size[1]), "u": torch.randn(size[1])}
        state = [torch.randn(size), 1 + torch.rand(size), torch.randn(size)]
        return drawn | {"state": torch.stack(state, 1)}

    def comparable(self, inputs):
        """Only float64 must find the reference's exponent. Other states are rescaled to it."""
        exponents = []

        def at_the_first_exponent(state):
            exponents.append(state[:, 2:].detach())
            is_exact = self.dtype(inputs) == F64 and exponents[0].isfinite().all()
            return state if is_exact else rescaled(state, exponents[0])

        return at_the_first_exponent


SCANS = SELECTIVE_SCAN, GATED_SCAN, RWKV4 = SelectiveScan(), GatedScan(), Rwkv4()
every_scan = pytest.mark.parametrize("op", SCANS, ids=lambda op: op.name)
# The CPU splits a sequence only if it has more threads than bands of channels, and enough work.
SPLIT = {"shape": (1, 8200), "channels": 3}
