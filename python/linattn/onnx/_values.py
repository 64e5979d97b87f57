"""The values of an ONNX graph, and the recurrence that the translations come down to.

A translation takes an operator's arguments by name, with a ``Value`` for each tensor, and returns
its output and then its state. It computes in float32, as our kernels sum: the standard operators
would otherwise round gates and the normaliser to the tokens' dtype.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from onnxscript import ir
from onnxscript.onnx_opset import opset27 as op

Value = Any  # an ir.Value, which has Python's arithmetic while the exporter records
_runtime: ContextVar[str | None] = ContextVar("runtime", default=None)


@contextmanager
def targeting(runtime: str | None) -> Iterator[None]:
    """Within this, translations may write the runtime's own operators. None is the standard."""
    token = _runtime.set(runtime)
    try:
        yield
    finally:
        _runtime.reset(token)


def is_for_onnxruntime() -> bool:
    return _runtime.get() == "onnxruntime"


def refuse(what: str, advice: str) -> NoReturn:
    raise NotImplementedError(f"linattn: ONNX cannot express {what}; {advice}")


def float32(x: Value | None) -> Value:
    return x if x is None or x.dtype == ir.DataType.FLOAT else op.Cast(x, to=ir.DataType.FLOAT)


def size(name: str, x: Value, dim: int) -> int:
    """A size that becomes an attribute or a constant of the graph."""
    if not isinstance(x.shape[dim], int):
        refuse(f"a dynamic dimension {dim} of {name}", "only the batch and the length may vary")
    return x.shape[dim]


def zeroed(x: Value | None, mask: Value | None, rank: int) -> Value:
    """``x`` is ``[B, T, ...]``. Tokens where ``mask`` is true become 0, whatever they hold."""
    if x is None or mask is None:
        return x
    return op.Where(op.Unsqueeze(mask, list(range(2, rank))), 0.0, x)


def reshaped(x: Value, *sizes: int) -> Value:
    """From ``[B, T, ...]`` to ``[B, T, *sizes]``."""
    return op.Reshape(x, [0, 0, *sizes])


def shared(x: Value, heads: int, wanted: int) -> Value:
    """``repeat_interleave`` from ``[B, T, heads, D]`` to ``[B, T, wanted, D]``."""
    if heads == wanted:
        return x
    return op.Gather(x, [h * heads // wanted for h in range(wanted)], axis=2)


def recur(
    tokens: Sequence[Value],
    state: Value | None,
    log_decay: Value | None,
    beta: Value | None,
    *,
    query_heads: int,
    heads: int,
) -> tuple[Value, Value]:
    """``LinearAttention``, without a scale: the output and the new state.

    ``tokens`` are the query, key and value. They, the gates and the output are
    ``[B, T, heads·size]``, and a state is ``[B, heads, K, V]``.
    """
    rules = ("linear", "gated") if beta is None else ("delta", "gated_delta")
    out, state = op.LinearAttention(
        *tokens,
        state,
        log_decay,
        beta,
        q_num_heads=query_heads,
        kv_num_heads=heads,
        scale=1.0,
        update_rule=rules[log_decay is not None],
    )
    if is_for_onnxruntime():  # whose operator has the same inputs and attributes
        node = out.producer()
        node.domain, node.version = "com.microsoft", 1
    return out, state
