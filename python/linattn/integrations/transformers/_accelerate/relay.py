"""Gets a call's marks, mask and layout past modules that pass no keyword arguments on.

Such a module does pass on some named argument, the carrier, and the keywords travel in that one's
place until the next hook takes them out. Nothing is kept between calls, so a block that gradient
checkpointing runs again sees its own call's documents.
"""

import functools
from collections.abc import Callable
from typing import Any

from .._calls.arguments import moved, positional_parameters, replace_arguments
from .._calls.documents import MARKS
from .._calls.layout import LAYOUT

_CARRIED = (*MARKS, "position_ids", "attention_mask", LAYOUT)


class Envelope:
    """The carrier's own value, and the keywords that travel with it."""

    def __init__(self, value: Any, keywords: dict[str, Any]) -> None:
        self.value = value
        self.keywords = keywords

    def __bool__(self) -> bool:  # RwkvModel tests its carrier
        return bool(self.value)

    def to(self, *args: Any, **kwargs: Any) -> "Envelope":
        """For a ``device_map``, which moves only tensors, containers and objects with this."""
        return Envelope(*moved((self.value, self.keywords), *args, **kwargs))


def relaying(forward: Callable[..., Any], carrier: str) -> Callable[..., Any]:
    """``forward``, with the keywords put into its argument ``carrier``."""
    parameters = positional_parameters(forward)
    carried = [name for name in _CARRIED if name != carrier]

    @functools.wraps(forward)
    def relay(module: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        if keywords := {x: given[x] for x in carried if given.get(x) is not None}:
            value = given.get(carrier)
            if value is None and carrier == "output_attentions":
                value = module.config.output_attentions
            changes = {"attention_mask": None} | {carrier: Envelope(value, keywords)}
            args, kwargs = replace_arguments(parameters, args, kwargs, changes)
        return forward(module, *args, **kwargs)

    return relay


def open_envelope(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments, as if the modules above had passed all of theirs on."""
    for name, x in kwargs.items():
        if isinstance(x, Envelope):
            return kwargs | {name: x.value} | x.keywords
    return kwargs
