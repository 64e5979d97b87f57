"""Converts a model in place."""

import copy
import logging
import operator
from collections.abc import Iterable
from typing import Any

from transformers.generation import GenerationMode

from linattn._core.checks import check_counts
from linattn._core.limits import MAX_FEATURES

from .._calls.arguments import add_hook
from .._calls.entry import add_entry
from . import calls
from .hybrid import Hybrid
from .observing import backbone, replace_config
from .settings import RECORD, Record, Settings
from .survey import survey

_logger = logging.getLogger("linattn.integrations.transformers")


def linearize(
    model: Any, window: int, sinks: int, num_features: int, softmax_layers: Iterable[int]
) -> None:
    check_counts(window=window)
    check_counts(0, sinks=sinks)
    check_counts(0, MAX_FEATURES, num_features=num_features)
    if hybrids(model):
        raise ValueError(f"linattn: this {type(model).__name__} is already linearized")
    if not isinstance(softmax_layers, Iterable):
        raise TypeError(f"linattn: softmax_layers must hold indices, got {softmax_layers!r}")
    layers, kept = survey(model), list(softmax_layers)
    for index in kept:
        check_counts(-len(layers), len(layers) - 1, **{"an index in softmax_layers": index})
    kept = [operator.index(index) % len(layers) for index in kept]
    # Such a layer is exact already, on a cache that is smaller than ours.
    kept += [n for n, x in enumerate(layers) if x.sliding_window and x.sliding_window <= window]
    chosen = {index: layer for index, layer in enumerate(layers) if index not in kept}

    window, sinks, num_features = map(operator.index, (window, sinks, num_features))  # for JSON
    settings = Settings(window, sinks, num_features, {n: x.heads for n, x in chosen.items()})
    paths = {module: path for path, module in model.named_modules()}
    stored = settings.stored() | {"modules": {str(n): paths[x.module] for n, x in chosen.items()}}
    if model.base_model is model:  # it may be saved as a part of another, under that one's config
        stored["part"] = type(model).__name__
    replace_config(model, model.config, copy.deepcopy(model.config))  # other models may share it
    install(model, stored)
    for index, hybrid in hybrids(model).items():
        hybrid.to(chosen[index].device, model.dtype)
    _logger.info("linearized %s: layers %s", type(model).__name__, list(chosen))


def hybrids(model: Any) -> dict[int, Hybrid]:
    """What ``linearize`` added, by layer."""
    return {
        module.layer_idx: hybrid
        for module in backbone(model).modules()
        if isinstance(hybrid := getattr(module, calls.NAME, None), Hybrid)
    }


def install(model: Any, stored: dict[str, Any]) -> None:
    """Convert the model as ``stored``, the entry of its config, says."""
    settings = Settings.read(stored)
    layers = {int(n): _find_layer(model, path) for n, path in stored["modules"].items()}
    for index, layer in layers.items():
        hybrid = Hybrid(settings, settings.layers[index]).train(layer.training)
        layer.add_module(calls.NAME, hybrid)
        add_hook(layer, calls.prepare_linearized_layer)
    if layers and "part" in stored:
        layers[min(layers)].add_module(RECORD, Record(stored).train(model.training))
    add_entry(backbone(model), calls.prepare_linearized_model)
    model.config.linattn = stored
    model.config._attn_implementation = calls.NAME
    # Only this spelling reaches config.json. It stops from_pretrained from giving a softmax model.
    model.config.attn_implementation = calls.NAME
    if layers:  # generate would refuse an assistant only after a call had filled the cache
        modes = getattr(model, "_supported_generation_modes", None) or GenerationMode
        model._supported_generation_modes = [
            GenerationMode(x).value for x in modes if x != GenerationMode.ASSISTED_GENERATION
        ]


def _find_layer(model: Any, path: str) -> Any:
    """The path starts at the model that was converted. The one that was saved may be its backbone,
    so only the path's end, from the backbone on, is used."""
    modules, names = dict(backbone(model).named_modules()), path.split(".")
    for first in range(len(names)):
        if (layer := modules.get(".".join(names[first:]))) is not None:
            return layer
    raise ValueError(f"linattn: {type(model).__name__} has no layer {path}")
