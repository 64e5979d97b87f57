"""Runs the recurrent layers of a model on linattn's kernels.

Each file of ``families`` has one family's recurrence, and says what that replaces: a function that
the layer calls, through ``slots``, or else the layer's ``forward``, through ``subclasses``. Hooks
on the model and its layers (``model_call`` and ``layer_call``) then hand each recurrence the
layout that ``_calls`` has read, with the help of ``relay`` where a module drops keywords.
"""

import logging
from typing import Any, TypeVar

from torch import nn

from linattn._core.limits import MAX_FEATURES

from .._linear import speed_up_linear_layers
from .._version import require_kernels
from . import slots, subclasses
from .convolution import convolution_of, why_left_alone
from .families import TABLE
from .install import install

_Model = TypeVar("_Model", bound=nn.Module)
_HEAD_SIZES = ("head_dim", "ssm_state_size", "head_k_dim", "head_v_dim")  # attributes of the layers
_logger = logging.getLogger("linattn.integrations.transformers")


def accelerate(model: _Model, *, linear: bool = True) -> _Model:
    """Route the model's recurrent layers through linattn, in place.

    Those are Mamba-1, Mamba-2, gated delta, KDA, RWKV-4, RG-LRU, mLSTM and lightning attention.
    Parameters and ``state_dict`` keys stay as they are. The layers then skip padding, keep packed
    documents apart and decode in place. Their names are logged at the level INFO.

    Args:
        model: a model of ``transformers``, or any module that holds such layers.
        linear: also speed up the plain ``nn.Linear`` layers, whenever they run on the CPU.

    Returns:
        The model.

    Raises:
        ValueError: if the model has no such layer, or one that cannot be accelerated. The model is
            then left as it was.
        ImportError: if ``transformers`` is older than 5.25.
    """
    require_kernels()
    layers = {
        name: x for name, x in model.named_modules() if slots.is_layer(x) or subclasses.is_layer(x)
    }
    if not layers:
        raise ValueError(
            f"linattn: found no Mamba-2 or gated-delta layer to accelerate in "
            f"{type(model).__name__}, nor one of KDA, Mamba-1, RWKV-4, RG-LRU, mLSTM or lightning "
            "attention; it is tested with transformers 5.27"
        )
    for layer in layers.values():
        _check_layer(layer)
    for module in filter(subclasses.surrounds_layers, model.modules()):
        _check_forward(module)
    remarks = install(model, list(layers.values()))
    names = ", ".join(name or type(model).__name__ for name in layers)
    _logger.info("accelerated %s: %s", type(model).__name__, names)
    if linear and (count := speed_up_linear_layers(model)):
        remarks.append(f"{count} linear layers take the fastest product on the CPU")
    for remark in remarks:
        _logger.info(remark)
    return model


def _check_forward(layer: nn.Module) -> None:
    """Refuse a module with a ``forward`` of its own, other than that of ``device_map``'s hook."""
    forward = getattr(layer, "_old_forward" if hasattr(layer, "_hf_hook") else "forward")
    if getattr(forward, "__func__", None) is not type(layer).forward:
        raise ValueError(
            f"linattn: a hook or a kernel has replaced {type(layer).__name__}'s forward; "
            "accelerate the model before adding the hook, or load it with use_kernels=False"
        )


def _check_bypassed_methods(part: nn.Module) -> None:
    """Refuse a module that overrides a method which our ``forward`` would not call."""
    for base in type(part).__mro__:
        name = TABLE.bypassed.get(base.__name__, "")
        if (
            name in vars(base)
            and getattr(getattr(part, name), "__func__", None) != vars(base)[name]
        ):
            raise ValueError(
                f"linattn: {type(part).__name__} overrides {name}, which would not be called"
            )


def _check_layer(layer: Any) -> None:
    _check_forward(layer)
    if subclasses.is_layer(layer):
        for part in subclasses.with_parts(layer):
            _check_forward(part)
            if subclasses.is_customised(part):
                raise ValueError(
                    f"linattn: {type(part).__name__} overrides the forward that would be replaced"
                )
            _check_bypassed_methods(part)
            subclasses.check_options(part)
        if reason := why_left_alone(convolution_of(layer)):
            raise ValueError(f"linattn: {type(layer).__name__}'s convolution {reason}")
    is_mamba1 = hasattr(layer, "ssm_state_size") and layer.A_log.dim() > 1  # a decay for each state
    for name in () if is_mamba1 else _HEAD_SIZES:
        if getattr(layer, name, 0) > MAX_FEATURES:
            raise ValueError(
                f"linattn: {type(layer).__name__}'s {name} must be at most {MAX_FEATURES}, "
                f"got {getattr(layer, name)}"
            )
