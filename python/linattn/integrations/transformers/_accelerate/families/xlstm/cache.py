"""xLSTM's cache, with the operations that ``generate`` and the other families' caches have."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.models.xlstm.modeling_xlstm import xLSTMCache

from linattn._pickles import pickled

from ...._calls.caches import check_rows, holds_tokens
from ...._calls.history import note_of, select_rows
from .blocks import State


@pickled
class XLSTMCache(xLSTMCache):  # type: ignore[misc]
    """It has the attributes of ``xLSTMCache``, so an untouched model can continue from it."""

    is_compileable = False
    is_croppable = False
    rnn_state: dict[int, Any]
    seqlen_offset: Tensor

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.seqlen_offset)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        def select(x: Tensor) -> Tensor:
            return x.index_select(0, beam_idx.to(x.device))

        self.rnn_state = {i: tuple(map(select, state)) for i, state in self.rnn_state.items()}
        select_rows(note_of(self), select)

    def batch_select_indices(self, indices: Any) -> None:
        rows = self._rows()
        self.reorder_cache(rows[torch.as_tensor(indices, device=rows.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(self._rows().repeat_interleave(repeats))

    def reset(self) -> None:
        super().reset()
        self.seqlen_offset = torch.zeros_like(self.seqlen_offset)
        self.rnn_state_initial = True
        note_of(self).clear()

    def crop(self, tokens_to_remove: int) -> NoReturn:
        raise RuntimeError("linattn: cannot crop xLSTM's cache, which keeps no earlier states")

    def activate_past_recording(self, **_options: Any) -> NoReturn:
        raise RuntimeError("linattn: xLSTM's cache cannot record its past for assisted generation")

    def _rows(self) -> Tensor:
        kv = self.rnn_state[0][0]
        return torch.arange(kv.size(0), device=kv.device)


def adopt(cache: Any) -> None:
    """Give our operations to a cache that the caller or an untouched model has made."""
    if not isinstance(cache, xLSTMCache):
        raise TypeError(f"linattn: xLSTM's cache must be an xLSTMCache, got {type(cache).__name__}")
    # torch.compile cannot change an object's class.
    if type(cache) is xLSTMCache and not torch.compiler.is_compiling():
        cache.__class__ = XLSTMCache


def read_states(cache: Any, config: Any, rows: int) -> dict[int, State | None]:
    """The blocks' states for a call of ``rows`` rows. An empty cache takes any number of rows, and
    has no state to give if its zeros have another shape."""
    adopt(cache)
    shape, heads = cache.rnn_state[0][0].shape, config.num_heads
    if holds_tokens(cache, None):
        check_rows(shape[0], rows)
        return dict(cache.rnn_state)
    # xLSTMCache rounds these sizes up, and the layers do not.
    sizes = (
        int(config.hidden_size * x) // heads for x in (config.qk_dim_factor, config.v_dim_factor)
    )
    return dict(cache.rnn_state) if shape == (rows, heads, *sizes) else {}


def write_states(cache: Any, states: dict[int, State | None], length: int) -> None:
    """Store the states after ``length`` more tokens. The tensors are replaced and not copied into,
    since a backward pass may need the old ones."""
    cache.rnn_state.update(states)
    cache.seqlen_offset = cache.seqlen_offset + length
    cache.rnn_state_initial = False
