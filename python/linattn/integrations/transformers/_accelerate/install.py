"""Puts our functions, subclasses and hooks in place on a model that has been checked."""

from typing import Any

from torch import nn

from .._calls.arguments import add_hook
from .._calls.caches import cached_layer_idx
from .._calls.entry import add_entry
from . import slots, subclasses
from .convolution import convolution_of, convolutions_left, why_left_alone
from .families import recurrent_gemma
from .layer_call import prepare_accelerated_layer
from .model_call import prepare_accelerated_model
from .softmax import softmax_kinds


def install(model: nn.Module, layers: list[nn.Module]) -> list[str]:
    """Change the layers and the models around them, and return remarks on what is left."""
    for module in model.modules():
        if subclasses.surrounds_layers(module) or subclasses.has_shortcut(module):
            subclasses.override(module)
    for owner, its_layers in _owners(model, layers).items():
        obstacle = None
        if owner is not None:
            _install_in_model(owner, its_layers)
            if softmax_kinds(owner):
                obstacle = f"the call did not pass the hook on {type(owner).__name__}"
        for layer in its_layers:
            install_in_layer(layer, obstacle)
    return [f"{phrase}, and is left alone" for phrase in convolutions_left(model, layers)]


def _is_pretrained(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _owners(model: nn.Module, layers: list[nn.Module]) -> dict[nn.Module | None, list[nn.Module]]:
    """The layers by the innermost ``PreTrainedModel`` around them, if there is one.

    Calls to a model with a head and calls to its backbone both pass there.
    """
    owners: dict[nn.Module, nn.Module | None] = dict.fromkeys(layers)
    for module in model.modules():  # outer ones come first
        if _is_pretrained(module):
            owners |= {layer: module for layer in module.modules() if layer in owners}
    return {owner: [x for x in layers if owners[x] is owner] for owner in owners.values()}


def _install_in_model(model: Any, layers: list[Any]) -> None:
    if model.config.model_type == "recurrent_gemma":
        recurrent_gemma.number_blocks(model)
    model._linattn_convolution_left = next(iter(convolutions_left(model, layers)), None)
    model._linattn_layer_idx = cached_layer_idx(layers[0])  # its cache is filled if any is
    model._linattn_set_by_the_layer = slots.set_by_the_layer(layers[0])
    add_entry(model, prepare_accelerated_model)


def install_in_layer(layer: Any, obstacle: str | None) -> None:
    """``obstacle`` says why the layer must refuse marks that no model has read before it."""
    left_alone = why_left_alone(convolution_of(layer))
    if subclasses.is_layer(layer):
        for part in subclasses.with_parts(layer):
            subclasses.override(part)
    else:
        slots.replace(layer)
    for norm in subclasses.replaceable_norms(layer):
        subclasses.override(norm)
    layer._linattn_obstacle = f"the layer's convolution {left_alone}" if left_alone else obstacle
    layer._linattn_set_by_the_layer = slots.set_by_the_layer(layer)
    add_hook(layer, prepare_accelerated_layer)
