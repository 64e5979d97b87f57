"""Gives a module a ``forward`` of ours, through a subclass under the same name.

That is for the layers whose recurrence is no function that could be replaced, or is not told of
the call, for their gated norms, for the modules that have a shortcut, and for those that drop
keywords. A hook would not do for the last, since wrappers such as PEFT's call a model's ``forward``
directly, and the marks would be lost without a trace.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from linattn._core.torch_private import is_intercepted
from linattn._pickles import pickled

from .._calls.entry import become, entering, same_name_subclass
from .._version import is_tested
from .families import TABLE
from .families.norms import ACTIVATIONS
from .relay import relaying


def is_layer(module: nn.Module) -> bool:
    return _base_name(module) in TABLE.layers


def surrounds_layers(module: nn.Module) -> bool:
    """Whether the module needs our ``forward`` to hand a call down to the recurrent layers."""
    return _base_name(module) in {*TABLE.carriers, *TABLE.models}


def check_options(part: nn.Module) -> None:
    if check := TABLE.checks.get(_base_name(part) or ""):
        check(part)


def with_parts(layer: nn.Module) -> list[nn.Module]:
    return [layer, *(x for x in layer.modules() if _base_name(x) in TABLE.parts)]


def replaceable_norms(layer: nn.Module) -> list[nn.Module]:
    """The layer's gated norms, but for those with another ``forward`` or activation than ours."""
    norms = [x for x in layer.modules() if _base_name(x) in TABLE.norms]
    return [
        x for x in norms if not is_customised(x) and getattr(x, "activation", "silu") in ACTIVATIONS
    ]


def has_shortcut(module: nn.Module) -> bool:
    """False for an instance of a subclass, which may override any method."""
    original = _original_class(module)
    return original.__name__ in TABLE.shortcuts and _base(original) is original


def is_customised(module: nn.Module) -> bool:
    """Whether a subclass has a ``forward`` of its own, which ours would not reproduce."""
    return not _inherits_forward(_original_class(module))


def override(module: Any) -> None:
    become(module, _subclass(_original_class(module)))


@pickled
def empty_subclass(original: type) -> Any:
    """What a pickle fills with the state of a module that has our ``forward``."""
    return object.__new__(_subclass(original))


def _original_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_linattn_original", type(module))


def _base(original: type) -> Any:
    """The class of the table that ``original`` is or derives from, or None."""
    tables = (TABLE.layers, TABLE.parts, TABLE.norms, TABLE.shortcuts, TABLE.carriers, TABLE.models)
    return next((x for x in original.__mro__ if any(_key(x) in table for table in tables)), None)


def _key(kind: type) -> str:
    """The name that the class would have in the table."""
    is_of_a_model = kind.__module__.startswith("transformers.models.")
    return kind.__name__ if is_of_a_model else f"{kind.__module__}.{kind.__name__}"


def _inherits_forward(original: Any) -> bool:
    """Unwrapped, since each subclass of a block that can be checkpointed gets a wrapper."""
    return inspect.unwrap(original.forward) is inspect.unwrap(_base(original).forward)


def _base_name(module: nn.Module) -> str | None:
    base = _base(_original_class(module))
    return None if base is None else _key(base)


@functools.cache
def _subclass(original: type) -> type:
    base = _base(original)
    if base.__name__ in TABLE.heads:
        _relay_to_our_backbones(getattr(sys.modules[base.__module__], TABLE.heads[base.__name__]))
    if _inherits_forward(original):
        return same_name_subclass(original, (original,), empty_subclass, **_members(base))
    # Ours comes after the user's class, whose forward reaches it through super().
    return same_name_subclass(original, (original, _subclass(base)), empty_subclass)


@functools.cache
def _relay_to_our_backbones(head: Any) -> None:
    """Let a head that ``accelerate`` was not given pass the marks to a backbone that it was given.

    A backbone cannot reach its head, so this changes the head's class. Other models run as before.
    """
    forward = head.forward
    relay = relaying(forward, TABLE.carriers[head.__name__])

    @functools.wraps(forward)
    def choose(model: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = [hasattr(type(x), "_linattn_original") for x in (model, model.base_model)]
        return (relay if is_ours == [False, True] else forward)(model, *args, **kwargs)

    head.forward = choose


def _members(base: Any) -> Mapping[str, Callable[..., Any]]:
    name = _key(base)
    if name in TABLE.models:
        return TABLE.models[name](base)
    return {"forward": _forward(base), **TABLE.methods.get(name, {})}


def _forward(base: Any) -> Callable[..., Any]:
    name = _key(base)
    if name in TABLE.carriers:
        relay = relaying(base.forward, TABLE.carriers[name])
        return entering(base, relay) if hasattr(base, "base_model_prefix") else relay
    if name in TABLE.shortcuts:
        return _with_shortcut(base, TABLE.shortcuts[name])
    forward = {**TABLE.layers, **TABLE.parts, **TABLE.norms}[name]
    if name in TABLE.read_directly:
        from transformers.integrations.accelerate import force_accelerate_hooks

        return force_accelerate_hooks(TABLE.read_directly[name])(forward)
    return forward


def _with_shortcut(base: Any, shortcut: Callable[..., Any]) -> Callable[..., Any]:
    """The class's own ``forward``, after a try of the shortcut. A shortcut reproduces the code of
    the tested versions, so it is not tried in a newer one, or if the class has been patched."""
    own = base.forward
    is_known = is_tested() and inspect.unwrap(own).__module__ == base.__module__

    @functools.wraps(own)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_plain_inference() and is_known and base.forward is own:
            out = shortcut(module, *args, **kwargs)
            if out is not None:
                return out
        return base.forward(module, *args, **kwargs)

    return forward


def _is_plain_inference() -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or is_intercepted())
