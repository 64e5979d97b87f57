"""Linear attention with a decay or the delta rule."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

import linattn
from harness.bench import Bench, Shape
from harness.problem import (
    BACKWARD,
    FORWARD,
    PASSES,
    Call,
    Check,
    Contender,
    Function,
    Problem,
    Results,
    as_call,
)
from harness.tables import Ratio, Rows, Table, grid, label, milliseconds
from operators._rules import (
    BARE,
    CHANNEL,
    DELTA,
    ELU,
    KDA,
    STRONG_DECAY,
    TOKEN,
    USUAL_SHAPE,
    Case,
    Rule,
    on_card,
    with_weak_decay,
)
from operators.attention import SHAPES
from peers import onnx_runtime, transformers_loops


class StateSpaceRule(Rule):
    """Mamba-2. The query is C, the key is B and the value is x; then come dt, A, D and dt_bias."""

    def draw(
        self, shape: Shape, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> list[Tensor]:
        dt = torch.randn(shape[:3], device=device, dtype=dtype)
        skip, bias = torch.randn(2, shape[1], device=device)
        return [*super().draw(shape, device, dtype), dt, -torch.rand_like(bias), skip, bias - 4]

    def attend(self, library: ModuleType, *inputs: Tensor, **packing: Tensor) -> Tensor:
        (C, B, x, dt), (A, D, bias) = (t.transpose(1, 2) for t in inputs[:4]), inputs[4:]
        ssd: Function = partial((linattn.models if library is linattn else library).ssd, **packing)
        return ssd(x, dt, A, B, C, D=D, dt_bias=bias, dt_softplus=True).transpose(1, 2)

    def problem(self, inputs: list[Tensor]) -> Problem:
        """dA and d(dt_bias) are one sum for each head. In half precision they are measured against
        d(dt) where that is larger, as docs/numerics.md says."""
        problem = super().problem(inputs)
        of_dt, of_A, of_bias = 4, 5, 7  # the gradients' places among the results
        if inputs[0].element_size() == 2:
            problem.usual_sizes = {of_A: of_dt, of_bias: of_dt}
        return problem


SSD = StateSpaceRule("ssd", "identity")
ELU_PER_TOKEN, ELU_PER_CHANNEL = replace(ELU, decay_dims=3), replace(ELU, decay_dims=4)
LONG_HEAD = (1, 1, 65536, 128)
CARD_CASES = [
    *(Case(rule, USUAL_SHAPE) for rule in (DELTA, KDA, TOKEN, CHANNEL)),
    *(with_weak_decay(rule) for rule in (DELTA, KDA, TOKEN, CHANNEL)),
    Case(SSD, (4, 32, 8192, 128), sharing=32, value_dim=64),
    Case(DELTA, (1, 32, 8192, 128), sharing=2),  # Qwen3.5's heads
    Case(DELTA, (1, 16, 32768, 128)),
    with_weak_decay(DELTA, (1, 16, 32768, 128)),
    with_weak_decay(DELTA, (1, 4, 65536, 128)),
    Case(DELTA, (1, 16, 32768, 128), sequences=16),
    Case(DELTA, USUAL_SHAPE, torch.float16),
    Case(replace(KDA, decay=STRONG_DECAY), USUAL_SHAPE),
    Case(KDA, (1, 32, 4096, 64)),
]

Pair = tuple[Contender, Contender]  # ours, and the other


def contender(rule: Rule, inputs: list[Tensor], pass_name: str) -> Contender:
    bound = 1e-4 if pass_name == BACKWARD else 1e-5
    return rule.problem(inputs).contender(pass_name, bound=bound)


def beside_plain_rule(pass_name: str, shape: Shape) -> Pair:
    inputs = ELU_PER_TOKEN.draw(shape)
    return contender(ELU_PER_TOKEN, inputs, pass_name), contender(ELU, inputs[:3], pass_name)


def beside_onnx_runtime(rule: Rule, shape: Shape) -> Pair:
    query, key, value, *gates = inputs = rule.draw(shape)
    tokens = (normalize(query, dim=3), normalize(key, dim=3), value)
    named = dict(zip(("decay", "beta"), gates, strict=False))
    theirs = onnx_runtime.linear_attention(*tokens, None, in_place=False, **named)
    check = Check(BARE.attend(linattn, *tokens, *gates), 1e-3)
    return contender(rule, inputs, FORWARD), Contender(theirs, check)


def agreeing(ours: Function, theirs: Function, inputs: list[Tensor]) -> Pair:
    """Forward and backward. The two are checked against each other."""
    upstream = torch.randn_like(inputs[0])
    mine, other = (as_call(BACKWARD, f, inputs, upstream) for f in (ours, theirs))
    return Contender(mine, Check(other(), 1e-3)), Contender(other, None)


def tokens_first(shape: Shape) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous() for x in DELTA.draw(shape)]


def mamba2_beside_transformers(shape: Shape) -> Pair:
    q, k, v, g, _ = tokens_first(shape)
    inputs = [v, -g, -1 - torch.rand(shape[1]), k[:, :, :8], q[:, :, :8]]
    return agreeing(linattn.models.ssd, transformers_loops.ssd(), inputs)  # type: ignore[arg-type]


def delta_beside_transformers(shape: Shape) -> Pair:
    rule = partial(linattn.models.gated_delta_rule, use_qk_l2norm_in_kernel=True)
    return agreeing(
        lambda *x: rule(*x)[0], transformers_loops.gated_delta_rule(), tokens_first(shape)
    )


class Contest(NamedTuple):
    pair: Callable[[Shape], Pair]
    least_speed: float | None = None  # our goal, as a multiple of the other's
    most_time: float | None = None


CONTESTS = {  # by our rule and the other side
    ("per token", "the plain rule"): Contest(partial(beside_plain_rule, FORWARD), most_time=1.25),
    ("per token, with backward", "the plain rule"): Contest(
        partial(beside_plain_rule, BACKWARD), most_time=1.25
    ),
    ("per token", "ONNX Runtime"): Contest(partial(beside_onnx_runtime, ELU_PER_TOKEN), 4),
    ("per channel", "ONNX Runtime"): Contest(partial(beside_onnx_runtime, ELU_PER_CHANNEL), 3),
    ("gated delta", "ONNX Runtime"): Contest(partial(beside_onnx_runtime, DELTA), 4),
    ("Mamba-2, with backward", "transformers"): Contest(mamba2_beside_transformers, 5),
    ("gated delta, with backward", "transformers"): Contest(delta_beside_transformers, 5),
}


def against_peers(bench: Bench, shape: Shape, rule: str, against: str) -> Rows:
    shape, contest = bench.shape(shape, (1, 2, 64, 16)), CONTESTS[rule, against]
    ours, theirs = contest.pair(shape)
    mine, other = bench.time({"linattn": ours, against: theirs}).values()
    speed = Ratio(other / mine, at_least=contest.least_speed, unit="x as fast")
    time = Ratio(mine / other, at_most=contest.most_time, unit="x the time")
    yield {
        "B,H,T,D": label(shape),
        "rule": rule,
        "against": against,
        "linattn": milliseconds(mine),
        "the other": milliseconds(other),
        "": speed if contest.least_speed else time,
    }


def on_threads(count: int, call: Call) -> Results:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    results = call()
    torch.set_num_threads(before)
    return results


def long_head(bench: Bench, pass_name: str) -> Rows:
    """The reference goes token by token, so the check is against our own unsplit float64 call."""
    problem = DELTA.problem(DELTA.draw(bench.shape(LONG_HEAD, (1, 1, 1024, 16))))
    *inputs, upstream = (x.double() for x in (*problem.inputs, problem.upstream))
    check = Check(on_threads(1, as_call(pass_name, problem.function, inputs, upstream)), 2e-5)
    call, counts = problem.call(pass_name), {"one thread": 1, "two threads": 2}
    one, two = bench.time(
        {name: Contender(partial(on_threads, n, call), check) for name, n in counts.items()}
    ).values()
    yield {
        "": pass_name,
        "one thread": milliseconds(one),
        "two threads": milliseconds(two),
        "gain": Ratio(one / two, at_least=1.3),
    }


TABLES = [
    Table(
        "peers", "cpu", "Gates, ms", against_peers, [(x, *y) for x, y in grid(SHAPES[:2], CONTESTS)]
    ),
    Table(
        "threads",
        "cpu",
        f"The gated delta rule at B,H,T,D = {label(LONG_HEAD)}, ms",
        long_head,
        grid(PASSES),
    ),
    Table("gpu", "cuda", "Decay and the delta rule at B,H,T,D", on_card, grid(CARD_CASES)),
]
