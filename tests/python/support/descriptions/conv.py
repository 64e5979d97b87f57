"""The short causal convolution."""

import torch
from contract import BOUNDS, F32

from descriptions.base import Operator


class Conv(Operator):
    name = "conv"
    schemas = ("causal_conv1d", "causal_conv1d_with_state", "causal_conv1d_step")
    tokens = lowered = ("x",)
    copied = ("state",)
    agreement = 0
    steps_like_a_call = True

    def draw(
        self,
        device,
        shape,
        dtype=F32,
        *,
        rows=None,
        channels=8,
        taps=4,
        others=None,
        activation="silu",
    ):
        """`others` is the dtype of all but x."""
        rows = shape[0] if rows is None else rows
        sizes = {"weight": (channels, taps), "bias": channels, "state": (rows, channels, taps - 1)}
        drawn = {"x": torch.randn(*shape, channels).to(device, dtype), "activation": activation}
        for name, size in sizes.items():
            drawn[name] = torch.randn(size).to(dtype).to(device, others or dtype)
        return drawn

    def vary(self, random):
        sizes = {"channels": random.choice([1, 4, 7, 16, 36]), "taps": random.randint(1, 8)}
        return sizes | {"activation": random.choice([None, "silu"])}

    def state_dtype(self, inputs):
        return self.dtype(inputs)

    def bound(self, name, result, dtype):
        """The parameters' gradients are summed in float32, whatever the tokens' dtype."""
        return 0 if name in self.copied else BOUNDS[result.dtype]


CONV = Conv()
