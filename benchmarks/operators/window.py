"""Windowed attention, beside linear attention and softmax attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import elu, pad, scaled_dot_product_attention

import linattn
from harness.bench import Bench, Shape
from harness.card_rows import Peer, card_rows
from harness.memory import extra_memory
from harness.problem import BOUNDS, PASSES, Check, Contender, Problem
from harness.tables import Ratio, Rows, Table, grid, label, microseconds, milliseconds
from operators._rules import random_tokens, softmax

LOG_WEIGHT = -8.0  # with which both parts matter
LAST = 64  # the tokens that are checked, whose results no earlier query affects
CPU_SHAPE, CPU_STEP = (1, 8, 16384, 64), (1, 16, 1, 64)
SHARED_STEP, SHARED_HEADS = (1, 32, 1, 64), 8  # of the query; of the key and the value
QUICK_SHAPE, QUICK_WINDOW = (2, 2, 192, 16), 96
NARROW, WIDE = 64, 4096
CARD_SINKS = 4
CARD_CASES = [  # B, H, T and D; the window; the dtype. With one token it is a step.
    ((8, 32, 4096, 64), 64, torch.bfloat16),
    ((64, 16, 1, 64), 64, torch.bfloat16),
    ((4, 16, 8192, 128), 64, torch.bfloat16),
    ((4, 16, 8192, 128), 1024, torch.bfloat16),
    ((4, 16, 4096, 64), 64, torch.float32),
]

linear = partial(linattn.linear_attention, is_causal=True)


def by_definition(window: int, sinks: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The outputs of the LAST tokens. The earlier ones are zeros."""
    query, keys = query[:, :, -LAST:], torch.arange(key.size(2), device=key.device)
    age = keys[-LAST:, None] - keys
    near = (query @ key.mT * key.size(3) ** -0.5).exp()
    far = (elu(query) + 1) @ (elu(key) + 1).mT * torch.e**LOG_WEIGHT
    weights = near.where((age < window) | (keys < sinks), far) * (age >= 0)
    return pad(weights @ value / weights.sum(3, keepdim=True), (0, 0, len(keys) - LAST, 0))


def options_of(window: int, sinks: int) -> dict[str, Any]:
    return {"window": window, "sinks": sinks, "linear_log_weight": LOG_WEIGHT}


def whole(tokens: list[Tensor], window: int, sinks: int = 0) -> Problem:
    ours = partial(linattn.windowed_attention, **options_of(window, sinks))
    reference = partial(by_definition, window, sinks)
    return Problem(ours, reference, tokens, lambda x: x[-1:, -1:], lambda x: x[:, :, -LAST:])


def states_after(
    earlier: list[Tensor], window: int, sinks: int
) -> tuple[linattn.WindowState, linattn.State]:
    """The window's state, and a copy of its linear part."""
    query, key, value = earlier
    _, state = linattn.windowed_attention_with_state(query, key, value, **options_of(window, sinks))
    return state, linattn.State(state.kv, state.z).clone()


def cpu_problems(bench: Bench) -> dict[int, Problem]:
    tokens = random_tokens(bench.shape(CPU_SHAPE, QUICK_SHAPE))
    return {NARROW: whole(tokens, NARROW), WIDE: whole(tokens, bench.size(WIDE, QUICK_WINDOW))}


def memory(bench: Bench, window: int, pass_name: str) -> float:
    return extra_memory(cpu_problems(bench)[window], pass_name)


def sequences_on_cpu(bench: Bench, pass_name: str) -> Rows:
    problems = cpu_problems(bench)
    contenders = {f"a window of {x}": problems[x].contender(pass_name) for x in problems}
    contenders["linear"] = problems[NARROW].yardstick(pass_name, linear)
    contenders["softmax"] = problems[NARROW].yardstick(pass_name, softmax)
    times = bench.time(contenders, rounds=4)
    for window in problems:
        mine = times[f"a window of {window}"]
        extra = round(bench.in_fresh_process(memory, window, pass_name), 2)
        goal = 3 if window == NARROW else None
        yield {
            "window": f"{window:,}",
            "pass": pass_name,
            "linattn": milliseconds(mine),
            "`linear_attention`": milliseconds(times["linear"]),
            "SDPA": milliseconds(times["softmax"]),
            "of the linear time": Ratio(mine / times["linear"], at_most=goal),
            "faster than SDPA": Ratio(times["softmax"] / mine, at_least=1.5),
            "extra memory, of the inputs": Ratio(extra, at_most=1.5),
        }


def step_on_cpu(bench: Bench) -> Rows:
    earlier = random_tokens((*CPU_STEP[:2], 100, CPU_STEP[3]))
    q, k, v = token = random_tokens(CPU_STEP)
    (state, linear_state), options = states_after(earlier, NARROW, 0), options_of(NARROW, 0)
    both = (torch.cat(pair, 2).double() for pair in zip(earlier, token, strict=True))
    check = Check(linattn.reference.windowed_attention(*both, **options)[:, :, -1:], 1e-5)
    step = partial(linattn.windowed_decode_step, q, k, v, state, **options)
    contenders = {
        "`windowed_decode_step`": Contender(step, check),
        "`decode_step`": Contender(partial(linattn.decode_step, q, k, v, linear_state), None),
    }
    mine, other = (times := bench.time(contenders)).values()
    row = {name: microseconds(seconds) for name, seconds in times.items()}
    yield {**row, "of its time": Ratio(mine / other, at_most=4)}


