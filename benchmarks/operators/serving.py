"""Steps as a server makes them: drafts, prompts beside decoding, snapshots, half-precision pools
and batch invariance. On a GPU the tokens are bfloat16, and every call is a graph's replay."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import linattn
from harness.bench import Bench
from harness.problem import Call, Check, Contender, Results, relative_error
from harness.tables import Ratio, Rows, Table, grid, label, microseconds
from operators._pools import RECURRENCES, Load, Probe, draw_load
from operators._rules import USUAL_DECAY
from peers import onnx_runtime

HALF = (torch.bfloat16, torch.float16)
# B, T and H, which is the model's where it is 0. By default a single long head is split.
INVARIANT_CASES = [(1, 4096, 1), (1, 4096, 0), (8, 512, 0), (8, 1, 0)]
WEAK_DECAY = 1e-3  # a token then takes less from the state than bfloat16 resolves


def draw(
    bench: Bench, device: str, name: str, batch: int, length: int, rows: int, heads: int = 0
) -> Load:
    shape = (batch, length, bench.size(heads or RECURRENCES[name].heads, 1))
    if device == "cpu":
        return draw_load(name, shape, rows)
    return draw_load(name, shape, rows, bench.card.device, torch.bfloat16)


def seconds(
    bench: Bench, device: str, contenders: Mapping[str, Contender], rounds: int = 5
) -> dict[str, float]:
    """Checks the contenders, and then times them."""
    if device == "cpu":
        return bench.time(contenders, rounds)
    for name, contender in contenders.items():
        contender.verify(name)
    return {n: bench.card.median_seconds(x.call, as_graph=True) for n, x in contenders.items()}


def cells(times: Mapping[str, float]) -> dict[str, str]:
    return {name: microseconds(x) for name, x in times.items()}


def both(first: Call, second: Call) -> Results:
    """Makes two calls, and returns the first one's output."""
    out = first()
    second()
    return out


def drafts(device: str, bench: Bench, name: str) -> Rows:
    """Every token is accepted, which is the most work."""
    batch = bench.size(8, 2)
    four, slots = draw(bench, device, name, batch, 4, batch), list(range(batch))
    one = four.on_tokens(lambda x: x[:, :1].contiguous()).on_copy()
    verify = four.step(slots=slots, dry_run=True)
    commit = four.step(slots=slots, accepted=[4] * batch)
    contenders = {
        "step": Contender(one.step(slots=slots), one.check(Probe())),
        "verify and commit": Contender(partial(both, verify, commit), four.check(Probe())),
    }
    times = seconds(bench, device, contenders)
    ratio = Ratio(times["verify and commit"] / times["step"], at_most=2.5)
    yield {"recurrence": name, **cells(times), "steps": ratio}


def against_onnx_runtime(bench: Bench) -> Rows:
    """ONNX Runtime counts with the faster of its two ways."""
    load = draw(bench, "cpu", "gated delta", 1, 4, 1)
    check = load.check(Probe())
    q, k, v, g, beta = (x.transpose(1, 2) for x in load.operands)
    of_output = Check(check.expected[0], 1e-3, lambda results: [results[0][:, -1:].transpose(1, 2)])
    contenders = {"linattn": Contender(load.step(), check)}
    for name, in_place in (("ONNX Runtime in place", True), ("to a new state", False)):
        theirs = onnx_runtime.linear_attention(
            q, k, v, load.pool[0].clone(), in_place=in_place, decay=g, beta=beta
        )
        contenders[name] = Contender(theirs, of_output)
    times = bench.time(contenders)
    ours, *others = times.values()
    yield {**cells(times), "against it": Ratio(min(others) / ours, at_least=1.5)}


def prompt_beside_decoding(device: str, bench: Bench, name: str) -> Rows:
    prompt, requests = bench.shape((512, 31), (70, 2))
    mixed = draw(bench, device, name, 1, prompt + requests, 1 + requests)
    apart, slots = mixed.on_copy(), list(range(1 + requests))
    prefill = apart.on_tokens(lambda x: x[:, :prompt].contiguous()).step(slots=slots[:1])
    decode = apart.on_tokens(lambda x: x[0, prompt:, None].contiguous()).step(slots=slots[1:])
    together = mixed.step(slots=slots, cu_seqlens=[0, *range(prompt, prompt + requests + 1)])
    first, last = Probe(slice(prompt), 0, 0), Probe(slice(-1, None))
    Contender(decode, apart.check(last)).verify("decoding")
    contenders = {
        "two calls": Contender(partial(both, prefill, decode), apart.check(first)),
        "one call": Contender(together, mixed.check(first, last)),
    }
    times = seconds(bench, device, contenders)
    ratio = Ratio(times["one call"] / times["two calls"], at_most=1.15)
    yield {"recurrence": name, **cells(times), "ratio": ratio}


