"""Gives a module a ``forward`` of ours, through a subclass under the same name.

That is for the layers whose recurrence is no function that could be replaced, or is not told of
the call, and for the modules that drop keywords. A hook would not do for those, since wrappers such
as PEFT's call a model's ``forward`` directly, and the marks would be lost without a trace.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from linattn.integrations import _mamba1, _minimax, _rebinding, _recurrent_gemma, _relay, _rwkv

# Classes of transformers: the recurrent layers, and the parts of them that have to change too.
_LAYERS: dict[str, Callable[..., Any]] = {
    "ZambaMambaMixer": _mamba1.zamba_mixer,
    "RwkvBlock": _rwkv.block,
    "RecurrentGemmaRecurrentBlock": _recurrent_gemma.recurrent_block,
    "MiniMaxLightningAttention": _minimax.lightning_attention,
}
_PARTS: dict[str, Callable[..., Any]] = {
    "RwkvSelfAttention": _rwkv.time_mixing,
    "RwkvFeedForward": _rwkv.channel_mixing,
    "RecurrentGemmaRglru": _recurrent_gemma.rg_lru,
}
# The children whose weights a forward reads without calling them, which offloading must be told.
_READ_DIRECTLY = {"ZambaMambaMixer": "conv1d", "RecurrentGemmaRecurrentBlock": "conv_1d"}


def is_layer(module: nn.Module) -> bool:
    return _base_name(module) in _LAYERS


def drops_keywords(module: nn.Module) -> bool:
    return _base_name(module) in _relay.CARRIERS


def with_parts(layer: nn.Module) -> list[nn.Module]:
    return [layer, *(x for x in layer.modules() if _base_name(x) in _PARTS)]


def is_customised(module: nn.Module) -> bool:
    """Whether a subclass has a ``forward`` of its own, which ours would not reproduce."""
    return not _inherits_forward(_rebinding.original_class(module))


def override(module: nn.Module) -> None:
    _rebinding.change_class(module, _subclass(_rebinding.original_class(module)))


def empty(original: type) -> Any:
    """Pickled models name this function."""
    return object.__new__(_subclass(original))


def _base(original: type) -> Any:
    """The class of the tables that ``original`` is or derives from, or None."""
    for base in original.__mro__:
        is_known = any(base.__name__ in table for table in (_LAYERS, _PARTS, _relay.CARRIERS))
        if is_known and base.__module__.startswith("transformers.models."):
            return base
    return None


def _inherits_forward(original: type) -> bool:
    """Unwrapped, since each subclass of a block that can be checkpointed gets a wrapper."""
    return _rebinding.unwrapped_forward(original) is _rebinding.unwrapped_forward(_base(original))


def _base_name(module: nn.Module) -> str | None:
    base = _base(_rebinding.original_class(module))
    return None if base is None else base.__name__


@functools.cache
def _subclass(original: type) -> type:
    def reduce(module: nn.Module, _protocol: int) -> Any:
        return empty, (original,), module.__getstate__()

    base = _base(original)
    members = {"__reduce_ex__": reduce, "_linattn_original": original}
    members["__module__"] = original.__module__  # transformers looks for the model's file there
    if _inherits_forward(original):
        return type(original.__name__, (original,), members | {"forward": _forward(base)})
    # Ours comes after the user's class, whose forward reaches it through super().
    return type(original.__name__, (original, _subclass(base)), members)


def _forward(base: Any) -> Callable[..., Any]:
    name = base.__name__
    if name in _relay.CARRIERS:
        return _relay.relaying(base.forward, _relay.CARRIERS[name])
    forward = (_LAYERS | _PARTS)[name]
    if name in _READ_DIRECTLY:
        from transformers.integrations.accelerate import force_accelerate_hooks

        return force_accelerate_hooks(_READ_DIRECTLY[name])(forward)
    return forward
