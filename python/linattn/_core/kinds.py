"""Refuses an argument of the wrong kind, such as a list in the place of a tensor."""

import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

from torch import SymInt, Tensor

# How torch begins the error in which it prints an operator's whole schema.
_MISMATCH = re.compile(
    r"linattn::\w+\(\) Expected a value of type '(?:Optional\[)?(\w+)\]?' "
    r"for argument '(\w+)' but instead found type '(\w+)"
)
_KINDS = {"Tensor": "a tensor", "float": "a float", "int": "an int", "bool": "a bool"}
_STATE_FIELDS = ("kv", "state_key", "state_value", "length")
_NUMBER = (int, float)


def check_tensors(**tensors: object) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            _refuse(name, "Tensor", type(x).__name__)


def check_optional_tensors(**tensors: object) -> None:
    for name, x in tensors.items():
        if x is not None and not isinstance(x, Tensor):
            _refuse(name, "Tensor", type(x).__name__)


def check_integers(**numbers: object) -> None:
    for name, x in numbers.items():
        if isinstance(x, bool) or not (isinstance(x, int) or hasattr(x, "__index__")):
            raise TypeError(f"linattn: {name} must be an int, got {x!r}")


def check_sizes(**sizes: Any) -> None:
    """For the sizes of a new tensor. A symbolic or traced one is left to torch."""
    check_integers(**sizes)
    for name, size in sizes.items():
        if not isinstance(size, (Tensor, SymInt)) and size < 0:
            raise ValueError(f"linattn: {name} must not be negative, got {size}")


def dt_limits(dt_limit: tuple[float, float]) -> tuple[float, float | None]:
    """Mamba's range of dt, with None for no upper limit."""
    is_pair = isinstance(dt_limit, (tuple, list)) and len(dt_limit) == 2
    if not (is_pair and isinstance(dt_limit[0], _NUMBER) and isinstance(dt_limit[1], _NUMBER)):
        raise TypeError(f"linattn: dt_limit must be two numbers, got {dt_limit!r}")
    low, high = dt_limit
    return low, None if high == math.inf else high


def with_kind_errors(operator: Callable[..., Any]) -> Callable[..., Any]:
    """The operator, with a short error for an argument that its schema does not take.

    torch tests the kinds anyway, so a good call pays for no second test.
    """

    def call(*arguments: Any) -> Any:
        try:
            return operator(*arguments)
        except RuntimeError as error:
            reword(error)

    return call


def reword(error: RuntimeError) -> NoReturn:
    """Raise an operator's error again, as a ``TypeError`` if it is about an argument's kind."""
    if (found := _MISMATCH.match(str(error))) is None:
        raise error
    kind, name, given = found.groups()
    if name in _STATE_FIELDS or (name == "z" and " kv" in str(error)):  # Mamba's z is a gate
        name = f"state.{name.removeprefix('state_')}"
    _refuse(name, kind, given)


def _refuse(name: str, kind: str, given: str) -> NoReturn:
    hint = f"; pass torch.tensor({name}) on the tokens' device" if name == "cu_seqlens" else ""
    wanted = _KINDS.get(kind, f"a {kind}")
    raise TypeError(f"linattn: {name} must be {wanted}, got {given}{hint}") from None
