"""Checks and times windowed attention on a GPU, beside linear attention and softmax attention."""

from functools import partial
from typing import Any

import torch
from gpu_cases import BOUNDS
from gpu_timing import extra_bytes, median_seconds
from timing import PASSES, Pass, Rows, as_pass, label, milliseconds, print_table, relative_error
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from window_check import LOG_WEIGHT, expected_results, last_tokens

import linattn

CASES = [  # B, H, T and D; the window; the dtype. With one token it is a step.
    ((8, 32, 4096, 64), 64, torch.bfloat16),
    ((4, 16, 8192, 128), 64, torch.bfloat16),
    ((4, 16, 8192, 128), 1024, torch.bfloat16),
    ((4, 16, 4096, 64), 64, torch.float32),
    ((64, 16, 1, 64), 64, torch.bfloat16),
]
SINKS = 4

Contest = tuple[list[Pass], list[Tensor]]  # the window, linear attention and SDPA; its results


def whole(inputs: list[Tensor], window: int, backward: bool) -> Contest:
    upstream = torch.randn_like(inputs[2])
    attends = [
        partial(
            linattn.windowed_attention, window=window, sinks=SINKS, linear_log_weight=LOG_WEIGHT
        ),
        partial(linattn.linear_attention, is_causal=True),
        partial(scaled_dot_product_attention, is_causal=True),
    ]
    calls = [as_pass(attend, inputs, upstream, backward) for attend in attends]
    return calls, expected_results(inputs, upstream, window, SINKS)


def step(token: list[Tensor], window: int) -> Contest:
    query, key, value = token
    earlier = [torch.randn_like(x.expand(-1, -1, 2 * window, -1)) for x in token]
    options: dict[str, Any] = {"window": window, "sinks": SINKS, "linear_log_weight": LOG_WEIGHT}
    _, state = linattn.windowed_attention_with_state(earlier[0], earlier[1], earlier[2], **options)
    linear_state = linattn.State(state.kv, state.z).clone()
    calls: list[Pass] = [
        lambda: (linattn.windowed_decode_step(query, key, value, state, **options),),
        lambda: (linattn.decode_step(query, key, value, linear_state),),
    ]
    both = [torch.cat(pair, 2) for pair in zip(earlier, token, strict=True)]
    return calls, [expected_results(both, both[2], window, SINKS)[0][:, :, -1:]]


def rows(device: str, wrong: list[str]) -> Rows:
    for shape, window, dtype in CASES:
        if device == "cpu":
            shape = (min(shape[0], 2), 2, min(shape[2], 1200), shape[3])
        case = f"{label(shape)}, window {window}" + " float32" * (dtype == torch.float32)
        inputs = [torch.randn(shape, device=device, dtype=dtype) for _ in range(3)]
        is_step = shape[2] == 1
        for name in ("step",) if is_step else PASSES:
            calls, expected = (
                step(inputs, window) if is_step else whole(inputs, window, PASSES[name])
            )
            errors = list(map(relative_error, map(last_tokens, calls[0]()), expected))
            if not all(error <= BOUNDS[dtype] for error in errors):
                wrong.append(f"the window at {case}, {name}: relative errors {errors}")
                yield [case, name, "WRONG", "", "", "", ""]
                continue
            times = [milliseconds(median_seconds(call, device, as_graph=is_step)) for call in calls]
            memory = ""
            if device == "cuda":
                memory = f"{extra_bytes(calls[0]) / sum(x.nbytes for x in inputs):.0%}"
            yield [case, name, *[*times, ""][:3], memory, f"{max(errors):.1e}"]


def compare(device: str, card: str) -> list[str]:
    """Print the table, and return what linattn got wrong."""
    wrong: list[str] = []
    header = ["B,H,T,D", "pass", "linattn", "linear attention", "SDPA", "extra memory"]
    title = f"{card}: the window, with {SINKS} sinks; ms"
    print_table(title, [*header, "largest error"], rows(device, wrong))
    return wrong
