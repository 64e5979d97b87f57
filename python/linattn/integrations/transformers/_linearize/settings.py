"""What a conversion chose, and its stored forms, which later versions must read."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from linattn._pickles import pickled

VERSION = 1
RECORD = "conversion"  # the name of a Record in its layer
RECORD_KEY = f".{RECORD}.settings"  # how its key in a state_dict ends


class Heads(NamedTuple):
    """The shape of one layer's attention."""

    num_heads: int
    num_key_heads: int
    head_dim: int


class Settings(NamedTuple):
    window: int
    sinks: int
    num_features: int
    layers: dict[int, Heads]  # the converted ones

    def stored(self) -> dict[str, Any]:
        layers = {str(index): list(heads) for index, heads in self.layers.items()}
        return {"version": VERSION} | self._asdict() | {"layers": layers}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Settings":
        if (version := stored.get("version")) != VERSION:
            raise ValueError(
                f"linattn: the model was saved in format version {version}, but this release "
                f"reads version {VERSION}"
            )
        layers = {int(index): Heads(*heads) for index, heads in stored["layers"].items()}
        return cls(stored["window"], stored["sinks"], stored["num_features"], layers)


@pickled
class Record(nn.Module):
    """The config's entry as a tensor of JSON bytes, so that it is saved with the weights.

    A model whose backbone alone was converted saves its own config, which lacks that entry.
    """

    settings: Tensor

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__()
        lasting = {name: x for name, x in stored.items() if name != "layer_steps"}  # fit changes it
        self.text = json.dumps(lasting, sort_keys=True).encode()
        self.register_buffer("settings", torch.empty(len(self.text), dtype=torch.uint8))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.settings.copy_(torch.tensor(list(self.text), dtype=torch.uint8))

    @staticmethod
    def read(settings: Tensor) -> dict[str, Any]:
        return json.loads(bytes(settings.tolist()))

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        """Loads nothing and misses nothing: other weights do not change a model's settings."""
        self.reset_parameters()  # after to_empty, loading is what fills a model
