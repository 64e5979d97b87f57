"""The checks that linattn makes while a call runs. A graph cannot raise, so it gives NaN."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from onnxscript import ir
from onnxscript.onnx_opset import opset27 as op

from linattn.onnx._values import Value, refuse

_PENDING = "linattn.conditions"  # in a graph's ``meta``


def defer_refusal(
    condition: Value, message: str, *, check: Any, operators: Collection[Any]
) -> None:
    """Translate the operator ``check``, which has no result that could hold a NaN.

    The next of ``operators`` in the graph takes the condition over, so one must follow.
    """
    exported = (condition.producer() or condition).meta["node"].graph
    calls = [node for node in exported.nodes if node.target in (check, *operators)]
    for node in calls:
        node.meta.setdefault("val", ())  # the exporter reads this even of a node without results
    if calls[-1].target is check:
        refuse("a check of an argument's values", f"it guards against this error: {message}")
    count = op.ReduceSum(op.Cast(condition, to=ir.DataType.INT64), keepdims=0)
    condition.graph.meta.setdefault(_PENDING, []).append(count)


def nan_if_refused(results: Sequence[Value], arguments: Sequence[Value]) -> Sequence[Value]:
    """An operator's results, or NaN if a check before it fails or its arguments' sizes differ."""
    faults = arguments[0].graph.meta.pop(_PENDING, []) + _size_mismatches(arguments)
    if not faults:
        return results
    is_right = op.Equal(sum(faults[1:], faults[0]), 0)
    nan = op.Constant(value_float=math.nan)
    return [op.Where(is_right, x, op.CastLike(nan, x)) for x in results]


def _size_mismatches(arguments: Sequence[Value]) -> list[Value]:
    """How far dynamic sizes that were equal in the export differ. ONNX would broadcast a 1."""
    places: dict[str, list[tuple[Value, int]]] = {}
    for x in dict.fromkeys(arguments):
        for dim, symbol in enumerate(x.shape):
            if not isinstance(symbol, int):
                places.setdefault(str(symbol), []).append((x, dim))
    pairs = [(first, other) for first, *others in places.values() for other in others]
    if not pairs:
        return []
    expected, given = (
        op.Concat(*(op.Shape(x, start=dim, end=dim + 1) for x, dim in side), axis=0)
        for side in zip(*pairs, strict=True)
    )
    return [op.ReduceSum(op.Abs(op.Sub(given, expected)), keepdims=0)]
