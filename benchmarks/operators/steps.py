"""The named recurrences' and the blocks' steps on the CPU, beside one rewrite of their state."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

import linattn
from harness.bench import Bench
from harness.problem import BOUNDS, Check, Contender, output_only
from harness.tables import Ratio, Rows, Table, grid, microseconds
from linattn import models, reference
from peers import onnx_runtime

BOUND = BOUNDS[torch.float32]
PEER_GOALS = {(1, 1): 0.85, (8, 1): 1.1, (1, 4): None}  # by the batch and the tokens


class Step(NamedTuple):
    """A step, and its reference's output from the state as it is before the first call."""

    call: Callable[[], Tensor]
    expected: Tensor
    state: Tensor

    def contender(self) -> Contender:
        return Contender(self.call, Check(self.expected, BOUND))


def delta_tokens(batch: int, length: int, heads: int) -> list[Tensor]:
    """Qwen3.5's heads of 128: q, k, v, g and beta."""
    q, k, v = torch.randn(3, batch, length, heads, 128)
    g, beta = torch.rand(2, batch, length, heads)
    return [q, normalize(k, dim=3), v, -0.1 * g, beta]


def named_step(name: str, operands: list[Tensor], state: Tensor) -> Step:
    exact = [x.double() for x in operands]
    expected = getattr(reference, name)(*exact, initial_state=state.double())[0]
    return Step(partial(getattr(models, f"{name}_step"), *operands, state), expected, state)


def gated_delta(batch: int, heads: int) -> Step:
    state = torch.randn(batch, heads, 128, 128)
    return named_step("gated_delta_rule", delta_tokens(batch, 1, heads), state)


def rwkv(version: int, batch: int, heads: int) -> Step:
    r, k, v, a = torch.randn(4, batch, 1, heads, 64)
    w, rates = torch.rand(2, batch, 1, heads, 64)
    a = normalize(a, dim=3)
    more = [torch.randn(heads, 64)] if version == 6 else [-a, a * rates]
    state = torch.randn(batch, heads, 64, 64)
    return named_step(f"rwkv{version}", [r, k, v, -0.6 * w, *more], state)


def ssd(batch: int, heads: int) -> Step:
    """Mamba-2 130M's heads, on a contiguous ``[N, H, V, K]`` state."""
    x, dt = torch.randn(batch, 1, heads, 64), torch.randn(batch, 1, heads)
    operands: Any = [x, dt, -torch.rand(heads), *torch.randn(2, batch, 1, 1, 128)]
    weights: dict[str, Any] = {"D": torch.randn(heads), "dt_bias": torch.randn(heads) - 3}
    state = torch.randn(batch, heads, 64, 128)
    exact: Any = {name: y.double() for name, y in (weights | {"initial_states": state}).items()}
    expected: Any = reference.ssd(*(y.double() for y in operands), **exact, dt_softplus=True)
    step: Callable[..., Tensor] = models.ssd_step
    call = partial(step, *operands, state, **weights, dt_softplus=True)
    return Step(call, expected, state)


# How to draw each step, its heads, and our goals in rewrites by the batch.
STEPS: dict[str, tuple[Callable[[int, int], Step], int, dict[int, float | None]]] = {
    "`gated_delta_rule_step`": (gated_delta, 32, {1: None, 8: None, 32: 1.3, 64: 1.3}),
    "`rwkv6_step`": (partial(rwkv, 6), 32, {1: None, 16: 1.6}),
    "`rwkv7_step`": (partial(rwkv, 7), 32, {1: None, 16: 1.6}),
    "`ssd_step`": (ssd, 24, {1: None, 16: 1.6}),
}


def rewrite(state: Tensor) -> Contender:
    return Contender(state.clone().neg_, None)


