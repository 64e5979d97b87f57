"""Converts a model, or builds a converted one from its folder."""

import copy
import logging
import operator
import os
from collections.abc import Iterable
from typing import Any

import transformers
from transformers.generation import GenerationMode

from linattn._core.checks import check_counts
from linattn._core.limits import MAX_FEATURES

from .._calls.arguments import add_hook
from . import calls
from .hybrid import Hybrid
from .observing import backbone, replace_config
from .settings import Settings
from .survey import survey

_logger = logging.getLogger("linattn.integrations.transformers")
# The options of from_pretrained that say where the files are, the config among them.
_DOWNLOAD_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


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
    replace_config(model, model.config, copy.deepcopy(model.config))  # other models may share it
    _install(model, settings, {index: layer.module for index, layer in chosen.items()})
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


def _install(model: Any, settings: Settings, layers: dict[int, Any]) -> None:
    for index, layer in layers.items():
        hybrid = Hybrid(settings, settings.layers[index]).train(layer.training)
        layer.add_module(calls.NAME, hybrid)
        add_hook(layer, calls.prepare_linearized_layer)
    add_hook(backbone(model), calls.prepare_linearized_model)
    paths = {module: path for path, module in model.named_modules()}
    model.config.linattn = settings.stored() | {
        "modules": {str(index): paths[layer] for index, layer in layers.items()}
    }
    model.config._attn_implementation = calls.NAME
    # Only this spelling reaches config.json. It stops from_pretrained from giving a softmax model.
    model.config.attn_implementation = calls.NAME
    if layers:  # generate would refuse an assistant only after a call had filled the cache
        modes = getattr(model, "_supported_generation_modes", None) or GenerationMode
        model._supported_generation_modes = [
            GenerationMode(x).value for x in modes if x != GenerationMode.ASSISTED_GENERATION
        ]


def load(folder: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    for name in ("attn_implementation", "config", "output_loading_info"):
        if name in options:
            raise TypeError(f"linattn: {name} cannot be given, since load sets it")
    where = {name: options[name] for name in _DOWNLOAD_OPTIONS if name in options}
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **where)
    if (stored := getattr(config, calls.NAME, None)) is None:
        raise ValueError(f"linattn: {folder} holds no linearized model; use from_pretrained")
    settings = Settings.read(stored)
    original = getattr(transformers, config.architectures[0], None)
    if original is None:
        raise ValueError(f"linattn: transformers has no class {config.architectures[0]}")

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        """Converts the model before ``from_pretrained`` fills in its weights."""
        model.__class__ = original
        model.__init__(*args, **kwargs)
        layers = {int(n): model.get_submodule(path) for n, path in stored["modules"].items()}
        _install(model, settings, layers)

    members = {"__init__": build, "__module__": original.__module__}
    builder: Any = type(original.__name__, (original,), members)
    model, report = builder.from_pretrained(folder, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"linattn: {folder} lacks {len(missing)} weights, such as {missing[0]}")
    return model