def snapshots(device: str, bench: Bench, name: str) -> Rows:
    """The snapshots are off the chunks' boundaries."""
    length, at = bench.shape((2048, 1001), (70, 37))
    load = draw(bench, device, name, 2, length, 4)
    plain, whole = load.on_copy(), Probe(read=1, written=1)
    step = load.step(slots=[0, 1], snapshot_at=[at, at], snapshot_slots=[2, 3])
    contenders = {
        "without": Contender(plain.step(slots=[0, 1]), plain.check(whole)),
        "with": Contender(step, load.check(whole, Probe(slice(at), 1, 3))),
    }
    times = seconds(bench, device, contenders, rounds=8)
    ratio = Ratio(times["with"] / times["without"], at_most=1.05)
    yield {"recurrence": name, **cells(times), "ratio": ratio}


def half_pools(device: str, bench: Bench, name: str) -> Rows:
    batch = bench.size(64, 2)
    load, slots = draw(bench, device, name, batch, 1, batch), list(range(batch))
    loads = {"float32": load} | {label(dtype): load.on_copy(dtype) for dtype in HALF}
    contenders = {n: Contender(x.step(slots=slots), x.check(Probe())) for n, x in loads.items()}
    times = seconds(bench, device, contenders)
    yield {
        "recurrence": name,
        **cells(times),
        "bfloat16 is faster by": Ratio(times["float32"] / times["bfloat16"], at_least=1.5),
        "float16 by": Ratio(times["float32"] / times["float16"]),
    }


def invariantly(call: Call) -> Results:
    with linattn.batch_invariant():
        return call()


def invariance(device: str, bench: Bench, name: str, sizes: tuple[int, int, int]) -> Rows:
    batch, length = bench.shape(sizes[:2], (2, 70))
    usual = draw(bench, device, name, batch, length, batch, sizes[2])
    other = usual.on_copy()
    contenders = {
        "default": Contender(usual.step(), usual.check(Probe())),
        "`batch_invariant`": Contender(partial(invariantly, other.step()), other.check(Probe())),
    }
    times = seconds(bench, device, contenders, rounds=3)
    yield {
        "recurrence": name,
        "B,T,H": label(tuple(usual.operands[0].shape[:3])),
        **cells(times),
        "ratio": Ratio(times["`batch_invariant`"] / times["default"]),
    }


def token_by_token(load: Load) -> Tensor:
    each = (
        partial(Tensor.narrow, dim=1, start=t, length=1) for t in range(load.operands[0].size(1))
    )
    return torch.cat([load.on_tokens(token).step()() for token in each], 1)


def drift(bench: Bench, name: str, decay: float) -> Rows:
    """From the empty state. The log decay of a token is uniform between ``-decay`` and 0."""
    load = draw_load(name, (1, bench.size(4096, 16), 2), 1, decay=decay)
    for x in load.pool:
        x.zero_()
    halves = {label(dtype): load.on_copy(dtype) for dtype in HALF}
    check, single = load.check(Probe()), token_by_token(load)
    Contender(lambda: single, check).verify("the float32 pool")
    row = {"recurrence": name, "mean log decay": f"{0 - decay / 2:g}"}
    for column, half in halves.items():
        row[column] = f"{relative_error(token_by_token(half)[:, -256:], single[:, -256:]):.1e}"
    yield row


def timed_tables(device: str) -> list[Table]:
    each = grid(RECURRENCES)
    tables: list[tuple[str, str, Callable[..., Rows], list[Any]]] = [
        ("drafts", "Verifying and committing 4 tokens at batch 8", drafts, each),
        ("mixed", "A prompt of 512 and 31 decoding requests", prompt_beside_decoding, each),
        ("snapshots", "Two sequences of 2,048 tokens, with a snapshot each", snapshots, each),
        ("pools", "A step at batch 64, by the pool's dtype", half_pools, each),
        ("invariance", "Steps of T tokens", invariance, grid(RECURRENCES, INVARIANT_CASES)),
    ]
    return [
        Table(name, device, f"{title}, microseconds", partial(measure, device), cases)
        for name, title, measure, cases in tables
    ]


TABLES = [
    *timed_tables("cpu"),
    Table(
        "peers",
        "cpu",
        "4 tokens of gated delta in place, 32 heads of 128, microseconds",
        against_onnx_runtime,
    ),
    Table(
        "drift",
        "cpu",
        "The last 256 outputs of 4,096 steps, relative error against a float32 pool",
        drift,
        [*grid(["gated delta", "Mamba-2"], [USUAL_DECAY, WEAK_DECAY]), ("elu, normalised", 0.0)],
    ),
    *timed_tables("cuda"),
]
