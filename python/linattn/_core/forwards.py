"""Finds which ``forward`` a module runs, when something has put one on the module itself."""

from torch import nn


class StandIn:
    """Holds methods for one module, which compute what those of the module's class do."""


def is_stand_in(method: object) -> bool:
    return isinstance(getattr(method, "__self__", None), StandIn)


def forward_name(module: nn.Module) -> str:
    """The attribute with the module's ``forward``. The hook of a ``device_map`` moves it."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def forward_function(module: nn.Module) -> object:
    """The function that a call of the module runs, inside the hook of a ``device_map``. A
    stand-in's counts as that of the module's class."""
    forward = vars(module).get(forward_name(module))
    if forward is None or is_stand_in(forward):
        return type(module).forward
    return getattr(forward, "__func__", None)
