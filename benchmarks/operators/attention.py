"""Causal linear attention without gates. On the CPU it is float32, with elu + 1 and normalised."""

from functools import partial

import torch
from torch import Tensor

import linattn
from harness.bench import Bench, Shape
from harness.memory import extra_memory
from harness.problem import (
    BACKWARD,
    FORWARD,
    PASSES,
    Call,
    Check,
    Contender,
    Problem,
    relative_error,
)
from harness.tables import Ratio, Rows, Table, grid, label, microseconds, milliseconds
from operators._rules import BARE, ELU, USUAL_SHAPE, Case, on_card, random_tokens, softmax
from peers import fma_limit, onnx_runtime, plain

SHAPES = [(1, 8, 4096, 64), (1, 16, 4096, 128), (8, 8, 512, 64), (1, 1, 65536, 64)]
QUICK_SHAPE = (2, 2, 256, 16)
LENGTHS = [64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384]
PLAIN_FORMS = {"all chunks": plain.all_chunks, "chunk loop": plain.chunk_loop}
PLAIN_CHUNKS = [32, 64, 128, 256]
CARD_CASES = [
    Case(BARE, USUAL_SHAPE),
    Case(ELU, USUAL_SHAPE),
    Case(BARE, (8, 32, 2048, 256)),
    Case(ELU, (8, 32, 4096, 64), torch.float32),
    *(
        Case(rule, shape)
        for shape in [(8, 32, 4096, 64), (1, 8, 65536, 128), (8, 8, 1024, 64)]
        for rule in (BARE, ELU)
    ),
]

ours = partial(linattn.linear_attention, is_causal=True)
reference = partial(linattn.reference.linear_attention, is_causal=True)


def draw(shape: Shape) -> Problem:
    return Problem(ours, reference, random_tokens(shape))


def against_peers(pass_name: str, bench: Bench, full_shape: Shape) -> Rows:
    shape = bench.shape(full_shape, QUICK_SHAPE)
    problem, is_forward = draw(shape), pass_name == FORWARD
    contenders = {"linattn": problem.contender(pass_name)}
    for name, chunk in grid(PLAIN_FORMS, PLAIN_CHUNKS):
        form = partial(PLAIN_FORMS[name], chunk=chunk)
        contenders[f"{name}/{chunk}"] = problem.contender(pass_name, form, 1e-3)
    contenders["SDPA"] = problem.yardstick(pass_name, softmax)
    contenders["limit"] = Contender(fma_limit.spend, None)
    if is_forward:
        q, k, v = problem.inputs
        check = Check(BARE.attend(linattn.reference, q, k, v), 1e-3)
        contenders["ONNX Runtime"] = Contender(onnx_runtime.linear_attention(q, k, v), check)

    times = bench.time(contenders, rounds=3)
    mine = times["linattn"]
    plains = {name: min(times[f"{name}/{c}"] for c in PLAIN_CHUNKS) for name in PLAIN_FORMS}
    flops = (4 if is_forward else 14) * problem.inputs[0].numel() * shape[3]
    limit = times["limit"] * flops / fma_limit.FLOPS
    shown = {"linattn": mine, "FMA limit": limit, **plains, "SDPA": times["SDPA"]}
    goal = None if full_shape == SHAPES[3] else 65 if is_forward else 55
    row = {
        "B,H,T,D": label(shape),
        **{name: milliseconds(seconds) for name, seconds in shown.items()},
        "of the limit": Ratio(100 * limit / mine, at_least=goal, unit="%"),
        "against PyTorch": Ratio(min(plains.values()) / mine, at_least=5),
    }
    if is_forward:
        row["ONNX Runtime"] = milliseconds(times["ONNX Runtime"])
        row["against it"] = Ratio(times["ONNX Runtime"] / mine, at_least=3.5)
    yield row


