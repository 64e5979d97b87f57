"""Makes one layer call our functions in place of those of its modelling file.

``transformers`` has a hook for this, through the ``kernels`` package: a layer holds a module for
each function that it calls, in ``_kernel_funcs``, and while it runs the calls go there. We put
modules of our own in those slots. ``kernelize`` fills the same slots, but cannot serve: a loaded
model runs it again at each ``train()`` and ``eval()``, with the mapping of the whole process. So
our functions would either be dropped there, or reach every other model too.
"""

from torch import nn

from .convolution import Convolution
from .families import TABLE
from .family import NoFusedLayer, Slot

_CONVOLUTION = "causal_conv1d_forward"


def is_layer(module: nn.Module) -> bool:
    """Whether the module calls a convolution and a recurrence that we can replace."""
    has_recurrence = any(x is not NoFusedLayer for x in _replacements(module).values())
    return has_recurrence and _CONVOLUTION in _slots(module)


def set_by_the_layer(layer: nn.Module) -> tuple[str, ...]:
    """The keywords that the layer gives its recurrence itself, so that a caller must not."""
    return max((x.set_by_the_layer for x in _replacements(layer).values()), default=())


def replace(layer: nn.Module) -> None:
    ours = _replacements(layer) | {_CONVOLUTION: Convolution}
    # A new dict, since a shallow copy of the layer shares the old one.
    vars(layer)["_kernel_funcs"] = _slots(layer) | {name: kind() for name, kind in ours.items()}


def _replacements(layer: nn.Module) -> dict[str, type[Slot]]:
    return {name: kind for name, kind in TABLE.slots.items() if name in _slots(layer)}


def _slots(layer: nn.Module) -> dict[str, nn.Module]:
    return vars(layer).get("_kernel_funcs", {})
