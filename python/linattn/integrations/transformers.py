"""Runs the Mamba-2 and gated-delta layers of ``transformers`` on linattn's kernels.

Those layers call their recurrences as functions of their modelling file. An accelerated layer gets
a subclass whose ``forward`` is the original code with those names bound to ours. So nothing changes
for other models in the process.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from linattn import models
from linattn._state import state_dtype
from linattn._transforms import autocast, without_autocast
from linattn.feature_maps import _MAX_FEATURES
from linattn.integrations import _packing

__all__ = ["accelerate"]

_Model = TypeVar("_Model", bound=nn.Module)
_SSD_OPTIONS = tuple(inspect.signature(models.ssd).parameters)
_HEAD_SIZES = ("head_dim", "ssm_state_size", "head_k_dim", "head_v_dim")  # attributes of the layers


def accelerate(model: _Model) -> _Model:
    """Route the model's Mamba-2 and gated-delta layers through linattn, in place, and return it.

    Parameters and ``state_dict`` keys stay as they are. The model then refuses packed documents.

    Raises:
        ValueError: if the model has no such layer, or one that cannot be accelerated. The model is
            then left as it was.
    """
    kinds: dict[nn.Module, Any] = {layer: type(layer) for layer in model.modules()}
    layers = {layer: new for layer, kind in kinds.items() if (new := _accelerated(kind))}
    if not layers:
        raise ValueError(
            f"linattn: found no Mamba-2 or gated-delta layer to accelerate in "
            f"{type(model).__name__}; it is tested with transformers 5.27"
        )
    for layer in layers:
        if "forward" in vars(layer):
            raise ValueError(
                f"linattn: a hook, such as device_map's, has replaced {type(layer).__name__}'s "
                "forward; accelerate the model before adding it"
            )
        for name in _HEAD_SIZES:
            if getattr(layer, name, 0) > _MAX_FEATURES:
                raise ValueError(
                    f"linattn: {type(layer).__name__}'s {name} must be at most {_MAX_FEATURES}, "
                    f"got {getattr(layer, name)}"
                )
    _packing.guard(model, layers)
    for layer, kind in layers.items():
        layer.__class__ = kind
    return model


def _copy_for_backward(state: Tensor | None) -> Tensor | None:
    """The cache overwrites its state, which the backward pass still needs."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def _gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    dtype = state_dtype(value.dtype)
    return models.gated_delta_rule(
        query, key, value, g.to(dtype), beta.to(dtype), None, _copy_for_backward(initial_state),
        output_final_state, use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens,
    )  # fmt: skip


def _ssd(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any) -> Any:
    """``ssd``, but y is float32 where it would be float16. Only the layer's norm brings it back
    into float16's range."""
    if autocast(x.new_empty(0)).dtype != torch.float16:
        return models.ssd(x, dt, A, B, C, **options)
    with without_autocast(x):
        return models.ssd(x.float(), dt, A, B.float(), C.float(), **options)


def _chunk_scan(*tensors: Tensor, **options: Any) -> Any:
    known = {name: x for name, x in options.items() if name in _SSD_OPTIONS}
    known["initial_states"] = _copy_for_backward(known.get("initial_states"))
    return _ssd(*tensors, **known)


def _state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """One token, in place. dt, A and dt_bias come expanded along the channels of their head."""
    y, final = _ssd(
        x[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], D=D,
        z=None if z is None else z[:, None], dt_bias=None if dt_bias is None else dt_bias[:, 0],
        dt_softplus=dt_softplus, initial_states=_copy_for_backward(state), return_final_states=True,
    )  # fmt: skip
    state.copy_(final)
    return y[:, 0]


_RECURRENCES: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "torch_recurrent_gated_delta_rule": _gated_delta_rule,
    "mamba2_chunk_scan": _chunk_scan,
    "mamba2_selective_state_update": _state_update,
}
_CALLERS = ["mamba2_scan_forward"]  # functions between a layer and its recurrence


def _plain(function: Any) -> Any:
    """With the ``kernels`` package installed, transformers wraps its functions in modules."""
    if not isinstance(function, nn.Module):
        return function
    return inspect.getclosurevars(type(function).forward).nonlocals.get("func")


def _rebound(function: Any) -> Any:
    """A copy of ``function`` that calls our recurrences, or itself if it calls none."""
    if not isinstance(function, FunctionType):
        return function
    names, scope = function.__code__.co_names, function.__globals__
    ours = {name: call for name, call in _RECURRENCES.items() if name in names}
    callers = {name: _plain(scope[name]) for name in _CALLERS if name in names}
    ours |= {name: new for name, old in callers.items() if (new := _rebound(old)) is not old}
    closure = function.__closure__
    wrapped = getattr(function, "__wrapped__", None)  # a decorator holds it in its closure
    if closure and (inner := _rebound(wrapped)) is not wrapped:
        closure = tuple(CellType(inner) if c.cell_contents is wrapped else c for c in closure)
    elif not ours:
        return function
    # Under the file's name, torch.compile would guard on the file's own functions.
    scope = {name: x for name, x in (scope | ours).items() if name != "__name__"}
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


@functools.cache
def _accelerated(layer: type[nn.Module]) -> type[nn.Module] | None:
    if "_linattn_original" in vars(layer):
        return layer
    rebound = _rebound(layer.forward)
    if rebound is layer.forward:
        return None

    @functools.wraps(rebound)
    def forward(self: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        _packing.check_layer_call(hidden_states, kwargs)
        kwargs.pop("seq_idx", None)  # now known to say nothing, yet the convolution would refuse it
        return rebound(self, hidden_states, *args, **kwargs)

    def reduce(self: nn.Module, _protocol: int) -> Any:
        return _empty_layer, (layer,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_linattn_original": layer}
    return type(layer.__name__, (layer,), members)


def _empty_layer(original: Any) -> nn.Module:
    """Pickled models name this function."""
    return object.__new__(_accelerated(original) or original)
