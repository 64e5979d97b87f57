"""Checks and times the diagonal scans on a GPU, beside a copy."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from gpu_cases import BOUNDS
from gpu_timing import copy_seconds, extra_bytes, median_seconds
from scan_inputs import draw, draw_state, scan, step
from timing import Rows, label, milliseconds, print_table, relative_error, with_backward
from torch import Tensor

import linattn

CASES = [  # B, T and C. A batch of one is split along T, and one token is a step on a pool.
    (name, shape)
    for name in ("selective_scan", "gated_scan", "rwkv4")
    for shape in [(8, 2048, 4096), (1, 2048, 1536), (64, 1, 4096)]
]

# A pass's name, its call, the last sequence's results in float64, and the bytes that it must move.
Contest = tuple[str, Callable[[], Sequence[Tensor]], Sequence[Tensor], int]


def is_per_token(x: Tensor) -> bool:
    return x.dim() > 2


def last_sequence(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [(x[-1:] if is_per_token(x) else x).double() for x in tensors]


def whole(name: str, inputs: list[Tensor]) -> Iterator[Contest]:
    upstream, ours = torch.randn_like(inputs[0]), partial(scan, linattn.models, name)
    *own, own_upstream = last_sequence([*inputs, upstream])
    expected = with_backward(partial(scan, linattn.reference, name), own, own_upstream)()
    read = sum(x.nbytes for x in inputs)
    yield "forward", lambda: (ours(*inputs),), expected, read + upstream.nbytes
    training = with_backward(ours, inputs, upstream)
    yield "with backward", training, expected, 3 * read + 2 * upstream.nbytes


def on_a_pool(name: str, inputs: list[Tensor]) -> Iterator[Contest]:
    batch, _, channels = inputs[0].shape
    pool = draw_state(name, 2 * batch, channels, inputs[0].device)
    slots = torch.randperm(len(pool), device=pool.device)[:batch]
    start = pool[slots[-1:]].double()
    expected = scan(linattn.reference, name, *last_sequence(inputs), state=start)
    traffic = sum(x.nbytes for x in inputs) + inputs[0].nbytes + pool.nbytes
    yield "step", lambda: (step(name, inputs, pool, slots),), [expected], traffic


def errors_of(results: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """A weight's gradient is a sum over the batch, so it is checked only in a batch of one."""
    pairs = zip(last_sequence(results), expected, strict=False)
    return [relative_error(x, y) for x, y in pairs if is_per_token(x) or len(results[0]) == 1]


def rows(device: str, wrong: list[str]) -> Rows:
    for name, shape in CASES:
        if device == "cpu":
            shape = (min(shape[0], 2), min(shape[1], 200), 64)
        inputs, is_step = draw(name, shape, device, torch.bfloat16), shape[1] == 1
        case = f"{name} {label(shape)}"
        for pass_name, call, expected, traffic in (on_a_pool if is_step else whole)(name, inputs):
            errors = errors_of(call(), expected)
            if not all(error <= BOUNDS[torch.bfloat16] for error in errors):
                wrong.append(f"{case}, {pass_name}: relative errors {errors}")
                yield [case, pass_name, "WRONG", "", "", "", ""]
                continue
            mine = median_seconds(call, device, as_graph=is_step)
            copy = copy_seconds(traffic, device, as_graph=is_step)
            size = sum(x.nbytes for x in inputs)
            memory = f"{extra_bytes(call) / size:.0%}" if device == "cuda" else ""
            cells = [milliseconds(mine), milliseconds(copy), f"{copy / mine:.1%}", memory]
            yield [case, pass_name, *cells, f"{max(errors):.1e}"]


def compare(device: str, card: str) -> list[str]:
    """Print the table, and return what linattn got wrong."""
    wrong: list[str] = []
    header = ["scan and B,T,C", "pass", "linattn", "copy", "of copy bandwidth", "extra memory"]
    title = f"{card}: the diagonal scans in bfloat16; ms"
    print_table(title, [*header, "largest error"], rows(device, wrong))
    return wrong
