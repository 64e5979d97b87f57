"""The operators' tables, as the library describes them. csrc/ops/table.h explains the fields."""

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from linattn._core.torch_private import schema

Arguments = dict[str, Any]


class Argument(NamedTuple):
    name: str
    initial_value: Any  # in a form that does not take it
    is_state: bool
    is_differentiable: bool
    wanted: str | None
    autocast: str
    batch_rank: int


class Result(NamedTuple):
    name: str
    is_state: bool
    is_differentiable: bool
    saved: bool


class Table(NamedTuple):
    plain: Any
    with_state: Any  # None in an operator without a state, as is the step
    step: Any
    forward: Any
    backward: Any
    arguments: list[Argument]
    results: list[Result]

    def forms(self) -> list[Any]:
        """The entries of the dispatcher that this operator has."""
        return [op for op in self[:5] if op is not None]

    def result_names(self, op: Any) -> list[str]:
        """Those of a form's results, in order. A public form returns only the first of them."""
        if op is self.backward:
            return [row.name for row in self.arguments if row.is_differentiable]
        return [row.name for row in self.results]


def read_tables(namespace: str) -> list[Table]:
    ops = getattr(torch.ops, namespace)

    def read(table: dict[str, Any]) -> Table:
        forms = [getattr(ops, name).default if name else None for name in table["names"]]
        arguments = [Argument(**row) for row in table["arguments"]]
        return Table._make([*forms, arguments, [Result(**row) for row in table["results"]]])

    return [read(table) for table in ast.literal_eval(ops._tables())]


def bind(op: Any, values: Sequence[Any]) -> Arguments:
    """Every argument of ``op`` by name. The dispatcher leaves out trailing defaults."""
    return {
        argument.name: values[i] if i < len(values) else argument.default_value
        for i, argument in enumerate(schema(op).arguments)
    }


def pick(op: Any, arguments: Arguments) -> list[Any]:
    """Those of ``arguments`` that ``op`` takes, in its order."""
    return [arguments.get(name, default) for name, default in bind(op, ()).items()]


def as_tuple(results: Any) -> tuple[torch.Tensor, ...]:
    """An operator's results, of which it returns a single one bare."""
    return results if isinstance(results, tuple) else (results,)


def name_of(op: Any) -> str:
    """Without its namespace."""
    return op.name().partition("::")[2]
