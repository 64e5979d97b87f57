"""Times the CPU kernels against their peers: float32, causal, elu + 1, normalised."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import cpu_conv
import cpu_gates
import cpu_heads
import cpu_inputs
import cpu_models
import cpu_rules
import cpu_scans
import cpu_steps
import cpu_window
import onnxruntime
import peers
import plain
import torch
from matplotlib.figure import Figure
from memory import extra_resident_bytes
from timing import (
    Call,
    Rows,
    Shape,
    Tokens,
    against,
    as_pass,
    best_times,
    in_fresh_process,
    label,
    milliseconds,
    print_table,
    random_tokens,
    relative_error,
    require_close,
    with_backward,
)
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import linattn

SHAPES = [(1, 8, 4096, 64), (1, 16, 4096, 128), (8, 8, 512, 64), (1, 1, 65536, 64)]
LENGTHS = [64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384]
PLAIN_FORMS = {"all chunks": plain.all_chunks, "chunk loop": plain.chunk_loop}
PLAIN_CHUNKS = [32, 64, 128, 256]

ours = partial(linattn.linear_attention, is_causal=True)
reference = partial(linattn.reference.linear_attention, is_causal=True)
softmax = partial(scaled_dot_product_attention, is_causal=True)


def checked_calls(
    attends: dict[str, Callable[..., Tensor]], inputs: Tokens, backward: bool
) -> dict[str, Call]:
    """Each contender as a call, once it has given the float64 reference's results."""
    upstream = torch.randn_like(inputs[2])

    def as_call(
        attend: Callable[..., Tensor], xs: Sequence[Tensor]
    ) -> Callable[[], tuple[Tensor, ...]]:
        return as_pass(attend, xs, upstream.to(xs[0]), backward)

    expected = as_call(reference, [x.double() for x in inputs])()
    calls: dict[str, Call] = {}
    for name, attend in attends.items():
        calls[name] = call = as_call(attend, inputs)
        for actual, exact in zip(call(), expected, strict=True):
            require_close(name, actual, exact, 1e-5 if name == "linattn" else 1e-3)
    calls["SDPA"] = as_call(softmax, inputs)  # another function, so it has nothing to match
    return calls


def checked_onnx_runtime(inputs: Tokens) -> Call:
    call = peers.onnx_runtime(*inputs)
    expected = reference(*inputs, feature_map="identity", normalize=False)
    require_close("ONNX Runtime", call(), expected, 1e-3)
    return call


def peer_rows(backward: bool) -> Rows:
    for shape in SHAPES:
        inputs = random_tokens(shape)
        forms = {
            f"{name}/{chunk}": partial(form, chunk=chunk)
            for name, form in PLAIN_FORMS.items()
            for chunk in PLAIN_CHUNKS
        }
        calls = checked_calls({"linattn": ours, **forms}, inputs, backward)
        calls["limit"] = peers.fma_limit
        if not backward:
            calls["ONNX Runtime"] = checked_onnx_runtime(inputs)
        times = best_times(calls, rounds=3)
        mine = times["linattn"]
        plains = [min(times[f"{name}/{c}"] for c in PLAIN_CHUNKS) for name in PLAIN_FORMS]
        flops = (14 if backward else 4) * inputs[0].numel() * shape[3]
        limit = times["limit"] * flops / peers.FMA_FLOPS
        row = [label(shape), *map(milliseconds, (mine, limit, *plains, times["SDPA"]))]
        goal = 0 if shape == SHAPES[3] else 55 if backward else 65
        row += [against(100 * limit / mine, goal, unit="%"), against(min(plains) / mine, 5)]
        if not backward:
            row += [milliseconds(times["ONNX Runtime"]), against(times["ONNX Runtime"] / mine, 3.5)]
        yield row


def compare_with_peers(_: argparse.Namespace) -> None:
    header = [
        "B,H,T,D",
        "linattn",
        "FMA limit",
        *PLAIN_FORMS,
        "SDPA",
        "of the limit",
        "against PyTorch",
    ]
    print_table("Forward, ms", [*header, "ONNX Runtime", "against it"], peer_rows(backward=False))
    print_table("Forward and backward, ms", header, peer_rows(backward=True))


