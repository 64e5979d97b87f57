"""Reads a model's call however it is entered.

A forward pre-hook reads the call. Wrappers such as PEFT's call ``forward`` directly and skip hooks,
so the model also gets a subclass, under the same name, whose ``forward`` runs the hook if it has
not run. The hook stays for a ``forward`` that another package puts on the instance.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from linattn._pickles import pickled

from .arguments import Arguments, add_hook, by_name
from .caches import find_cache
from .layout import LAYOUT
from .outputs import finish


def add_entry(model: Any, hook: Callable[..., Arguments]) -> None:
    """Run ``hook`` before each call. It adds ``LAYOUT``, and skips a call that has it already."""
    original: type = type(model)
    if not hasattr(original, "_linattn_original"):
        become(model, _subclass(original))
    model._linattn_hook = hook
    kinds = [x.kind for x in inspect.signature(model.forward).parameters.values()]
    model._linattn_takes_keywords = inspect.Parameter.VAR_KEYWORD in kinds
    add_hook(model, hook)


def entering(owner: Any, forward: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The ``forward`` for a subclass of ``owner``, around the given one or else the inherited."""

    @functools.wraps(owner.forward)
    def enter(model: Any, *args: Any, **kwargs: Any) -> Any:
        hook = getattr(model, "_linattn_hook", None)
        if hook is not None:
            args, kwargs = hook(model, args, kwargs)
        layout = None if hook is None else kwargs.get(LAYOUT)
        output = (forward or owner.forward)(model, *args, **kwargs)
        if layout is None:
            return output
        return finish(output, layout, find_cache(by_name(model, args, kwargs)))

    return enter


def same_name_subclass(
    original: type, bases: tuple[type, ...], empty: Callable[[type], Any], **members: Any
) -> type:
    """A stand-in for ``original``. A pickle makes an instance of it with ``empty(original)``."""

    def reduce(module: Any, _protocol: int) -> Any:
        return empty, (original,), module.__getstate__()

    members |= {"__reduce_ex__": reduce, "_linattn_original": original}
    members["__module__"] = original.__module__  # transformers looks for the model's file there
    return type(original.__name__, bases, members)


def become(module: Any, subclass: type) -> None:
    """Give the module the subclass, also where a ``device_map``'s hook holds on to its forward."""
    inherited, module.__class__ = type(module).forward, subclass
    for name in ("_old_forward", "forward"):  # the second is left when that hook is removed
        if getattr(vars(module).get(name), "__func__", None) is inherited:
            del vars(module)[name]
            if name == "_old_forward":
                module._old_forward = MethodType(type(module).forward, module)
                if hasattr(module.forward, "__wrapped__"):  # generate reads its signature
                    vars(module.forward)["__wrapped__"] = module._old_forward


@pickled
def empty_model(original: type) -> Any:
    """What a pickle fills with the state of a model that has an entry."""
    return object.__new__(_subclass(original))


@functools.cache
def _subclass(original: type) -> type:
    return same_name_subclass(original, (original,), empty_model, forward=entering(original))
