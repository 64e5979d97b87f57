"""Checks and times linattn beside its peers, and prints Markdown tables.

Two studies of whole models take arguments of their own: run.py linearized, and run.py recall.
"""

import argparse
import importlib
import math
import sys
import time
import warnings
from importlib import metadata
from pathlib import Path

STUDIES = ("linearized", "recall")
CPU_PEERS = ("onnxruntime", "transformers")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    where = parser.add_mutually_exclusive_group().add_argument
    where("--device", choices=["cpu", "cuda"], help="by default the CPU")
    where("--rehearse", action="store_true", help="a quick run of the GPU's cases on the CPU")
    add("--quick", action="store_true", help="tiny sizes: the checks count, but the times do not")
    add("--only", nargs="+", default=[], metavar="OPERATOR[/TABLE]", help="run these alone")
    add("--cases", nargs="+", default=[], metavar="TEXT", help="those with this in their name")
    add("--list", action="store_true", help="print the cases' names instead of running them")
    add("--seconds", type=float, default=math.inf, help="leave out what does not fit this time")
    add("--threads", type=positive, default=2, help="of the CPU's cases")
    add("--rounds", type=positive, help="the turns of each contender on the CPU")
    add("--layers", type=positive, help="of the whole models, in place of 24")
    add("--plot", type=Path, default=Path("build/cpu_lengths.png"), help="of attention/lengths")
    add(
        "--tuning",
        type=float,
        default=150,
        help="the most seconds that flash-linear-attention may tune its kernels; 0 leaves it out",
    )
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def versions(*packages: str) -> list[str]:
    """The name and version of each package that is installed."""
    return [f"{name} {x.version}" for name in packages for x in metadata.distributions(name=name)]


def run_tables(argv: list[str]) -> None:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    deadline = time.monotonic() + arguments.seconds

    # The imports take seconds, which count against the limit.
    import torch

    import linattn
    from harness.bench import Bench, Options
    from harness.selection import choose
    from harness.tables import label

    device = "cuda" if arguments.rehearse else arguments.device or "cpu"
    try:
        tables = choose(device, arguments.only, arguments.cases)
    except LookupError as error:
        parser.error(f"{error}; --list prints the names")
    if arguments.list:
        print("\n".join(label(path, *case) for path, x in tables.items() for case in x.cases))
        return
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --rehearse runs its cases on the CPU")

    options = Options(
        quick=arguments.quick or arguments.rehearse,
        rehearse=arguments.rehearse,
        rounds=arguments.rounds,
        tuning=arguments.tuning,
        layers=arguments.layers,
        plot=arguments.plot,
    )
    bench = Bench(options, deadline)
    if device == "cpu":
        torch.set_num_threads(arguments.threads)
        machine = f"{linattn.build_info()['cpu_isa']}, {arguments.threads} threads"
        print(machine, f"torch {torch.__version__}", *versions(*CPU_PEERS), sep=", ")
    else:
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # harmless, and in mid-table
        print(f"{bench.card.name()}, torch {torch.__version__}")
        print("Calls are causal, and bfloat16 unless a row says otherwise.")
        print("Times are in ms. A bracket gives one as a multiple of linattn's.")
    if options.quick:
        print("The sizes are tiny, whatever a title says, so times and goals mean nothing.")
    bench.run(tables)
    print(f"\nCases run: {bench.cases_run}. Left out for lack of time: {bench.cases_left_out}.")
    if bench.failures:
        raise SystemExit("\n".join(["These cases failed:", *bench.failures]))
    if not bench.cases_run:
        raise SystemExit("No case fitted the time.")


def main(argv: list[str]) -> None:
    if argv and argv[0] in STUDIES:
        importlib.import_module(f"models.{argv[0]}").main(argv[1:])
    else:
        run_tables(argv)


if __name__ == "__main__":
    main(sys.argv[1:])
