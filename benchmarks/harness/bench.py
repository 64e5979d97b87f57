"""One run of the benchmarks: what a case may ask of it, its time limit, and its failures."""

import math
import multiprocessing
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from harness.problem import Contender, WrongResultError
from harness.tables import Ratio, Row, Rows, Table, label, print_table, transpose
from harness.timing import Card, RehearsedCard, Turn, best_times, take_turn

T = TypeVar("T")
Shape = tuple[int, ...]
TURN_SECONDS = 0.2


@dataclass(frozen=True)
class Options:
    """run.py's arguments of these names."""

    quick: bool
    rehearse: bool
    rounds: int | None
    tuning: float
    layers: int | None
    plot: Path


def fresh_process() -> ProcessPoolExecutor:
    """A process with a heap of its own, on as many threads as this one. Its first job starts it."""
    context, threads = multiprocessing.get_context("spawn"), torch.get_num_threads()
    return ProcessPoolExecutor(1, context, torch.set_num_threads, (threads,))


class Bench:
    def __init__(self, options: Options, deadline: float = math.inf) -> None:
        self.options = options
        self.deadline = deadline  # on time.monotonic's clock
        self.card = RehearsedCard() if options.rehearse else Card()  # for the GPU's cases
        self.failures: list[str] = []
        self.cases_run = self.cases_left_out = 0
        self._longest_case = 0.0  # in seconds
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._deferred: dict[Callable[[Bench, list[Any]], None], list[Any]] = defaultdict(list)

    def size(self, full: T, quick: T) -> T:
        return quick if self.options.quick else full

    def shape(self, full: Shape, quick: Shape) -> Shape:
        """``full``, which a quick run cuts down to at most ``quick``."""
        return self.size(full, tuple(map(min, full, quick)))

    def rounds(self, usual: int) -> int:
        return self.options.rounds or self.size(usual, 1)

    def time(
        self,
        contenders: Mapping[str, Contender],
        rounds: int = 5,
        elsewhere: Mapping[str, Turn] | None = None,
    ) -> dict[str, float]:
        """Checks the contenders, and then returns the best seconds of each on the CPU.

        ``elsewhere`` has contenders that another process checks and times. They take turns too.
        """
        for name, contender in contenders.items():
            contender.verify(name)
        turns = {name: partial(self.turn, contender) for name, contender in contenders.items()}
        return best_times({**turns, **(elsewhere or {})}, self.rounds(rounds))

    def turn(self, contender: Contender) -> float:
        return take_turn(contender.call, self.size(TURN_SECONDS, 0))

    def in_fresh_process(self, measure: Callable[..., T], *arguments: object) -> T:
        """``measure(bench, *arguments)``. A quick run saves the seconds that a process takes."""
        if self.options.quick:
            return measure(self, *arguments)
        with fresh_process() as process:
            return process.submit(measure, Bench(self.options), *arguments).result()

    def defer(self, finish: Callable[["Bench", list[T]], None], item: T) -> None:
        """After the last table, ``finish`` is called once with all the items deferred to it."""
        self._deferred[finish].append(item)

    def note(self, text: str, where: str) -> None:
        """Adds a line under the table. Notes with the same text share one."""
        self._notes[text].append(where)

    def fail(self, text: str, where: str) -> None:
        self.note(text, where)
        self.failures.append(f"{where}: {text}")

    def print_table(self, title: str, rows: Iterable[Row]) -> None:
        print_table(title, rows)
        lines = [f"- {text} (at {'; '.join(where)})" for text, where in self._notes.items()]
        if lines:
            print("", *lines, sep="\n", flush=True)
        self._notes.clear()

    def run(self, tables: Mapping[str, Table]) -> None:
        for path, table in tables.items():
            rows = (row for case in table.cases for row in self._rows(path, table, case))
            self.print_table(table.title, transpose(rows) if table.transposed else rows)
        for finish, items in self._deferred.items():
            finish(self, items)

    def _rows(self, path: str, table: Table, case: Sequence[object]) -> Rows:
        """Runs a case, unless less time is left than the longest case so far has taken."""
        where, began = label(path, *case), time.monotonic()
        if began + self._longest_case >= self.deadline:
            self.cases_left_out += 1
            self.note("Left out for lack of time", where)
            return
        self.cases_run += 1
        torch.manual_seed(0)
        try:
            for row in table.measure(self, *case):
                for column, cell in row.items():
                    if isinstance(cell, Ratio) and (goal := cell.missed_goal()):
                        cell_name = ", ".join(filter(None, (label(*case), column)))
                        self.note(f"Missed: {cell} should be {goal}", cell_name)
                yield row
        except WrongResultError as error:
            self.fail(str(error), where)
        except Exception as error:  # the other cases may still tell something
            traceback.print_exc()
            self.fail(f"raised {describe(error)}", where)
        self._longest_case = max(self._longest_case, time.monotonic() - began)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
