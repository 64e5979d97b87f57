"""Runs a test on every operator, at the sizes that a table gives for it."""

import inspect
from functools import partial
from itertools import product

import pytest
from contract import short
from descriptions import OPERATORS


def grid(**values):
    """A row of a table for each combination. Only lists are alternatives; a tuple is one value."""
    choices = [x if isinstance(x, list) else [x] for x in values.values()]
    return [dict(zip(values, row, strict=True)) for row in product(*choices)]


def every_operator(defaults, **tables):
    """Parametrises `op`, `draw`, and the test's other arguments that `defaults` names.

    `defaults` holds the arguments of a `grid`. An operator runs that grid, unless `tables` has
    rows under its name or its family's, which then override values of the grid. "marks" marks a
    row. The values that the test does not take are bound to `draw`, the operator's method.
    """
    known = {name for op in OPERATORS for name in (op.name, op.family)}
    assert tables.keys() <= known, tables.keys() - known

    def parametrize(test):
        own = [name for name in inspect.signature(test).parameters if name in defaults]
        cases = []
        for op in OPERATORS:
            for row in tables.get(op.name, tables.get(op.family, [{}])):
                rest = {name: x for name, x in defaults.items() if name not in row}
                for case in grid(**rest):
                    varied = {name: x for name, x in case.items() if isinstance(rest[name], list)}
                    cases.append(parameters(op, case | row, own, varied | row))
        return pytest.mark.parametrize(("op", "draw", *own), cases)(test)

    return parametrize


def parameters(op, values, own, shown):
    marks, _ = values.pop("marks", ()), shown.pop("marks", None)
    marks = [*op.marks, *(marks if isinstance(marks, tuple | list) else [marks])]
    arguments = [values.pop(name) for name in own]
    name = f"{op.name}-{short(shown)}"
    return pytest.param(op, partial(op.draw, **values), *arguments, marks=marks, id=name)
