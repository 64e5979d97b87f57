"""Replaces the functions that a layer calls where ``transformers`` has no hook for that.

The layer gets a subclass whose ``forward`` is the original code, with other globals.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

Replacements = tuple[tuple[str, Callable[..., Any]], ...]  # global names, and their new functions


def names_used(layer: nn.Module) -> tuple[str, ...]:
    code = getattr(unwrapped_forward(original_class(layer)), "__code__", None)
    return () if code is None else code.co_names


def unwrapped_forward(kind: Any) -> Any:
    return inspect.unwrap(kind.forward)


def rebind(layer: nn.Module, replacements: Replacements) -> None:
    change_class(layer, _subclass(original_class(layer), replacements))


def change_class(layer: Any, subclass: type) -> None:
    layer.__class__ = subclass
    if hasattr(layer, "_hf_hook"):  # device_map's, which calls the forward that it found
        layer._old_forward = MethodType(type(layer).forward, layer)
    else:
        vars(layer).pop("forward", None)  # what that hook leaves when it is removed


def original_class(layer: nn.Module) -> Any:
    return vars(type(layer)).get("_linattn_original", type(layer))


@functools.cache
def _subclass(original: Any, replacements: Replacements) -> type:
    def reduce(layer: nn.Module, _protocol: int) -> Any:
        from linattn.integrations.transformers import _empty_layer

        return _empty_layer, (original,), layer.__getstate__()

    forward = _rebound(original.forward, dict(replacements))
    members = {"forward": forward, "__reduce_ex__": reduce, "_linattn_original": original}
    return type(original.__name__, (original,), members)


def _rebound(function: Any, ours: dict[str, Any]) -> Any:
    """A copy of ``function`` that finds ``ours`` among its globals."""
    scope, closure = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):  # a decorator holds it in its closure
        inner = _rebound(wrapped, ours)
        closure = tuple(CellType(inner) if c.cell_contents is wrapped else c for c in closure)
    else:  # Under the file's name, torch.compile would guard on the file's own functions.
        scope = {name: x for name, x in (scope | ours).items() if name != "__name__"}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
