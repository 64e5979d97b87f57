"""Checks and times the CUDA kernels, and then their peers. Prints Markdown."""

import argparse
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata

import gpu_conv
import gpu_fla
import gpu_peers
import gpu_scans
import gpu_window
import torch
from gpu_cases import (
    BOUNDS,
    CASES,
    RULES,
    Case,
    as_call,
    attend,
    draw,
    error_of,
    expected_results,
    least_bytes,
)
from gpu_peers import Outcomes
from gpu_timing import copy_seconds, extra_bytes, median_seconds
from timing import Rows, milliseconds, print_table
from torch import Tensor

SECONDS_AFTER_TUNING = 35  # to time flash-linear-attention


@dataclass
class Ours:
    """What the peers are compared with."""

    seconds: dict[tuple[Case, str], float] = field(default_factory=dict)
    expected: dict[Case, Tensor] = field(default_factory=dict)  # the last outputs, in float64
    wrong: list[str] = field(default_factory=list)

    def rows(self, cases: Iterable[Case], device: str) -> Rows:
        for case in cases:
            inputs, upstream = draw(case, device)
            expected = expected_results(case, inputs, upstream)
            if not case.pooled:  # which the peers are not asked for
                self.expected[case] = expected[0][:, :, -16:].cpu()
            for name in case.passes:
                call = as_call(partial(attend, case), name, inputs, upstream)
                errors = list(map(error_of, call(), expected))
                if not all(error <= BOUNDS[case.dtype] for error in errors):
                    listed = ", ".join(f"{error:.1e}" for error in errors)
                    self.wrong.append(f"{case}, {name}: relative errors {listed}")
                    yield [str(case), name, "WRONG", "", "", "", listed]
                    continue
                mine = self.seconds[case, name] = median_seconds(
                    call, device, as_graph=case.is_step
                )
                traffic = least_bytes(name, inputs, upstream)
                copy = copy_seconds(traffic, device, as_graph=case.is_step)
                cells = [milliseconds(mine), milliseconds(copy), f"{copy / mine:.1%}"]
                size = sum(x.nbytes for x in inputs.values())
                cells.append(f"{extra_bytes(call) / size:.0%}" if device == "cuda" else "")
                yield [str(case), name, *cells, f"{max(errors):.1e}"]


def print_comparison(
    title: str,
    peers: Sequence[str],
    results: Iterable[tuple[Case, Outcomes, list[str]]],
    ours: Ours,
    more_columns: Sequence[str] = (),
) -> None:
    """A table of the peers' times, and under it a line for each reason that one is missing."""
    missing: dict[str, list[str]] = defaultdict(list)

    def cell(case: Case, name: str, peer: str, outcome: float | str | None) -> str:
        if outcome is None:
            return ""
        if isinstance(outcome, str):
            missing[f"{peer} {outcome}"].append(f"{case}, {name}")
            return "not timed"
        mine = ours.seconds.get((case, name))
        return milliseconds(outcome) + (f" ({outcome / mine:.3g}x)" if mine else "")

    def rows() -> Rows:
        for case, outcomes, more_cells in results:
            for name in case.passes:
                mine = ours.seconds.get((case, name))
                cells = [cell(case, name, peer, outcomes.get((name, peer))) for peer in peers]
                yield [
                    str(case),
                    name,
                    milliseconds(mine) if mine else "WRONG",
                    *cells,
                    *more_cells,
                ]

    header = ["case and B,H,T,D", "pass", "linattn", *peers, *more_columns]
    print_table(f"{title}; ms, and in brackets as a multiple of linattn's time", header, rows())
    print()
    for reason, where in missing.items():
        print(f"- {reason} (at {'; '.join(where)})")


def compare_with_torch(ours: Ours, device: str, card: str) -> None:
    results = []
    for case, expected in ours.expected.items():
        if peers := gpu_peers.in_torch(case):
            faulty = gpu_peers.faults(case, peers, expected, device)
            results.append((case, gpu_peers.outcomes(case, peers, faulty, device), list[str]()))
    title = f"{card}: beside plain PyTorch, and softmax attention at the same size"
    print_comparison(title, gpu_peers.TORCH, results, ours)


def compare_with_fla(ours: Ours, device: str, card: str, tuning: float, deadline: float) -> None:
    try:
        peer = f"flash-linear-attention {metadata.version('fla-core')}"
        peer += f" on Triton {metadata.version('triton')}"
    except metadata.PackageNotFoundError as error:
        print(f"flash-linear-attention is not timed: {error.name} is not installed.")
        return
    tuning = min(tuning, deadline - time.monotonic() - SECONDS_AFTER_TUNING)
    if tuning <= 0:
        print(f"{peer} is not timed: no time is left to tune it.")
        return
    began = time.monotonic()
    workers = gpu_fla.tuned_workers(ours.expected, device, tuning)
    took = time.monotonic() - began
    results = (
        (w.case, w.outcomes(deadline), [f"{w.tally.tried} of {w.tally.offered}" if w.tally else ""])
        for w in workers
    )
    title = f"{card}: beside {peer}, tuned for {took:.0f} s of the {tuning:.0f} s allowed"
    print_comparison(title, gpu_peers.FLA, results, ours, ["configurations tried"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu rehearses this script on small shapes",
    )
    parts = [*RULES, "conv", "scans", "window"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="these rules")
    parser.add_argument(
        "--tuning",
        type=float,
        default=150,
        help="the seconds that flash-linear-attention may tune its kernels; 0 leaves it out",
    )
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="cut that tuning short to end by then"
    )
    arguments = parser.parse_args()
    device, deadline = arguments.device, time.monotonic() + arguments.seconds
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu rehearses this script")
    cases = [c if device == "cuda" else c.shrunk() for c in CASES if c.rule in arguments.only]
    card = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU"

    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # harmless, and in mid-table
    ours = Ours()
    print_table(
        f"{card}, torch {torch.__version__}: causal, bfloat16 unless it says otherwise; ms",
        [
            "case and B,H,T,D",
            "pass",
            "linattn",
            "copy",
            "of copy bandwidth",
            "extra memory",
            "largest error",
        ],
        ours.rows(cases, device),
    )
    if "conv" in arguments.only:
        ours.wrong += gpu_conv.compare(device, card)
    if "scans" in arguments.only:
        ours.wrong += gpu_scans.compare(device, card)
    if "window" in arguments.only:
        ours.wrong += gpu_window.compare(device, card)
    compare_with_torch(ours, device, card)
    compare_with_fla(ours, device, card, arguments.tuning, deadline)
    if ours.wrong:
        raise SystemExit("\n".join(["linattn is wrong at", *ours.wrong]))


if __name__ == "__main__":
    main()