def against_softmax(bench: Bench, length: int) -> Rows:
    length = bench.size(length, length // 32)
    problem = draw((1, bench.size(8, 1), length, 64))
    row: dict[str, object] = {"T": length}
    for name, suffix in ((FORWARD, ""), (BACKWARD, ", with backward")):
        contenders = {"linattn": problem.contender(name), "SDPA": problem.yardstick(name, softmax)}
        times = bench.time(contenders, rounds=3)
        for contender, seconds in times.items():
            row[contender + suffix] = milliseconds(seconds)
            bench.defer(plot_lengths, (contender, name, length, seconds))
        row["against it" + suffix] = Ratio(times["SDPA"] / times["linattn"], at_least=1)
    yield row


def plot_lengths(bench: Bench, points: list[tuple[str, str, int, float]]) -> None:
    from matplotlib.figure import Figure

    curves: dict[tuple[str, str], dict[int, float]] = {}
    for contender, pass_name, length, seconds in points:
        curves.setdefault((contender, pass_name), {})[length] = seconds * 1e3
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, pass_name), curve in curves.items():
        style = ("C0" if name == "linattn" else "C1") + ("o-" if pass_name == FORWARD else "o--")
        x, y = zip(*curve.items(), strict=True)
        axes.loglog(x, y, style, markersize=3, label=f"{name}, {pass_name}")
    axes.set(xlabel="tokens", ylabel="ms", title="Causal attention, 8 heads of size 64, float32")
    axes.set_xticks(x, map(str, x))
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.legend()
    bench.options.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(bench.options.plot, dpi=110)
    print(f"\nDrew {bench.options.plot}")


def smallest_call(bench: Bench) -> Rows:
    problem = draw((1, 1, 4, 16))
    contenders = {
        "linattn": problem.contender(FORWARD),
        "SDPA": problem.yardstick(FORWARD, softmax),
    }
    times = bench.time(contenders)
    row = {name: microseconds(seconds) for name, seconds in times.items()}
    yield {**row, "against it": Ratio(times["SDPA"] / times["linattn"], at_least=1)}


def training_memory(_: Bench, shape: Shape) -> float:
    return extra_memory(draw(shape), BACKWARD)


def ten_times(call: Call) -> list[Tensor]:
    for _ in range(10):
        call()
    return []


def scaling(bench: Bench, shape: Shape) -> Rows:
    batch, heads, length, dim = shape = bench.shape(shape, QUICK_SHAPE)
    short, long = draw(shape), draw((batch, heads, 10 * length, dim))
    memory = Ratio(100 * bench.in_fresh_process(training_memory, shape), at_most=10, unit="%")
    row = {"B,H,T,D": label(shape), "extra memory, of the inputs' size": memory}
    for name, column in zip(PASSES, ("time at 10 T", "with backward"), strict=True):
        # Ten short calls last as long as the long one, so they meet the same noise.
        repeated = Contender(partial(ten_times, short.call(name)), None)
        times = bench.time({"short": repeated, "long": long.yardstick(name)})
        row[column] = Ratio(10 * times["long"] / times["short"], at_most=12)
    yield row


def drift(bench: Bench) -> Rows:
    ends = bench.size([10**power for power in range(3, 7)], [300, 1000])
    inputs = random_tokens((1, 1, ends[-1], 64))
    exact = reference(*(x.double() for x in inputs))
    state, stepwise = linattn.State.zeros(1, 1, 64, 64), torch.empty_like(inputs[2])
    for t in range(ends[-1]):
        query, key, value, out = (x[:, :, t : t + 1] for x in (*inputs, stepwise))
        out.copy_(linattn.decode_step(query, key, value, state))
    for name, out in {"chunked": ours(*inputs), "`decode_step`": stepwise}.items():
        errors = {t: relative_error(*(x[:, :, t - 256 : t] for x in (out, exact))) for t in ends}
        yield {"after": name} | {f"{t:,}": f"{error:.1e}" for t, error in errors.items()}


TABLES = [
    Table("forward", "cpu", "Forward, ms", partial(against_peers, FORWARD), grid(SHAPES)),
    Table(
        "backward",
        "cpu",
        "Forward and backward, ms",
        partial(against_peers, BACKWARD),
        grid(SHAPES),
    ),
    Table(
        "lengths",
        "cpu",
        "Against softmax attention at 1,8,T,64, ms",
        against_softmax,
        grid(LENGTHS),
    ),
    Table("smallest", "cpu", "One call at 1,1,4,16, microseconds", smallest_call),
    Table("scaling", "cpu", "Memory and scaling", scaling, grid(SHAPES)),
    Table("drift", "cpu", "Error of the last 256 outputs", drift),
    Table("gpu", "cuda", "Linear attention at B,H,T,D", on_card, grid(CARD_CASES)),
]
