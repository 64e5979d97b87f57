"""What the reading of a call must know about the model."""

from typing import NamedTuple


class Traits(NamedTuple):
    """The defaults are those of recurrent layers alone."""

    has_attention: bool = False  # it uses positions, and cannot continue from packed documents
    caches_keys: bool = False  # softmax layers read the mask's columns for the cached tokens
    first_position: int | None = 0  # None if it counts columns, and takes no position_ids
    window: int | None = None  # of its sliding softmax layers
    only_slides: bool = False  # so a 4-D mask may hide the keys outside that window
    reads_padding: str | None = None  # names a part that cannot skip padding between tokens
