"""The cache in which flash-linear-attention's layers keep their states, and their access to it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from linattn.compat._checks import refuse

# A tensor, or a tuple of them, as the layer chooses. None is no state.
Stored = Tensor | tuple["Stored", ...] | list["Stored"] | None
LayerStates = dict[str, Stored]
_KINDS = ("recurrent_state", "attn_state", "conv_state", "ffn_state")


class Cache:
    """A layer's ``past_key_values``. ``cache[layer_idx]`` is a dict of that layer's states, or None
    before its first call.

    It holds recurrent states only, and is not a cache of ``transformers``.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all tokens."""
        self._states: list[LayerStates | None] = []
        self._lengths: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, layer_idx: int) -> LayerStates | None:
        return self._states[layer_idx]

    def __iter__(self) -> Iterator[LayerStates | None]:
        return iter(self._states)

    def update(
        self,
        recurrent_state: Stored = None,
        attn_state: Stored = None,
        conv_state: Stored = None,
        ffn_state: Stored = None,
        layer_idx: int = 0,
        offset: int | None = 1,
        cache_kwargs: dict[str, object] | None = None,
    ) -> LayerStates:
        """Replace a layer's states by those that are given, and count ``offset`` more tokens."""
        refuse(attn_state=attn_state, cache_kwargs=cache_kwargs or None)
        self._states += [None] * (layer_idx + 1 - len(self))
        states = self._states[layer_idx] = self._states[layer_idx] or dict.fromkeys(_KINDS)
        given = zip(_KINDS, (recurrent_state, attn_state, conv_state, ffn_state), strict=True)
        states.update({kind: x for kind, x in given if x is not None})
        added = 1 if offset is None else offset
        self._lengths[layer_idx] = self.get_seq_length(layer_idx) + added
        return states

    def get_seq_length(self, layer_idx: int | None = 0, cache_position: object = None) -> int:
        """How many tokens the layer has seen, padding included."""
        return self._lengths.get(layer_idx or 0, 0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Make sequence b a copy of sequence ``beam_idx[b]``, in every layer."""
        self._states = [
            states and {kind: _select_rows(x, beam_idx) for kind, x in states.items()}
            for states in self._states
        ]


def require_cache_layer_idx(module: nn.Module, past_key_values: Cache | None) -> Any:
    """The layer's ``layer_idx``, which it must have if there is a cache."""
    layer_idx = getattr(module, "layer_idx", None)
    if layer_idx is None and past_key_values is not None:
        raise ValueError(
            f"linattn: {type(module).__name__} needs a layer_idx to use past_key_values"
        )
    return layer_idx


def get_layer_cache(module: nn.Module, past_key_values: Cache | None) -> LayerStates | None:
    """The layer's states, or None if it has none yet."""
    layer_idx = require_cache_layer_idx(module, past_key_values)
    if past_key_values is None or layer_idx >= len(past_key_values):
        return None
    return past_key_values[layer_idx]


def update_layer_cache(
    module: nn.Module, past_key_values: Cache | None, **kwargs: Any
) -> LayerStates | None:
    """:meth:`Cache.update` for this layer, if there is a cache."""
    layer_idx = require_cache_layer_idx(module, past_key_values)
    if past_key_values is None:
        return None
    return past_key_values.update(layer_idx=layer_idx, **kwargs)


def _select_rows(x: Stored, rows: Tensor) -> Stored:
    if isinstance(x, Tensor):
        return x.index_select(0, rows.to(x.device))
    return None if x is None else type(x)(_select_rows(part, rows) for part in x)
