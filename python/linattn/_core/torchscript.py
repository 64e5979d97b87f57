"""Decorators that tell TorchScript what to compile."""

from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., object])


def scripted_as(twin: Callable[..., object]) -> Callable[[Function], Function]:
    """Have TorchScript compile ``twin`` wherever it meets the decorated function."""

    def decorate(function: Function) -> Function:
        vars(function)["__prepare_scriptable__"] = lambda: twin
        return function

    return decorate


def scripted_too(method: Function) -> Function:
    """``torch.jit.export``, for as long as torch has it: TorchScript is deprecated."""
    export: Callable[[Function], Function] = getattr(torch.jit, "export", lambda same: same)
    return export(method)
