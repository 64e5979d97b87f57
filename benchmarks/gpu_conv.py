"""Checks and times the short convolution on a GPU, beside a copy and torch's own convolution."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from gpu_cases import BOUNDS
from gpu_timing import copy_seconds, median_seconds
from plain import depthwise_silu
from timing import Rows, label, milliseconds, print_table, relative_error, with_backward
from torch import Tensor

import linattn

CASES = [  # B, T and C; W; the dtype. With one token it is a step on a pool.
    ((4, 8192, 6144), 4, torch.bfloat16),
    ((1, 1024, 6144), 4, torch.bfloat16),
    ((4, 4096, 6144), 4, torch.float32),
    ((4, 4096, 6144), 8, torch.bfloat16),
    ((64, 1, 6144), 4, torch.bfloat16),
]
CHECKED = 64  # the last channels, which need no others

Pass = Callable[[], Sequence[Tensor]]
Contest = tuple[Pass, Pass | None, Sequence[Tensor], int]  # ours, torch's, the results, the bytes


def last_channels(x: Tensor) -> Tensor:
    return x[..., -CHECKED:] if x.dim() == 3 else x[-CHECKED:]


def whole(inputs: list[Tensor], backward: bool) -> Contest:
    upstream = torch.randn_like(inputs[0])

    def as_pass(convolve: Callable[..., Tensor], *xs: Tensor) -> Pass:
        call = with_backward(convolve, xs[:-1], xs[-1])
        return call if backward else lambda: (convolve(*xs[:-1]),)

    reference = partial(linattn.reference.causal_conv1d, activation="silu")
    expected = as_pass(reference, *(last_channels(x).double() for x in (*inputs, upstream)))()
    ours = as_pass(partial(linattn.causal_conv1d, activation="silu"), *inputs, upstream)
    theirs = as_pass(depthwise_silu, *inputs, upstream)
    return ours, theirs, expected, (5 if backward else 2) * upstream.nbytes


def step(x: Tensor, weight: Tensor, bias: Tensor) -> Contest:
    pool = torch.randn(2 * len(x), len(weight), weight.size(1) - 1).to(x)
    slots = torch.randperm(len(pool), device=x.device)[: len(x)]
    expected, _ = linattn.reference.causal_conv1d_with_state(
        x.double(), weight.double(), bias.double(), pool[slots].double(), activation="silu"
    )
    call = partial(
        linattn.causal_conv1d_step, x, weight, bias, pool, activation="silu", slots=slots
    )
    return lambda: (call(),), None, [last_channels(expected)], 2 * x.nbytes + pool.nbytes


def rows(device: str, wrong: list[str]) -> Rows:
    for shape, taps, dtype in CASES:
        if device == "cpu":
            shape = (min(shape[0], 2), min(shape[1], 300), 256)
        case = f"{label(shape)}, W = {taps}" + " float32" * (dtype == torch.float32)
        sizes = (shape, (shape[2], taps), shape[2:])
        inputs = [torch.randn(size, device=device, dtype=dtype) for size in sizes]
        for name in ("step",) if shape[1] == 1 else ("forward", "with backward"):
            is_step = name == "step"
            contest = step(*inputs) if is_step else whole(inputs, name == "with backward")
            ours, theirs, expected, traffic = contest
            errors = list(map(relative_error, map(last_channels, ours()), expected))
            if not all(error <= BOUNDS[dtype] for error in errors):
                wrong.append(f"the convolution of {case}, {name}: relative errors {errors}")
                yield [case, name, "WRONG", "", "", "", ""]
                continue
            mine = median_seconds(ours, device, as_graph=is_step)
            copy = copy_seconds(traffic, device, as_graph=is_step)
            other = ""
            if theirs is not None:
                agrees = relative_error(last_channels(theirs()[0]), expected[0]) <= 2e-2
                other = milliseconds(median_seconds(theirs, device)) if agrees else "wrong"
            cells = [milliseconds(mine), milliseconds(copy), f"{copy / mine:.1%}", other]
            yield [case, name, *cells, f"{max(errors):.1e}"]


def compare(device: str, card: str) -> list[str]:
    """Print the table, and return what linattn got wrong."""
    wrong: list[str] = []
    header = ["B,T,C", "pass", "linattn", "copy", "of copy bandwidth", "torch", "largest error"]
    title = f"{card}: the short convolution with a bias and SiLU; ms"
    print_table(title, header, rows(device, wrong))
    return wrong
