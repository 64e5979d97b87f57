"""Times the diagonal scans on the CPU, against the loops in transformers and one addition."""

import ctypes
from collections.abc import Sequence
from functools import partial

import torch
from memory import extra_resident_bytes
from scan_inputs import draw, scan
from timing import (
    PASSES,
    Call,
    Pass,
    Rows,
    against,
    as_pass,
    best_times,
    in_fresh_process,
    label,
    milliseconds,
    print_table,
    require_close,
)
from torch import Tensor

import linattn

SHAPES = {
    "selective_scan": (1, 2048, 1536),
    "gated_scan": (1, 4096, 2048),
    "rwkv4": (1, 2048, 1024),
}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def mamba_loop(inputs: Sequence[Tensor], upstream: Tensor, backward: bool) -> Pass:
    """It gets its tokens with the channels first, as it wants them, before any timing."""
    from transformers.models.mamba.modeling_mamba import mamba_selective_scan

    theirs = [x.flatten(2).mT.contiguous() if x.dim() > 2 else x for x in (*inputs, upstream)]
    loop = partial(mamba_selective_scan, delta_softplus=True)
    call = as_pass(loop, theirs[:-1], theirs[-1], backward)
    return lambda: tuple(x.mT if x.dim() == 3 else x for x in call())


def rwkv_loop(inputs: Sequence[Tensor], upstream: Tensor, backward: bool) -> Pass:
    from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

    def loop(k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> Tensor:
        return rwkv_linear_attention_cpu((-w).log(), u, k, v)[0]

    return as_pass(loop, inputs, upstream, backward)


def additions(inputs: Sequence[Tensor]) -> dict[str, Call]:
    x, g = inputs
    return {"add": partial(torch.add, x, g), "out=": partial(torch.add, x, g, out=x.clone())}


LOOPS = {"selective_scan": mamba_loop, "rwkv4": rwkv_loop}


def extra_memory(name: str, backward: bool) -> float:
    """As a share of the inputs."""
    inputs = draw(name, SHAPES[name])
    call = as_pass(partial(scan, linattn.models, name), inputs, inputs[0], backward)
    return extra_resident_bytes(call) / sum(x.nbytes for x in inputs)


def contest(name: str, backward: bool) -> list[float]:
    """The seconds of linattn, and then of the loop or the additions. Scans are checked first."""
    # The peers are at their best if freed memory is kept: page faults would be most of their time.
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
    inputs = draw(name, SHAPES[name])
    upstream = torch.randn_like(inputs[0])
    reference = partial(scan, linattn.reference, name)
    expected = as_pass(reference, [x.double() for x in inputs], upstream.double(), backward)()
    calls = {"linattn": as_pass(partial(scan, linattn.models, name), inputs, upstream, backward)}
    if name in LOOPS:
        calls["transformers"] = LOOPS[name](inputs, upstream, backward)
    for contender, call in calls.items():
        for actual, exact in zip(call(), expected, strict=True):
            bound = 1e-5 if contender == "linattn" else 1e-3
            require_close(contender, actual.reshape(exact.shape), exact, bound)
    return list(best_times(calls if name in LOOPS else {**calls, **additions(inputs)}).values())


def rows_against_loops() -> Rows:
    for name in LOOPS:
        for pass_name, backward in PASSES.items():
            ours, theirs = in_fresh_process(partial(contest, name, backward))
            memory = in_fresh_process(partial(extra_memory, name, backward))
            gain = against(theirs / ours, 10 if name == "selective_scan" else 0)
            cells = [milliseconds(ours), milliseconds(theirs), gain]
            share = against(round(100 * max(memory, 0)), 100, at_most=True, unit="%")
            yield [f"`{name}`", label(SHAPES[name]), pass_name, *cells, share]


def rows_against_addition() -> Rows:
    for pass_name, backward in PASSES.items():
        ours, *others = in_fresh_process(partial(contest, "gated_scan", backward))
        goal = float("inf") if backward else 2
        row = [pass_name, milliseconds(ours)]
        for seconds in others:
            row += [milliseconds(seconds), against(ours / seconds, goal, at_most=True)]
        yield row


def compare() -> None:
    header = ["", "B,T,C", "pass", "linattn", "transformers", "gain", "extra memory, of the inputs"]
    print_table("Scans beside the loops in transformers, ms", header, rows_against_loops())
    header = ["", "linattn", "`torch.add`", "of its time", "with `out=`", "of its time"]
    title = f"`gated_scan` at {label(SHAPES['gated_scan'])}, ms"
    print_table(title, header, rows_against_addition())
