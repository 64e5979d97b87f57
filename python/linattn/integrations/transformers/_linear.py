"""Runs a model's ``nn.Linear`` layers on ``_ops.linear``.

A layer keeps its class, since quantisers and adapters look for exactly that, and gets a ``forward``
of its own. Two more methods of its own keep a copy from sharing that ``forward``.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from linattn._core.forwards import StandIn, forward_function, forward_name, is_stand_in
from linattn._core.torch_private import REPLICATE, member
from linattn._ops.linear import has_torchs_forward, is_worthwhile, linear
from linattn._pickles import pickled


def speed_up_linear_layers(model: nn.Module) -> int:
    """Change the layers that can gain, and return their number. One that something else has given
    a ``forward`` is left alone, unless that is the hook of a ``device_map``."""
    layers = [x for x in model.modules() if is_worthwhile(x) and _has_plain_forward(x)]
    for layer in layers:
        _bind(layer)
    return len(layers)


@pickled
class LinearMethods(StandIn):
    """The methods of one layer. They refer to it weakly, since a cycle would keep the weights of a
    deleted model in memory until the next garbage collection."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer: Any = weakref.ref(layer)

    def __reduce__(self) -> Any:
        return LinearMethods, (self.layer(),)

    def forward(self, input: Tensor) -> Tensor:
        # TorchScript takes this source for a method of the layer itself.
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return functional.linear(input, self.weight, self.bias)  # type: ignore[attr-defined]
        else:  # TorchScript compiles only the branch that applies
            layer = self.layer()
            if has_torchs_forward(layer):
                return linear(input, member(layer, "weight"), member(layer, "bias"))
            return type(layer).forward(layer, input)  # its class has been changed since

    def reduce(self, _protocol: int) -> Any:
        layer = self.layer()
        return empty_linear, (type(layer),), _without_ours(layer.__getstate__())

    def replicate(self) -> nn.Module:
        """A plain layer, for ``nn.DataParallel`` to put on another device."""
        layer = self.layer()
        replica = getattr(type(layer), REPLICATE)(layer)
        replica.__dict__ = _without_ours(vars(replica))
        return replica


@pickled
def empty_linear(kind: type[nn.Module]) -> nn.Module:
    """What a copy or a pickle fills with the state of a changed layer."""
    return _bind(kind.__new__(kind))


def _bind(layer: nn.Module) -> nn.Module:
    methods, own = LinearMethods(layer), vars(layer)
    own[forward_name(layer)] = methods.forward
    own["__reduce_ex__"], own[REPLICATE] = methods.reduce, methods.replicate
    return layer


def _has_plain_forward(layer: nn.Module) -> bool:
    return forward_function(layer) is nn.Linear.forward


def _without_ours(state: dict[str, Any]) -> dict[str, Any]:
    """A ``device_map``'s hook needs its ``_old_forward``."""
    return {name: x for name, x in state.items() if name == "_old_forward" or not is_stand_in(x)}
