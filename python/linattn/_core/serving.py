"""The keywords that every in-place step takes. docs/serving.md explains them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from linattn._core.checks import is_capturing
from linattn._core.kinds import check_integers, reword
from linattn._core.torch_private import schema

#: An int32 or int64 vector on the tokens' device, or a list of ints.
Integers = Tensor | Sequence[int]

_LISTS = (list, tuple, range)


class Serving(TypedDict, total=False):
    """A step's keywords after ``slots``. :func:`linattn.decode_step` describes them."""

    cu_seqlens: Integers | None
    read_slots: Integers | None
    snapshot_at: Integers | None
    snapshot_slots: Integers | None
    accepted: Integers | None
    dry_run: bool


_KEYWORDS = tuple(Serving.__annotations__)


def as_step(operator: Any) -> Callable[..., Any]:
    """A step's operator, which takes lists for vectors and gives ``with_kind_errors``'s errors.

    Pass it the arguments up to ``slots`` or further by position, and :class:`Serving` by keyword.
    """
    slots_at = [argument.name for argument in schema(operator).arguments].index("slots")

    def call(*arguments: Any, **serving: Any) -> Any:
        slots = arguments[slots_at]
        if slots is not None and type(slots) is not Tensor:  # isinstance would take longer
            slots = as_vector("slots", slots, arguments[0])
            arguments = (*arguments[:slots_at], slots, *arguments[slots_at + 1 :])
        try:
            if serving:
                return operator(*arguments, **read_serving(serving, arguments[0]))
            return operator(*arguments)
        except RuntimeError as error:
            reword(error)

    return call


def read_serving(serving: Mapping[str, Any], tokens: Tensor) -> dict[str, Any]:
    """The keywords as an operator takes them, with tensors for lists. Refuses unknown ones.

    Those that are None are left out, since torch takes a microsecond to convert each.
    """
    given = {}
    for name, x in serving.items():
        if name not in _KEYWORDS:
            raise TypeError(f"linattn: a step got an unexpected keyword argument '{name}'")
        if name == "dry_run":
            given[name] = x
        elif x is not None:
            given[name] = as_vector(name, x, tokens)
    return given


def as_vector(name: str, numbers: Any, tokens: Tensor) -> Any:
    """A list as an int64 tensor on the tokens' device, without waiting for that device.

    Anything else is passed over, for the operator to take or refuse.
    """
    if not (isinstance(numbers, _LISTS) and isinstance(tokens, Tensor)):
        return numbers
    for n, number in enumerate(numbers):
        if type(number) is not int:
            check_integers(**{f"{name}[{n}]": number})
    if is_capturing(tokens):
        raise TypeError(f"linattn: in a CUDA graph {name} must be a tensor on {tokens.device}")
    vector = torch.tensor(list(numbers), dtype=torch.int64, device="cpu")
    return vector if tokens.is_cpu else vector.to(tokens.device, non_blocking=True)