def over_rewrite(bench: Bench, name: str, batch: int) -> Rows:
    draw, heads, goals = STEPS[name]
    step = draw(*bench.shape((batch, heads), (2, 2)))
    times = bench.time({"step": step.contender(), "one rewrite": rewrite(step.state)})
    yield {
        "call": name,
        "batch": str(batch),
        **{column: microseconds(seconds) for column, seconds in times.items()},
        "rewrites": Ratio(times["step"] / times["one rewrite"], at_most=goals[batch]),
    }


def against_onnx_runtime(bench: Bench, batch: int, length: int) -> Rows:
    """One token updates the state in place, and several give a new one."""
    rows, heads = bench.shape((batch, 32), (2, 2))
    tokens, state = delta_tokens(rows, length, heads), torch.randn(rows, heads, 128, 128)
    ours = named_step("gated_delta_rule", tokens, state)
    q, k, v, g, beta = (x.transpose(1, 2) for x in tokens)
    theirs = onnx_runtime.linear_attention(
        q, k, v, state.clone(), in_place=length == 1, decay=g, beta=beta
    )
    whole: Callable[..., Any] = models.gated_delta_rule
    several = partial(whole, *tokens, initial_state=state, output_final_state=True)
    check = Check(ours.expected, BOUND, output_only)
    contenders = {
        "linattn": Contender(ours.call if length == 1 else several, check),
        "ONNX Runtime": Contender(theirs, Check(ours.expected.transpose(1, 2), 1e-3)),
    }
    times = bench.time(contenders)
    yield {
        "batch": str(batch),
        "tokens": str(length),
        **{name: microseconds(seconds) for name, seconds in times.items()},
        "against it": Ratio(
            times["ONNX Runtime"] / times["linattn"], at_least=PEER_GOALS[batch, length]
        ),
    }


class Recorded(nn.Module):
    """Stands in for a projection, and returns what that gave for the benchmark's token."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, x: Tensor) -> Tensor:
        return self.result


BLOCKS: dict[str, tuple[Callable[[], Any], float | None]] = {
    "`Mamba2(768)`": (partial(linattn.nn.Mamba2, 768), 8),
    "`GatedDeltaNet(768, 6)`": (partial(linattn.nn.GatedDeltaNet, 768, 6), None),
}


@torch.no_grad()
def without_projections(make: Callable[[], Any]) -> tuple[Step, Callable[[], list[Tensor]]]:
    """The block's step with stand-ins for its projections, and the calls of those alone."""
    block, x = make().requires_grad_(False), torch.randn(1, 9, 768)
    token = x[:, -1:].clone()
    block.out_proj = nn.Identity()
    expected = deepcopy(block).double()(x.double())[:, -1:]
    state = block.step(x[:, :-1])[1]
    for name, child in list(block.named_children()):
        if name.startswith("in_proj"):
            setattr(block, name, Recorded(child(token)))
    stand_ins = [child for name, child in block.named_children() if "proj" in name]
    step = Step(partial(block.step_, token, state), expected, state.kv)
    return step, lambda: [child(token) for child in stand_ins]


def block_over_rewrite(bench: Bench, name: str) -> Rows:
    make, goal = BLOCKS[name]
    step, stand_ins = without_projections(make)
    contenders = {"step": step.contender(), "stand-ins": Contender(stand_ins, None)}
    with torch.no_grad():
        whole, extra, least = bench.time(contenders | {"rewrite": rewrite(step.state)}).values()
    yield {
        "block": name,
        "`step_` less its projections": microseconds(whole - extra),
        "one rewrite": microseconds(least),
        "rewrites": Ratio((whole - extra) / least, at_most=goal),
    }


TABLES = [
    Table(
        "rewrites",
        "cpu",
        "Steps beside one rewrite of their state, microseconds",
        over_rewrite,
        [(name, batch) for name, (_, _, goals) in STEPS.items() for batch in goals],
    ),
    Table(
        "peers",
        "cpu",
        "Gated delta from a state, 32 heads of 128, microseconds",
        against_onnx_runtime,
        list(PEER_GOALS),
    ),
    Table("blocks", "cpu", "A block's step, microseconds", block_over_rewrite, grid(BLOCKS)),
]
