"""The optimiser of both stages of ``fit``."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

_WARM_UP = 4  # steps
# The offsets' rate, as a multiple of the matrices'. Adam moves each parameter by about the rate.
# A log feature sums over a column of a matrix, so at equal rates its one offset would lag behind.
_OFFSET_RATE = 5


def descend(
    modules: Iterable[nn.Module], loss_at: Callable[[int], Tensor], steps: int, rate: float
) -> Iterator[float]:
    """Adam, with a rate that falls linearly to 0. A generator: it yields each step's loss."""
    named = [pair for module in modules for pair in module.named_parameters()]
    matrices = [x for name, x in named if name.endswith("map.weight")]
    offsets = [x for name, x in named if not name.endswith("map.weight")]
    optimizer = torch.optim.Adam([{"params": matrices}, {"params": offsets}], betas=(0.9, 0.95))
    for step in range(steps):
        share = min((step + 1) / _WARM_UP, 1 - step / steps)
        for group, factor in zip(optimizer.param_groups, (1, _OFFSET_RATE), strict=True):
            group["lr"] = rate * factor * share
        optimizer.zero_grad()
        (loss := loss_at(step)).backward()
        if not nn.utils.clip_grad_norm_(matrices + offsets, 1.0).isfinite():
            raise FloatingPointError(
                f"linattn: fit met a gradient that is not finite, at a loss of {loss.item()}; "
                "lower learning_rate, or fit a float16 model in float32"
            )
        optimizer.step()
        yield loss.item()
