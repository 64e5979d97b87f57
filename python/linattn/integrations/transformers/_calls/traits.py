"""What the reading of a call must know about the model."""

from typing import Any, NamedTuple


class Traits(NamedTuple):
    """The defaults are those of recurrent layers alone."""

    config: Any = None
    has_attention: bool = False  # it uses positions, and cannot continue from packed documents
    caches_keys: bool = False  # softmax layers read the mask's columns for the cached tokens
    first_position: int = 0
    window: int | None = None  # of its sliding softmax layers
    only_slides: bool = False  # so a 4-D mask may hide the keys outside that window
    reads_padding: str | None = None  # names a part that cannot skip padding between tokens
