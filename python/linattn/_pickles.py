"""The names under which pickles find linattn's functions and classes.

A public one is stored under its public module. A private one that a model holds is stored under
this module, which therefore never moves. Unpickling skips ``__init__``, so the attributes of these
classes are a stored format too.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

_Thing = TypeVar("_Thing")
_TRANSFORMERS = "linattn.integrations.transformers"

# Where each private thing is defined: in full, or below _TRANSFORMERS. It is imported on demand.
_HOMES = {
    "CausalConv1d": "linattn.nn._convolution",
    "SlicedForward": "linattn.distributed._sequence_parallel",
    "Convolution": "_accelerate.convolution",
    "DeltaRule": "_accelerate.families.delta",
    "Mamba1Scan": "_accelerate.families.mamba",
    "Mamba2Scan": "_accelerate.families.mamba2",
    "NoFusedLayer": "_accelerate.family",
    "XLSTMCache": "_accelerate.families.xlstm.cache",
    "cache_operation": "_accelerate.adopted_cache",
    "empty_model": "_calls.entry",
    "empty_subclass": "_accelerate.subclasses",
    "prepare_accelerated_layer": "_accelerate.layer_call",
    "prepare_accelerated_model": "_accelerate.model_call",
    "refuse_packing": "_accelerate.old_pickles",
    "LinearMethods": "_linear",
    "empty_linear": "_linear",
    "FirstFullLayer": "_linearize.cache",
    "FirstSlidingLayer": "_linearize.cache",
    "Hybrid": "_linearize.hybrid",
    "Projection": "_linearize.hybrid",
    "Record": "_linearize.settings",
    "Reports": "_linearize.comparing",
    "WindowLayer": "_linearize.cache",
    "prepare_linearized_layer": "_linearize.calls",
    "prepare_linearized_model": "_linearize.calls",
}

# The modules that pickles of 0.2.0 name, by the module that has their things now.
_OLD_MODULES = {
    "linattn": ["_conv", "_functional", "_library", "_windowed"],
    "linattn.reference": ["_conv_reference", "_scan_reference", "_window_reference"],
    _TRANSFORMERS: ["integrations._linearized"],
    __name__: [
        *(
            f"integrations._{x}"
            for x in ("layer_call", "older", "overriding", "packing", "replacing")
        ),
        *(f"integrations._linearized.{x}" for x in ("cache", "calls", "comparing", "hybrid")),
    ],
}
_OLD_NAMES = {
    "empty": "empty_subclass",
    "prepare": "prepare_accelerated_layer",
    "check_model_call": "prepare_accelerated_model",
    "prepare_layer": "prepare_linearized_layer",
    "prepare_model": "prepare_linearized_model",
}


def publish(module: str) -> None:
    """Store the functions and classes in a public module's ``__all__`` under that module."""
    members = vars(sys.modules[module])
    for name in members["__all__"]:
        if callable(members[name]):
            members[name].__module__ = module


def pickled(thing: _Thing) -> _Thing:
    """Store a private function or class under this module. It must be listed in ``_HOMES``."""
    thing.__module__ = __name__
    return thing


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES[name]
    return getattr(
        import_module(home if home.startswith("linattn.") else f"{_TRANSFORMERS}.{home}"), name
    )


def _find_moved(module: str, name: str) -> Any:
    if name.startswith("_"):  # tools ask every loaded module for __file__ and the like
        raise AttributeError(name)
    return getattr(import_module(module), _OLD_NAMES.get(name, name))


def _serve_old_modules() -> None:
    for module, old_modules in _OLD_MODULES.items():
        for old in old_modules:
            stand_in = sys.modules[f"linattn.{old}"] = ModuleType(f"linattn.{old}")
            vars(stand_in)["__getattr__"] = partial(_find_moved, module)


_serve_old_modules()
