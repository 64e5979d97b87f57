"""The product of linear layers that `accelerate` and the layers use, beside torch's own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from harness.bench import Bench, Shape
from harness.problem import BOUNDS, Check, Contender
from harness.tables import Ratio, Rows, Table, grid, label
from linattn._ops.linear import project

ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 512)
SHAPES = [(3352, 768), (1024, 3584), (512, 256), (64, 64)]  # outputs and inputs
WEIGHT_BYTES = 128 << 20  # as in a model, the next layer's weights are not in a cache


@torch.no_grad()
def against_torch(bench: Bench, dtype: torch.dtype, shape: Shape) -> Rows:
    outputs, inputs = bench.shape(shape, (512, 256))
    count = min(WEIGHT_BYTES // (outputs * inputs * dtype.itemsize), bench.size(24, 1))
    layers = [nn.Linear(inputs, outputs, dtype=dtype) for _ in range(count)]

    def each_layer(call: Callable[[nn.Module, Tensor], Tensor], x: Tensor) -> Tensor:
        for layer in layers[1:] if len(x) <= 32 else ():
            call(layer, x)
        return call(layers[0], x)

    gains = {}
    for rows in ROWS:
        x = torch.randn(rows, inputs, dtype=dtype)
        check = Check(x.double() @ layers[0].weight.double().T + layers[0].bias, BOUNDS[dtype])
        contenders = {
            "linattn": Contender(partial(each_layer, project, x), check),
            "torch": Contender(partial(each_layer, lambda layer, x: layer(x), x), check),
        }
        ours, theirs = bench.time(contenders, 3).values()
        gains[str(rows)] = Ratio(theirs / ours, at_least=0.9)
    yield {"dtype": label(dtype), "outputs, inputs": label(shape), **gains}


TABLES = [
    Table(
        "rows",
        "cpu",
        "How much faster than `nn.Linear` a projection is, by its number of rows",
        against_torch,
        grid((torch.float32, torch.bfloat16, torch.float16), SHAPES),
    )
]