def step_beside_softmax(bench: Bench, dtype: torch.dtype, window: int) -> Rows:
    """SDPA only reads its cache. It is faster when the heads that share keys pose as tokens."""
    batch, _, _, size = SHARED_STEP
    keys = bench.size(window, min(window, QUICK_WINDOW))
    query = torch.randn(SHARED_STEP, dtype=dtype)
    key, value = torch.randn(2, batch, SHARED_HEADS, keys + 2, size, dtype=dtype)
    old_key, old_value = key[:, :, :-1], value[:, :, :-1]
    token = (query, key[:, :, -1:].contiguous(), value[:, :, -1:].contiguous())
    contenders, checks = {}, {}
    for name, feature_map in (("softmax part", None), ("both parts", "elu")):
        options: dict[str, Any] = options_of(keys, 0) | {"feature_map": feature_map}
        state = linattn.windowed_attention_with_state(old_key, old_key, old_value, **options)[1]
        exact = linattn.reference.windowed_attention_with_state(
            query.double(), token[1].double(), token[2].double(), state.to(torch.float64), **options
        )
        checks[feature_map] = Check(exact[0], BOUNDS[dtype])
        step = partial(linattn.windowed_decode_step, *token, state, **options)
        contenders[name] = Contender(step, checks[feature_map])
    cache = (key[:, :, -keys:].contiguous(), value[:, :, -keys:].contiguous())
    as_tokens = partial(scaled_dot_product_attention, query.view(batch, SHARED_HEADS, -1, size))
    contenders["SDPA"] = Contender(
        partial(scaled_dot_product_attention, query, *cache, enable_gqa=True), checks[None]
    )
    contenders["SDPA, heads as tokens"] = Contender(
        partial(as_tokens, *cache), checks[None]._replace(select=lambda x: [x[0].view_as(query)])
    )
    alone, both, plain, folded = (times := bench.time(contenders)).values()
    yield {
        "dtype": str(dtype).removeprefix("torch."),
        "window": f"{window:,}",
        **{name: microseconds(seconds) for name, seconds in times.items()},
        "softmax part, faster than SDPA": Ratio(plain / alone, at_least=2),
        "both parts, likewise": Ratio(plain / both),
        "softmax part, than heads as tokens": Ratio(folded / alone),
    }


def step_on_card(token: list[Tensor], window: int) -> tuple[Problem, Peer]:
    """The step after two windows of tokens, and linear attention's step."""
    earlier = [torch.randn_like(x.expand(-1, -1, 2 * window, -1)) for x in token]
    state, linear_state = states_after(earlier, window, CARD_SINKS)

    def reference(*head: Tensor) -> Tensor:
        both = (torch.cat([x[-1:, -1:].double(), y], 2) for x, y in zip(earlier, head, strict=True))
        return by_definition(window, CARD_SINKS, *both)[:, :, -1:]

    step = partial(linattn.windowed_decode_step, state=state, **options_of(window, CARD_SINKS))
    problem = Problem(step, reference, token, lambda x: x[-1:, -1:], state_traffic=0)
    return problem, Peer(partial(linattn.decode_step, state=linear_state), None)


def on_card(bench: Bench, shape: Shape, window: int, dtype: torch.dtype) -> Rows:
    shape, window = bench.shape(shape, QUICK_SHAPE), bench.size(window, min(window, QUICK_WINDOW))
    name = f"{label(shape)}, window {window}" + " float32" * (dtype == torch.float32)
    tokens = [torch.randn(shape, device=bench.card.device, dtype=dtype) for _ in range(3)]
    if shape[2] == 1:
        problem, linear_step = step_on_card(tokens, window)
        peers = {"linear attention": linear_step, "SDPA": None}
    else:
        problem = whole(tokens, window, CARD_SINKS)
        peers = {"linear attention": Peer(linear, None), "SDPA": Peer(softmax, None)}
    yield from card_rows(bench, name, problem, peers, with_copy=False)


TABLES = [
    Table("peers", "cpu", f"The window at {label(CPU_SHAPE)}, ms", sequences_on_cpu, grid(PASSES)),
    Table("step", "cpu", f"A step at {label(CPU_STEP)} with a window of {NARROW}, µs", step_on_cpu),
    Table(
        "shared_step",
        "cpu",
        f"A step at {label(SHARED_STEP)} on {SHARED_HEADS} key heads, beside SDPA, µs",
        step_beside_softmax,
        grid((torch.float32, torch.bfloat16), (NARROW, 1024)),
    ),
    Table("gpu", "cuda", f"The window at B,H,T,D, with {CARD_SINKS} sinks", on_card, CARD_CASES),
]
