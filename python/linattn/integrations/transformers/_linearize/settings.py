"""What a conversion chose, and its form in ``config.json``, which later versions must read."""

from typing import Any, NamedTuple

VERSION = 1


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
