"""The short convolution with a bias and SiLU, beside torch's own convolution."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

import linattn
from harness.bench import Bench, Shape
from harness.card_rows import Peer, card_rows
from harness.problem import BOUNDS, FORWARD, PASSES, Check, Contender, Problem, as_call
from harness.tables import Ratio, Rows, Table, grid, label, microseconds, milliseconds
from linattn.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from peers.plain import depthwise_silu

QUICK_SHAPE = (2, 100, 128)
DTYPES = (torch.float32, torch.bfloat16)
CHECKED = 64  # the last channels on a GPU, which depend on no others
CARD_CASES = [  # B, T and C; W; the dtype. With one token it is a step on a pool.
    ((4, 8192, 6144), 4, torch.bfloat16),
    ((64, 1, 6144), 4, torch.bfloat16),
    ((1, 1024, 6144), 4, torch.bfloat16),
    ((4, 4096, 6144), 4, torch.float32),
    ((4, 4096, 6144), 8, torch.bfloat16),
]

ours = partial(linattn.causal_conv1d, activation="silu")
reference = partial(linattn.reference.causal_conv1d, activation="silu")


def draw(shape: Shape, taps: int, device: str, dtype: torch.dtype) -> list[Tensor]:
    return [
        torch.randn(x, device=device, dtype=dtype) for x in (shape, (shape[2], taps), shape[2:])
    ]


def on_cpu(bench: Bench, pass_name: str) -> Rows:
    inputs = draw(bench.shape((1, 1024, 6144), QUICK_SHAPE), 4, "cpu", torch.float32)
    problem = Problem(ours, reference, inputs)
    contenders = {
        "linattn": problem.contender(pass_name),
        "torch's `conv1d` and `silu`": problem.contender(pass_name, depthwise_silu),
        "`silu` alone": Contender(as_call(pass_name, silu, inputs[:1], problem.upstream), None),
    }
    times = bench.time(contenders)
    goal = 1.5 if pass_name == FORWARD else 2
    yield {
        "": pass_name,
        **{name: milliseconds(seconds) for name, seconds in times.items()},
        "of `silu`'s time": Ratio(times["linattn"] / times["`silu` alone"], at_most=goal),
    }


def channels_first_on_cpu(bench: Bench, dtype: torch.dtype, pass_name: str) -> Rows:
    x, *parameters = draw(bench.shape((1, 512, 1792), QUICK_SHAPE), 4, "cpu", dtype)
    ours_first: Any = partial(causal_conv1d_fn, activation="silu")
    problem = Problem(
        ours_first,
        lambda x, weight, bias: reference(x.mT, weight, bias).mT,
        [x.mT.contiguous(), *parameters],
    )
    contenders = {
        "`causal_conv1d_fn`": problem.contender(pass_name),
        "torch's `conv1d` and `silu`": problem.contender(
            pass_name,
            lambda x, weight, bias: depthwise_silu(x.mT, weight, bias).mT,
            10 * BOUNDS[dtype],
        ),
    }
    mine, theirs = (times := bench.time(contenders)).values()
    yield {
        "dtype": str(dtype).removeprefix("torch."),
        "pass": pass_name,
        **{name: milliseconds(seconds) for name, seconds in times.items()},
        "faster than torch": Ratio(theirs / mine, at_least=1),
    }


def step_on_cpu(bench: Bench, dtype: torch.dtype, batch: int) -> Rows:
    x, weight, bias = draw((batch, 5, bench.size(8192, 128)), 4, "cpu", dtype)
    expected = reference(x.double(), weight.double(), bias.double())[:, -1]
    token = x[:, -1:].contiguous()
    ours, theirs = (x[:, -1 - kept : -1].mT.contiguous() for kept in (3, 4))
    step = partial(linattn.causal_conv1d_step, token, weight, bias, ours, activation="silu")
    update = partial(causal_conv1d_update, token[:, 0], theirs, weight, bias, "silu")
    for name, call, state, out in (
        ("`causal_conv1d_step`", step, ours, expected[:, None]),
        ("`causal_conv1d_update`", update, theirs, expected),
    ):
        rewrite = state.flatten().view(torch.float32).clone().neg_
        contenders = {
            "linattn": Contender(call, Check(out, BOUNDS[dtype])),
            "one rewrite of the state": Contender(rewrite, None),
        }
        mine, least = (times := bench.time(contenders)).values()
        yield {
            "call": name,
            "dtype": str(dtype).removeprefix("torch."),
            "batch": str(batch),
            **{name: microseconds(seconds) for name, seconds in times.items()},
            "rewrites": Ratio(mine / least, at_most=4 if batch > 1 else None),
        }


def last_channels(x: Tensor) -> Tensor:
    return x[..., -CHECKED:] if x.dim() == 3 else x[-CHECKED:]


def step_on_pool(inputs: list[Tensor]) -> Problem:
    x, weight, _ = inputs
    pool = torch.randn(2 * len(x), len(weight), weight.size(1) - 1).to(x)
    slots = torch.randperm(len(pool), device=x.device)[: len(x)]
    history = pool[slots, -CHECKED:].double()
    with_state = partial(linattn.reference.causal_conv1d_with_state, activation="silu")
    step = partial(linattn.causal_conv1d_step, activation="silu", slots=slots)
    return Problem(
        lambda x, weight, bias: step(x, weight, bias, pool),
        lambda x, weight, bias: with_state(x, weight, bias, history)[0],
        inputs,
        given=last_channels,
        state_traffic=pool.nbytes,  # half of its rows are read and written
    )


def on_card(bench: Bench, shape: Shape, taps: int, dtype: torch.dtype) -> Rows:
    shape = bench.shape(shape, QUICK_SHAPE)
    name = f"{label(shape)}, W = {taps}" + " float32" * (dtype == torch.float32)
    inputs = draw(shape, taps, bench.card.device, dtype)
    if shape[1] == 1:
        yield from card_rows(bench, name, step_on_pool(inputs), {"torch": None})
    else:
        problem = Problem(ours, reference, inputs, given=last_channels)
        yield from card_rows(bench, name, problem, {"torch": Peer(depthwise_silu, 2e-2)})


TABLES = [
    Table(
        "peers",
        "cpu",
        "The convolution of 1,1024,6144 with W = 4, a bias and SiLU, ms",
        on_cpu,
        grid(PASSES),
    ),
    Table(
        "channels_first",
        "cpu",
        "The convolution of a contiguous B,C,T of 1,1792,512, ms",
        channels_first_on_cpu,
        grid(DTYPES, PASSES),
    ),
    Table(
        "step",
        "cpu",
        "The convolution's step on 8,192 channels, µs",
        step_on_cpu,
        grid(DTYPES, (1, 32)),
    ),
    Table("gpu", "cuda", "The convolution of B,T,C with a bias and SiLU", on_card, CARD_CASES),
]
