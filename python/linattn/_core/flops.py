"""The operators' FLOPs for ``FlopCounterMode``. docs/pytorch.md has the convention. Importing this
registers the formulas."""

from functools import partial
from math import prod
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from linattn._core.dimensions import DESCRIPTIONS
from linattn._core.tables import Table, as_tuple, bind, name_of, read_tables


def _count(table: Table, op: Any, *values: Any, out_val: Any, **named: Any) -> int:
    """Two FLOPs for each multiply-add of the forward pass. Each has two more in the backward."""
    description = DESCRIPTIONS[name_of(table.plain)]
    arguments = bind(op, values) | named
    output = table.results[0].name
    arguments[output] = (
        arguments[f"grad_{output}"] if op is table.backward else as_tuple(out_val)[0]
    )
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    shapes = {
        name: dict(zip(description.layout(name, x), x.shape, strict=True))
        for name, x in tensors.items()
    }
    sizes = {letter: size for shape in shapes.values() for letter, size in shape.items()}
    sizes |= description.sizes(arguments)
    total = 0
    for name, letters in description.products:
        if name in shapes:
            places = prod(
                n for letter, n in shapes[name].items() if letter.isupper() or letter == "t"
            )
            total += places * prod(sizes[letter] for letter in letters)
    return (4 if op is table.backward else 2) * total


def _register() -> None:
    for table in read_tables("linattn"):
        for op in table.forms():
            register_flop_formula(op.overloadpacket, get_raw=True)(partial(_count, table, op))


_register()
