"""Times windowed attention on the CPU, against linear attention and softmax attention."""

from functools import partial
from typing import Any

import torch
from memory import extra_resident_bytes
from timing import (
    PASSES,
    Rows,
    against,
    as_pass,
    best_times,
    in_fresh_process,
    label,
    milliseconds,
    print_table,
    random_tokens,
    require_close,
)
from torch.nn.functional import scaled_dot_product_attention
from window_check import LOG_WEIGHT, expected_results, last_tokens

import linattn

SHAPE = (1, 8, 16384, 64)
STEP = (1, 16, 1, 64)
NARROW, WIDE = 64, 4096

windowed = partial(linattn.windowed_attention, linear_log_weight=LOG_WEIGHT)


def extra_memory(window: int, backward: bool) -> float:
    """As a multiple of the inputs."""
    inputs = random_tokens(SHAPE)
    call = as_pass(partial(windowed, window=window), inputs, inputs[2], backward)
    return extra_resident_bytes(call) / sum(x.nbytes for x in inputs)


def whole_sequences() -> Rows:
    inputs, upstream = random_tokens(SHAPE), torch.randn(SHAPE)
    for name, backward in PASSES.items():
        attends = {
            NARROW: partial(windowed, window=NARROW),
            WIDE: partial(windowed, window=WIDE),
            "linear": partial(linattn.linear_attention, is_causal=True),
            "softmax": partial(scaled_dot_product_attention, is_causal=True),
        }
        calls = {key: as_pass(f, inputs, upstream, backward) for key, f in attends.items()}
        for window in (NARROW, WIDE):
            expected = expected_results(inputs, upstream, window, 0)
            for actual, exact in zip(calls[window](), expected, strict=False):
                require_close(f"a window of {window}", last_tokens(actual), exact, 1e-5)
        times = best_times(calls, rounds=4)
        for window in (NARROW, WIDE):
            of_linear, faster = times[window] / times["linear"], times["softmax"] / times[window]
            memory = in_fresh_process(partial(extra_memory, window, backward))
            yield [
                f"{window:,}",
                name,
                *(milliseconds(times[key]) for key in (window, "linear", "softmax")),
                against(of_linear, 3 if window == NARROW else float("inf"), at_most=True),
                against(faster, 1.5),
                against(round(memory, 2), 1.5, at_most=True),
            ]


def steps() -> Rows:
    earlier, token = random_tokens((*STEP[:2], 100, STEP[3])), random_tokens(STEP)
    options: dict[str, Any] = {"window": NARROW, "linear_log_weight": LOG_WEIGHT}
    _, state = linattn.windowed_attention_with_state(*earlier, **options)
    whole = (torch.cat(pair, 2).double() for pair in zip(earlier, token, strict=True))
    expected = linattn.reference.windowed_attention(*whole, **options)[:, :, -1:]
    step = partial(linattn.windowed_decode_step, *token, state, **options)
    require_close("windowed_decode_step", step(), expected, 1e-5)
    linear = partial(linattn.decode_step, *token, linattn.State(state.kv, state.z).clone())
    times = best_times({"window": step, "linear": linear})
    ratio = against(times["window"] / times["linear"], 4, at_most=True)
    yield [*(f"{seconds * 1e6:.1f}" for seconds in times.values()), ratio]


def compare() -> None:
    header = ["window", "pass", "linattn", "`linear_attention`", "SDPA"]
    header += ["of the linear time", "faster than SDPA", "extra memory, of the inputs"]
    print_table(f"The window at {label(SHAPE)}, ms", header, whole_sequences())
    header = ["`windowed_decode_step`", "`decode_step`", "of its time"]
    print_table(f"A step at {label(STEP)} with a window of {NARROW}, µs", header, steps())
