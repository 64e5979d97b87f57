"""The gated RMS norm, beside the same function composed from torch, and one ``mul``."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import linattn
from harness.bench import Bench, Shape
from harness.card_rows import Peer, card_rows
from harness.problem import BOUNDS, FORWARD, PASSES, Contender, Problem, as_call
from harness.tables import Ratio, Rows, Table, grid, label, microseconds

QUICK_SHAPE = (20, 128)
DTYPES = (torch.float32, torch.bfloat16)
# Rows and channels: the heads of Gated DeltaNet, and Mamba-2's tokens, in a prefill and in a step.
SHAPES = ((32768, 64), (16384, 128), (512, 1536), (512, 4096), (32, 128), (1, 1536))
CARD_SHAPES = ((1048576, 128), (32768, 4096), (32768, 5120))


def composed(x: Tensor, gate: Tensor, weight: Tensor, gate_first: bool) -> Tensor:
    norm = partial(rms_norm, normalized_shape=weight.shape, weight=weight, eps=1e-6)
    return norm(x * silu(gate)) if gate_first else norm(x) * silu(gate)


def draw(shape: Shape, device: str, dtype: torch.dtype) -> tuple[Problem, Peer]:
    """Wide rows have Mamba-2's order."""
    inputs = [torch.randn(x, device=device, dtype=dtype) for x in (shape, shape, shape[1:])]
    ours, reference, theirs = (
        partial(function, gate_first=shape[1] > 256)
        for function in (linattn.gated_rms_norm, linattn.reference.gated_rms_norm, composed)
    )
    return Problem(ours, reference, inputs), Peer(theirs, 2 * BOUNDS[dtype])


def on_cpu(bench: Bench, dtype: torch.dtype, shape: Shape, pass_name: str) -> Rows:
    problem, peer = draw(bench.shape(shape, QUICK_SHAPE), "cpu", dtype)
    mul = as_call(pass_name, torch.mul, problem.inputs[:2], problem.upstream)
    times = bench.time(
        {
            "linattn": problem.contender(pass_name),
            "composed from torch": peer.contender(problem, pass_name),
            "one `mul`": Contender(mul, None),
        }
    )
    goal = 2.5 if pass_name == FORWARD else None
    yield {
        "dtype": str(dtype).removeprefix("torch."),
        "rows, channels": label(shape),
        "pass": pass_name,
        **{name: microseconds(seconds) for name, seconds in times.items()},
        "of `mul`'s time": Ratio(times["linattn"] / times["one `mul`"], at_most=goal),
    }


def last_rows(x: Tensor) -> Tensor:
    return x[-256:] if x.dim() == 2 else x


def on_card(bench: Bench, shape: Shape) -> Rows:
    """The reference takes the last rows, so it cannot check the weight's gradient."""
    problem, peer = draw(bench.shape(shape, QUICK_SHAPE), bench.card.device, torch.bfloat16)
    problem.given, problem.kept = last_rows, lambda x: x if x.dim() == 2 else None
    yield from card_rows(bench, label(shape), problem, {"torch": peer})


TABLES = [
    Table("peers", "cpu", "The gated norm, µs", on_cpu, grid(DTYPES, SHAPES, PASSES)),
    Table("gpu", "cuda", "The gated norm of rows and channels", on_card, grid(CARD_SHAPES)),
]
