"""Opens the accelerated models that linattn pickled in forms that it no longer writes."""

import functools
import inspect
import sys
from typing import Any

from torch import Tensor, nn

from linattn._pickles import pickled

from .._calls.arguments import Arguments, by_name, model_tokens
from .._calls.history import EMPTY
from .._version import require_kernels
from .install import install_in_layer
from .layer_call import read_alone

_UNGUARDED = "the model comes from an older pickle; accelerate it again"


@pickled
def refuse_packing(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The forward pre-hook of a model that 0.2.0 accelerated under transformers 5.24. Until it is
    accelerated again, nothing hands its layers the documents."""
    given = by_name(module, args, kwargs)
    is_guarded = any(hasattr(x, "_linattn_layer_idx") for x in module.modules())
    if not is_guarded and isinstance(tokens := model_tokens(given), Tensor) and tokens.dim() >= 2:
        read_alone(given, tokens, EMPTY, _UNGUARDED)
    return args, kwargs


def _empty_layer(original: Any) -> nn.Module:
    """A layer that is accelerated once it has its state. 0.1.0 pickled every layer this way, and
    0.2.0 those that it had accelerated without ``kernels``, or under transformers 5.24."""
    require_kernels()

    def restore(layer: Any, state: dict[str, Any]) -> None:
        layer.__class__ = original
        layer.__setstate__(state)
        if "_kernel_funcs" not in state:
            _supply_slots(original)
            vars(layer)["_kernel_funcs"] = layer._kernel_funcs
        install_in_layer(layer, state.get("_linattn_obstacle", _UNGUARDED))

    return object.__new__(type(original.__name__, (original,), {"__setstate__": restore}))


@functools.cache
def _supply_slots(layer_class: type) -> None:
    """Modules that were made without ``kernels`` lack the slots that their ``forward`` now reads,
    the softmax layers too. Give their classes the modelling file's own functions as a default,
    which every module that was made with ``kernels`` hides."""
    file = next(
        x.__module__ for x in layer_class.__mro__ if x.__module__.startswith("transformers.")
    )
    members = list(vars(sys.modules[file]).values())
    functions: list[Any] = [x for x in members if isinstance(x, nn.Module)]
    for kind in filter(_reads_slots, members):
        kind._kernel_funcs = {x.kernel_layer_name: type(x)() for x in functions}


def _reads_slots(member: Any) -> bool:
    def is_reader(forward: Any) -> bool:
        return "_kernel_funcs" in forward.__code__.co_names

    is_module_class = isinstance(member, type) and issubclass(member, nn.Module)
    return is_module_class and is_reader(inspect.unwrap(member.forward, stop=is_reader))