def compare_lengths(arguments: argparse.Namespace) -> None:
    curves: dict[tuple[str, str], list[float]] = {}

    def rows() -> Rows:
        for length in LENGTHS:
            row = [str(length)]
            inputs = random_tokens((1, 8, length, 64))
            for passes in ("forward", "with backward"):
                calls = checked_calls({"linattn": ours}, inputs, passes != "forward")
                times = best_times(calls, rounds=3)
                for name, seconds in times.items():
                    curves.setdefault((name, passes), []).append(seconds * 1e3)
                row += [
                    *map(milliseconds, times.values()),
                    against(times["SDPA"] / times["linattn"], 1),
                ]
            yield row

    columns = ["linattn", "SDPA", "against it"]
    header = ["T", *columns, *(f"{column}, with backward" for column in columns)]
    print_table("Against softmax attention at 1,8,T,64, ms", header, rows())
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, passes), curve in curves.items():
        style = ("C0" if name == "linattn" else "C1") + ("o-" if passes == "forward" else "o--")
        axes.loglog(LENGTHS, curve, style, markersize=3, label=f"{name}, {passes}")
    axes.set(xlabel="tokens", ylabel="ms", title="Causal attention, 8 heads of size 64, float32")
    axes.set_xticks(LENGTHS, map(str, LENGTHS))
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.legend()
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=110)
    print(f"\nDrew {arguments.plot}")


def extra_memory(shape: Shape) -> float:
    """Of a forward and backward call, as a share of the inputs."""
    inputs = random_tokens(shape)
    call = with_backward(ours, inputs, inputs[2])
    return extra_resident_bytes(call) / sum(x.nbytes for x in inputs)


def repeat(call: Call, count: int) -> None:
    for _ in range(count):
        call()


def measure_scaling(_: argparse.Namespace) -> None:
    def rows() -> Rows:
        for batch, heads, length, dim in SHAPES:
            sizes = {n: random_tokens((batch, heads, n * length, dim)) for n in (1, 10)}
            training = {n: with_backward(ours, xs, xs[2]) for n, xs in sizes.items()}
            memory = in_fresh_process(partial(extra_memory, (batch, heads, length, dim)))
            row = [
                label((batch, heads, length, dim)),
                against(100 * memory, 10, at_most=True, unit="%"),
            ]
            forward: dict[int, Call] = {n: partial(ours, *xs) for n, xs in sizes.items()}
            for calls in (forward, training):
                # Ten short calls last as long as the long one, so they meet the same noise.
                times = best_times({1: partial(repeat, calls[1], 10), 10: calls[10]})
                row.append(against(10 * times[10] / times[1], 12, at_most=True))
            yield row

    header = ["B,H,T,D", "extra memory, of the inputs' size", "time at 10 T", "with backward"]
    print_table("Memory and scaling", header, rows())


def measure_drift(_: argparse.Namespace) -> None:
    inputs = random_tokens((1, 1, 1_000_000, 64))
    exact = reference(*(x.double() for x in inputs))
    state, stepwise = linattn.State.zeros(1, 1, 64, 64), torch.empty_like(inputs[2])
    for t in range(exact.size(2)):
        query, key, value, out = (x[:, :, t : t + 1] for x in (*inputs, stepwise))
        out.copy_(linattn.decode_step(query, key, value, state))
    ends = [10**power for power in range(3, 7)]
    rows = (
        [
            name,
            *(
                f"{relative_error(out[:, :, t - 256 : t], exact[:, :, t - 256 : t]):.1e}"
                for t in ends
            ),
        ]
        for name, out in {"chunked": ours(*inputs), "`decode_step`": stepwise}.items()
    )
    print_table("Error of the last 256 outputs", ["after", *(f"{t:,}" for t in ends)], rows)


SECTIONS = {
    "peers": compare_with_peers,
    "lengths": compare_lengths,
    "inputs": lambda _: cpu_inputs.compare(SHAPES[:3]),
    "gates": lambda _: cpu_gates.compare(SHAPES[:2]),
    "rules": lambda _: cpu_rules.compare(),
    "scans": lambda _: cpu_scans.compare(),
    "heads": lambda _: cpu_heads.compare(),
    "conv": lambda _: cpu_conv.compare(),
    "models": lambda _: cpu_models.compare(),
    "window": lambda _: cpu_window.compare(),
    "decode": lambda _: cpu_steps.compare(),
    "scaling": measure_scaling,
    "drift": measure_drift,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=Path("build/cpu_lengths.png"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    print(
        f"{linattn.build_info()['cpu_isa']}, {arguments.threads} threads, "
        f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}"
    )
    for name in arguments.only:
        SECTIONS[name](arguments)


if __name__ == "__main__":
    main()
