"""Times the short convolution on the CPU, against its activation alone and torch's convolution."""

from collections.abc import Callable
from functools import partial

import torch
from plain import depthwise_silu
from timing import (
    Rows,
    against,
    as_pass,
    best_times,
    milliseconds,
    print_table,
    require_close,
)
from torch import Tensor
from torch.nn.functional import silu

import linattn


def rows() -> Rows:
    inputs = [torch.randn(1, 1024, 6144), torch.randn(6144, 4), torch.randn(6144)]
    upstream = torch.randn_like(inputs[0])
    for name, backward, goal in (("forward", False, 1.5), ("with backward", True, 2)):

        def as_call(
            f: Callable[..., Tensor], xs: list[Tensor], backward: bool = backward
        ) -> Callable[[], tuple[Tensor, ...]]:
            return as_pass(f, xs, upstream.to(xs[0]), backward)

        reference = partial(linattn.reference.causal_conv1d, activation="silu")
        expected = as_call(reference, [x.double() for x in inputs])()
        calls = {
            "linattn": as_call(partial(linattn.causal_conv1d, activation="silu"), inputs),
            "conv1d": as_call(depthwise_silu, inputs),
        }
        for contender, call in calls.items():
            for actual, exact in zip(call(), expected, strict=True):
                require_close(contender, actual, exact, 1e-5)
        del expected
        times = best_times(calls | {"silu": as_call(silu, inputs[:1])})
        ratio = against(times["linattn"] / times["silu"], goal, at_most=True)
        yield [name, *map(milliseconds, times.values()), ratio]


def compare() -> None:
    header = ["", "linattn", "torch's `conv1d` and `silu`", "`silu` alone", "of `silu`'s time"]
    print_table("The convolution of 1,1024,6144 with W = 4, a bias and SiLU, ms", header, rows())
