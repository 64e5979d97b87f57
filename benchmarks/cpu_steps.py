"""Times decoding on the CPU: the step against ONNX Runtime, and its other forms against itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import peers
import torch
from timing import Call, Rows, against, best_times, print_table, random_tokens, require_close
from torch import Tensor
from torch.nn.functional import normalize

import linattn

BARE = {"feature_map": "identity", "normalize": False}
RULES = ["elu, normalised", "decay per token", "gated delta"]
SHAPES = [(1, 16, 128, 128), (8, 24, 128, 64)]  # B, H, K, V: Qwen3.5's heads, and Mamba-2's


class Inputs(NamedTuple):
    tokens: tuple[Tensor, Tensor, Tensor]
    options: dict[str, Any]


def draw(rule: str, shape: tuple[int, int, int, int], length: int) -> Inputs:
    batch, heads, key_dim, value_dim = shape
    query, key, value = random_tokens((batch, heads, length, key_dim))
    value = value[..., :value_dim].contiguous()
    if rule == "elu, normalised":
        return Inputs((query, key, value), {})
    options: dict[str, Any] = BARE | {"log_decay": -0.1 * torch.rand(batch, heads, length)}
    if rule == "gated delta":
        options["beta"] = torch.rand(batch, heads, length)
    return Inputs((query, normalize(key, dim=3), value), options)


def state_after(inputs: Inputs, state: linattn.State | None = None) -> linattn.State:
    return linattn.linear_attention_with_state(*inputs.tokens, state, **inputs.options)[1]


def expected_from(inputs: Inputs, state: linattn.State) -> Tensor:
    q, k, v = (x.double() for x in inputs.tokens)
    start = (state.kv.double(), state.z.double())
    return linattn.reference.linear_attention_with_state(q, k, v, start, **inputs.options)[0]


def checked(
    function: Callable[..., Any], inputs: Inputs, state: linattn.State, **slots: Tensor
) -> Call:
    expected = expected_from(inputs, state.select(slots["slots"]) if slots else state)
    call = partial(function, *inputs.tokens, state, **inputs.options, **slots)
    result = call()
    require_close("linattn", result if isinstance(result, Tensor) else result[0], expected, 1e-5)
    return call


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}"


def peer_rows() -> Rows:
    for rule in RULES:
        token, state = draw(rule, SHAPES[0], 1), state_after(draw(rule, SHAPES[0], 10))
        names = {"decay": "log_decay", "beta": "beta"}
        gates = {name: token.options[ours] for name, ours in names.items() if ours in token.options}
        theirs = peers.onnx_runtime(*token.tokens, state.kv.clone(), in_place=True, **gates)
        bare, kv = Inputs(token.tokens, token.options | BARE), state.kv
        for _ in range(2):  # the second result shows that the state was updated
            before = linattn.State(kv, kv[..., 0, :0])
            require_close("ONNX Runtime", theirs(), expected_from(bare, before), 1e-3)
            kv = state_after(bare, before).kv
        calls = {"ours": checked(linattn.decode_step, token, state), "theirs": theirs}
        times = best_times(calls, rounds=10)
        yield [rule, *map(microseconds, times.values()), f"{times['theirs'] / times['ours']:.3g}x"]


def age_row() -> list[str]:
    token, block = draw(RULES[0], SHAPES[0], 1), draw(RULES[0], SHAPES[0], 5000)
    young = old = state_after(draw(RULES[0], SHAPES[0], 10))
    for _ in range(200):
        old = state_after(block, old)
    calls = {n: checked(linattn.decode_step, token, x) for n, x in enumerate((young, old))}
    return [*map(microseconds, best_times(calls, rounds=10).values())]


def form_rows() -> Rows:
    for shape in SHAPES:
        for rule in RULES:
            token, state = draw(rule, shape, 1), state_after(draw(rule, shape, 10))
            pool = state.select(torch.arange(4 * shape[0]) % shape[0])
            slots = torch.randperm(4 * shape[0])[: shape[0]]
            values_first = linattn.State(state.kv.mT.contiguous().mT, state.z.clone())
            calls = {
                "step": checked(linattn.decode_step, token, state.clone()),
                "slots": checked(linattn.decode_step, token, pool, slots=slots),
                "V first": checked(linattn.decode_step, token, values_first),
                "T = 1": checked(linattn.linear_attention_with_state, token, state),
                "T = 4": checked(linattn.linear_attention_with_state, draw(rule, shape, 4), state),
            }
            step, *others = best_times(calls).values()
            ratios = zip(others, (1.2, 1.2, 2.5, 5), strict=True)
            yield [
                ",".join(map(str, shape)),
                rule,
                microseconds(step),
                *(against(seconds / step, goal, at_most=True) for seconds, goal in ratios),
            ]


def compare() -> None:
    title = "decode_step at 1,16,1,128, microseconds"
    print_table(title, ["rule", "linattn", "ONNX Runtime", "against it"], peer_rows())
    print_table(title, ["from a state of 10 tokens", "of a million"], [age_row()])
    forms = ["with `slots`", "V first", "a new state, T = 1", "T = 4"]
    header = ["B,H,K,V", "rule", "step, microseconds", *forms]
    print_table("Other forms, as multiples of the step's time", header, form_rows())
