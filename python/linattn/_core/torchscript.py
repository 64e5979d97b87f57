"""What tells TorchScript how to compile a function or a layer."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., object])

# What a causal layer's ``forward`` returns. TorchScript reads the annotation when the program runs,
# and needs a single type, so a scripted ``forward`` refuses a state.
if TYPE_CHECKING:
    Output = torch.Tensor | tuple[torch.Tensor, Any]
else:
    Output = torch.Tensor


def refuse_state_if_scripting() -> None:
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        raise RuntimeError("linattn: a scripted layer takes a state in step, and not in forward")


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
