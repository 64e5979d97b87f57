"""The diagonal scans as models call them, beside the loops in transformers and one addition."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

import linattn
from harness.bench import Bench, Shape
from harness.card_rows import card_rows
from harness.memory import extra_memory, keep_freed_memory
from harness.problem import FORWARD, PASSES, Contender, Problem
from harness.tables import Ratio, Rows, Table, grid, label, milliseconds
from peers import transformers_loops

STATE_SIZE = 16  # of Mamba-1
CPU_SHAPES = {  # B, T and C
    "selective_scan": (1, 2048, 1536),
    "gated_scan": (1, 4096, 2048),
    "rwkv4": (1, 2048, 1024),
}
# A batch of one is split along T, and one token is a step on a pool.
CARD_SHAPES = [(8, 2048, 4096), (1, 2048, 1536), (64, 1, 4096)]
QUICK_SHAPE = (2, 50, 32)
LOOPS = {"selective_scan": transformers_loops.selective_scan, "rwkv4": transformers_loops.rwkv4}


def options_of(inputs: Sequence[Tensor]) -> dict[str, Tensor | bool]:
    """The keywords of the selective scan. The other scans have none."""
    if len(inputs) < 5:
        return {}
    return {"D": inputs[5], "z": inputs[6], "dt_bias": inputs[7], "dt_softplus": True}


def scan(library: ModuleType, name: str, *inputs: Tensor, state: Tensor | None = None) -> Tensor:
    """The output alone. ``library`` is ``linattn.models`` or ``linattn.reference``."""
    if name == "selective_scan":
        return library.selective_scan(*inputs[:5], initial_states=state, **options_of(inputs))
    return getattr(library, name)(*inputs, state)[0]


def draw(
    name: str, shape: Shape, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Problem:
    """The weights are float32. The last sequence is checked."""

    def tokens(*last: int) -> Tensor:
        return torch.randn(*shape[:2], *last, device=device, dtype=dtype)

    channels = shape[2]
    x, gate = tokens(channels), tokens(channels)
    rate, bias = -torch.rand(channels, device=device), torch.randn(channels, device=device)
    if name == "gated_scan":
        inputs = [x, -0.1 * gate.abs()]
    elif name == "rwkv4":
        inputs = [gate, x, rate, bias]
    else:
        A = rate[:, None] - torch.arange(STATE_SIZE, device=device)
        B, C = tokens(1, STATE_SIZE), tokens(1, STATE_SIZE)
        inputs = [x, gate, A, B, C, torch.randn_like(bias), tokens(channels), bias - 4]
    return Problem(
        partial(scan, linattn.models, name),
        partial(scan, linattn.reference, name),
        inputs,
        given=lambda x: x[-1:] if x.dim() > 2 else x,
        # A weight's gradient is a sum over the batch, so it is checked only in a batch of one.
        kept=lambda x: x if x.dim() > 2 or shape[0] == 1 else None,
    )


def draw_on_cpu(bench: Bench, name: str) -> Problem:
    return draw(name, bench.shape(CPU_SHAPES[name], QUICK_SHAPE))


def memory(bench: Bench, name: str, pass_name: str) -> float:
    return extra_memory(draw_on_cpu(bench, name), pass_name)


def contest(bench: Bench, name: str, pass_name: str) -> list[float]:
    """The seconds of linattn, and then of the loop or the additions."""
    keep_freed_memory()  # or page faults would be most of the peers' time
    problem = draw_on_cpu(bench, name)
    contenders = {"linattn": problem.contender(pass_name)}
    if name in LOOPS:
        loop = LOOPS[name](pass_name, problem.inputs, problem.upstream)
        contenders["transformers"] = Contender(loop, problem.check(pass_name, 1e-3))
    else:
        contenders["add"] = problem.yardstick(FORWARD, torch.add)
        add_into = partial(torch.add, out=problem.inputs[0].clone())
        contenders["out="] = problem.yardstick(FORWARD, add_into)
    return list(bench.time(contenders).values())


def against_loops(bench: Bench, name: str, pass_name: str) -> Rows:
    ours, theirs = bench.in_fresh_process(contest, name, pass_name)
    percent = round(100 * max(bench.in_fresh_process(memory, name, pass_name), 0))
    yield {
        "": f"`{name}`",
        "B,T,C": label(bench.shape(CPU_SHAPES[name], QUICK_SHAPE)),
        "pass": pass_name,
        "linattn": milliseconds(ours),
        "transformers": milliseconds(theirs),
        "gain": Ratio(theirs / ours, at_least=10 if name == "selective_scan" else None),
        "extra memory, of the inputs": Ratio(percent, at_most=100, unit="%"),
    }


def against_addition(bench: Bench, pass_name: str) -> Rows:
    ours, add, add_into = bench.in_fresh_process(contest, "gated_scan", pass_name)
    goal = 2 if pass_name == FORWARD else None
    yield {
        "": pass_name,
        "linattn": milliseconds(ours),
        "`torch.add`": milliseconds(add),
        "of its time": Ratio(ours / add, at_most=goal),
        "with `out=`": milliseconds(add_into),
        "of that time": Ratio(ours / add_into, at_most=goal),
    }


def step_on_pool(name: str, whole: Problem) -> Problem:
    batch, _, channels = whole.inputs[0].shape
    sizes = {"selective_scan": (channels, STATE_SIZE), "rwkv4": (3, channels)}
    pool = 1 + torch.rand(2 * batch, *sizes.get(name, (channels,)), device=whole.inputs[0].device)
    slots = torch.randperm(len(pool), device=pool.device)[:batch]
    step = getattr(linattn.models, f"{name}_step")
    return Problem(
        lambda *inputs: step(*inputs[:5], pool, slots=slots, **options_of(inputs)),
        partial(whole.reference, state=pool[slots[-1:]].double()),
        whole.inputs,
        whole.given,
        state_traffic=pool.nbytes,  # half of its rows are read and written
    )


def on_card(bench: Bench, name: str, shape: Shape) -> Rows:
    shape = bench.shape(shape, QUICK_SHAPE)
    problem = draw(name, shape, bench.card.device, torch.bfloat16)
    problem = step_on_pool(name, problem) if shape[1] == 1 else problem
    yield from card_rows(bench, label(name, shape), problem)


TABLES = [
    Table(
        "loops",
        "cpu",
        "Scans beside the loops in transformers, ms",
        against_loops,
        grid(LOOPS, PASSES),
    ),
    Table(
        "addition",
        "cpu",
        f"`gated_scan` at {label(CPU_SHAPES['gated_scan'])}, ms",
        against_addition,
        grid(PASSES),
    ),
    Table("gpu", "cuda", "The diagonal scans at B,T,C", on_card, grid(CPU_SHAPES, CARD_SHAPES)),
]
