"""Compare every operator on this machine with its plain reference in float64."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import groupby

import torch

import linattn
from linattn.check._cases import CASES
from linattn.check._measure import Case, Phase, measure

LEGEND = """\
Each number is |x - ref| / |ref| against the reference in float64, and its bound follows in
brackets. The times are of small calls, so they say little about speed."""


def main(arguments: Sequence[str] | None = None, cases: Sequence[Case] = CASES) -> int:
    """Run the cases and print their errors. The exit status is 1 if any case fails."""
    parser = argparse.ArgumentParser(prog="python -m linattn.check", description=__doc__)
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    device = usable_device(parser.parse_args(arguments).device or best_device())
    where = describe(device)
    print(f"linattn {linattn.__version__} and torch {torch.__version__} on {where}\n{LEGEND}\n")

    start = time.perf_counter()
    failed = [case for case in cases if not report(case, device)]
    seconds = time.perf_counter() - start
    print(
        f"\n{len(cases) - len(failed)} of {len(cases)} cases passed in {seconds:.0f} s on {where}"
    )
    for case in failed:
        print(f"FAILED: {case}")
    return 1 if failed else 0


def best_device() -> str:
    """A GPU if the machine shows one, even one that torch cannot use, and otherwise the CPU."""
    if torch.cuda.is_available():
        return "cuda"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return "cpu"
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
    return "cuda" if listed.stdout.startswith("GPU ") else "cpu"


def usable_device(name: str) -> torch.device:
    """The named device. Exits with the reason if linattn's kernels cannot run on it."""
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        reason = "the devices are cpu, cuda and cuda:N"
    elif kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        reason = f"torch {torch.__version__} can use {torch.cuda.device_count()} GPUs here"
    elif kind == "cuda" and not linattn.build_info()["cuda"]:
        reason = "this build has no CUDA kernels; reinstall linattn with LINATTN_CUDA=ON"
    else:
        return torch.device(name)
    sys.exit(f"linattn cannot run on {name}: {reason}. To check the CPU, add --device cpu.")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{device}: {card.name}, compute capability {card.major}.{card.minor}"
    isa, threads = linattn.build_info()["cpu_isa"], torch.get_num_threads()
    return f"cpu: {platform.machine()}, the {isa} kernels, {threads} threads"


def report(case: Case, device: torch.device) -> bool:
    """Run one case, print a line for each of its phases, and return whether it passed."""
    print(case, flush=True)
    try:
        phases = measure(case, device)
    except Exception as error:
        print(f"  raised {type(error).__name__}: {error}")
        return False
    for phase in phases:
        print(f"  {phase.name:8} {1e3 * phase.seconds:7.2f} ms  {format_errors(phase)}")
    return all(error.passes for phase in phases for error in phase.errors)


def format_errors(phase: Phase) -> str:
    words = []
    for bound, errors in groupby(phase.errors, lambda error: error.bound):
        words += [f"{x.name} {x.value:.1e}{'' if x.passes else ' MISS'}" for x in errors]
        words[-1] += f" ({bound:.0e})"
    return ", ".join(words)


if __name__ == "__main__":
    sys.exit(main())
