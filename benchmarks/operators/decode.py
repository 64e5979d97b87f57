"""Linear attention's decode step, and on the CPU the other ways to decode."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

import linattn
from harness.bench import Bench, Shape
from harness.problem import Check, Contender, output_only
from harness.tables import Ratio, Rows, Table, grid, label, microseconds
from operators._rules import DELTA, ELU, KDA, TOKEN, Case, on_card, random_tokens
from peers import onnx_runtime

WITHOUT_FEATURES = {"feature_map": "identity", "normalize": False}
RULES = ["elu, normalised", "decay per token", "gated delta"]
SHAPES = [(1, 16, 128, 128), (8, 24, 128, 64)]  # B, H, K, V: Qwen3.5's heads, and Mamba-2's
QUICK_SHAPE = (2, 2, 16, 16)
CARD_CASES = [
    *(Case(rule, (64, 32, 1, 128)) for rule in (ELU, DELTA, KDA)),
    Case(DELTA, (4, 16, 1, 128)),
    *(Case(rule, (64, 32, 1, 128), pooled=True) for rule in (TOKEN, DELTA)),
    *(Case(DELTA, (batch, 32, 1, 128), pooled=True, sharing=2) for batch in (1, 8, 256)),
]


class Inputs(NamedTuple):
    tokens: tuple[Tensor, Tensor, Tensor]
    options: dict[str, Any]

    def state_after(self, state: linattn.State | None = None) -> linattn.State:
        return linattn.linear_attention_with_state(*self.tokens, state, **self.options)[1]

    def check(self, state: linattn.State, bound: float = 1e-5) -> Check:
        q, k, v = (x.double() for x in self.tokens)
        start = (state.kv.double(), state.z.double())
        out, _ = linattn.reference.linear_attention_with_state(q, k, v, start, **self.options)
        return Check(out, bound, output_only)

    def contender(
        self, function: Callable[..., Any], state: linattn.State, **slots: Tensor
    ) -> Contender:
        """Nothing wraps the call, which takes only microseconds."""
        check = self.check(state.select(slots["slots"]) if slots else state)
        return Contender(partial(function, *self.tokens, state, **self.options, **slots), check)


def draw(rule: str, shape: Shape, length: int) -> Inputs:
    batch, heads, key_dim, value_dim = shape
    query, key, value = random_tokens((batch, heads, length, key_dim))
    value = value[..., :value_dim].contiguous()
    if rule == "elu, normalised":
        return Inputs((query, key, value), {})
    options = WITHOUT_FEATURES | {"log_decay": -0.1 * torch.rand(batch, heads, length)}
    if rule == "gated delta":
        options["beta"] = torch.rand(batch, heads, length)
    return Inputs((query, normalize(key, dim=3), value), options)


def against_onnx_runtime(bench: Bench, rule: str) -> Rows:
    shape = bench.shape(SHAPES[0], QUICK_SHAPE)
    token, state = draw(rule, shape, 1), draw(rule, shape, 10).state_after()
    names = {"decay": "log_decay", "beta": "beta"}
    gates = {name: token.options[ours] for name, ours in names.items() if ours in token.options}
    theirs = onnx_runtime.linear_attention(*token.tokens, state.kv.clone(), in_place=True, **gates)

    # Their step is checked twice. The second result shows that the state was updated.
    bare = Inputs(token.tokens, token.options | WITHOUT_FEATURES)
    before = linattn.State(state.kv, state.kv[..., 0, :0])
    Contender(theirs, bare.check(before, 1e-3)).verify("ONNX Runtime")
    contenders = {
        "linattn": token.contender(linattn.decode_step, state),
        "ONNX Runtime": Contender(theirs, bare.check(bare.state_after(before), 1e-3)),
    }
    times = bench.time(contenders, rounds=10)
    yield {
        "rule": rule,
        **{name: microseconds(seconds) for name, seconds in times.items()},
        "against it": Ratio(times["ONNX Runtime"] / times["linattn"]),
    }


def by_age(bench: Bench) -> Rows:
    rule, shape = RULES[0], bench.shape(SHAPES[0], QUICK_SHAPE)
    token, block = draw(rule, shape, 1), draw(rule, shape, bench.size(5000, 5))
    young = old = draw(rule, shape, 10).state_after()
    for _ in range(200):
        old = block.state_after(old)
    states = {"from a state of 10 tokens": young, "of a million": old}
    contenders = {name: token.contender(linattn.decode_step, x) for name, x in states.items()}
    yield {name: microseconds(x) for name, x in bench.time(contenders, rounds=10).items()}


def other_forms(bench: Bench, shape: Shape, rule: str) -> Rows:
    shape = bench.shape(shape, QUICK_SHAPE)
    token, state = draw(rule, shape, 1), draw(rule, shape, 10).state_after()
    pool = state.select(torch.arange(4 * shape[0]) % shape[0])
    slots = torch.randperm(4 * shape[0])[: shape[0]]
    values_first = linattn.State(state.kv.mT.contiguous().mT, state.z.clone())
    step, with_state = linattn.decode_step, linattn.linear_attention_with_state
    forms = {  # with the most time that each should take, as a multiple of the step's
        "with `slots`": (token.contender(step, pool, slots=slots), 1.2),
        "V first": (token.contender(step, values_first), 1.2),
        "a new state, T = 1": (token.contender(with_state, state), 2.5),
        "T = 4": (draw(rule, shape, 4).contender(with_state, state), 5),
    }
    contenders = {name: contender for name, (contender, _) in forms.items()}
    times = bench.time({"step": token.contender(step, state.clone()), **contenders})
    yield {
        "B,H,K,V": label(shape),
        "rule": rule,
        "step, microseconds": microseconds(times["step"]),
        **{x: Ratio(times[x] / times["step"], at_most=goal) for x, (_, goal) in forms.items()},
    }


TITLE = "decode_step at 1,16,1,128, microseconds"
TABLES = [
    Table("peers", "cpu", TITLE, against_onnx_runtime, grid(RULES)),
    Table("age", "cpu", TITLE, by_age),
    Table(
        "forms",
        "cpu",
        "Other forms, as multiples of the step's time",
        other_forms,
        grid(SHAPES, RULES),
    ),
    Table("gpu", "cuda", "decode_step at B,H,T,D", on_card, grid(CARD_CASES)),
]
