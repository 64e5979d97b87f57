"""Tables of cases, the figures and goals in their cells, and their Markdown."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

Row = Mapping[str, object]  # the cells, by column
Rows = Iterator[Row]


@dataclass(frozen=True)
class Table:
    """``measure(bench, *case)`` checks and times one of ``cases``, and yields its rows."""

    name: str
    device: str  # "cpu" or "cuda"
    title: str
    measure: Callable[..., Rows]
    cases: Sequence[tuple[Any, ...]] = ((),)  # the most important first
    transposed: bool = False  # each row is printed as a column


def grid(*axes: Iterable[object]) -> list[tuple[Any, ...]]:
    """A case for each combination of the axes' values."""
    return list(product(*axes))


def label(*values: object) -> str:
    """A case's name, such as ``1,8,4096,64 forward``."""
    words = (",".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in values)
    return " ".join(words).replace("torch.", "")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}"


@dataclass(frozen=True)
class Ratio:
    """A cell with a ratio or a percentage, and perhaps a goal for it."""

    value: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"

    def __str__(self) -> str:
        return f"{self.value:{'.3g' if self.value < 100 else '.0f'}}{self.unit}"

    def missed_goal(self) -> str | None:
        if self.at_least is not None and not self.value >= self.at_least:
            return f"at least {self.at_least:g}{self.unit}"
        if self.at_most is not None and not self.value <= self.at_most:
            return f"at most {self.at_most:g}{self.unit}"
        return None


def transpose(rows: Iterable[Row]) -> Rows:
    """The first cell of each row becomes the name of a column."""
    if columns := list(rows):
        first, *others = columns[0]
        for name in others:
            yield {"": name} | {str(column[first]): column[name] for column in columns}


def print_table(title: str, rows: Iterable[Row]) -> None:
    """Prints Markdown, each row as soon as it is measured. The first row names the columns."""
    print(f"\n{title}\n", flush=True)
    header: list[str] = []
    for row in rows:
        if not header:
            header = list(row)
            print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
        print(f"| {' | '.join(str(row[column]) for column in header)} |", flush=True)
