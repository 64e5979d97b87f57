"""Runs another module in a block's ``conv1d``, such as a wrapper that adds LoRA.

That module knows nothing of masks, packing or states. So it is given plain rows of tokens, in which
ignored tokens are left out and each sequence has its earlier inputs in front of it. The state is
kept by the convolution's operator, on taps of zeros.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from linattn._core.checks import describe
from linattn._core.heads import repeat_each
from linattn._core.padding import ignored_tokens, skipped_tokens, zeroed
from linattn._ops.convolution import causal_conv1d_with_state
from linattn.nn._convolution import convolve_causally, keep_inputs_, reach
from linattn.nn._serving import Pending


class OtherConvolution(NamedTuple):
    """``module`` with the calls of a ``ShortConvolution`` of ``conv_size`` taps."""

    module: nn.Module
    conv_size: int

    def __call__(
        self,
        x: Tensor,
        key_padding_mask: Tensor | None,
        cu_seqlens: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        return self.step(x, None, key_padding_mask, cu_seqlens, activation)[0]

    def step(
        self,
        x: Tensor,
        state: Tensor | None,
        key_padding_mask: Tensor | None,
        cu_seqlens: Tensor | None,
        activation: str | None,
    ) -> tuple[Tensor, Tensor]:
        taps = x.new_zeros(x.size(2), self.conv_size)
        new_state = causal_conv1d_with_state(
            x, taps, None, state, key_padding_mask=key_padding_mask, cu_seqlens=cu_seqlens
        )[1]
        history = torch.zeros_like(new_state) if state is None else state
        ignored = ignored_tokens(x, key_padding_mask, cu_seqlens)
        return self._continue(x, history, ignored, cu_seqlens, activation), new_state

    def step_(
        self,
        x: Tensor,
        state: Tensor,
        *,
        activation: str | None,
        snapshot_at: Tensor | None = None,
        snapshot_slots: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        y = self.verify(x, state, activation=activation, **options)[0]
        snapshots = {"snapshot_at": snapshot_at, "snapshot_slots": snapshot_slots}
        keep_inputs_(x, state, self.conv_size, **snapshots, **options)
        return y

    def verify(
        self, x: Tensor, state: Tensor, *, activation: str | None, **options: Any
    ) -> tuple[Tensor, Pending]:
        keep_inputs_(x, state, self.conv_size, dry_run=True, **options)  # checks the arguments
        mask, slots, offsets = (options.get(y) for y in ("key_padding_mask", "slots", "cu_seqlens"))
        history = _read_rows(state, options.get("read_slots", slots))
        skipped = skipped_tokens(x, mask, slots, offsets)
        return self._continue(x, history, skipped, offsets, activation), Pending((x,), mask)

    def _continue(
        self,
        x: Tensor,
        history: Tensor,
        ignored: Tensor | None,
        cu_seqlens: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        """The module's output for x, if each sequence's earlier inputs are ``history``."""
        if self.conv_size == 1:  # no token sees another
            return zeroed(self._run(zeroed(x, ignored), activation), ignored)
        rows, places = _lay_out(zeroed(x, ignored), history.to(x.dtype), ignored, cu_seqlens)
        return zeroed(self._run(rows, activation).gather(1, places), ignored)

    def _run(self, rows: Tensor, activation: str | None) -> Tensor:
        module = self.module
        y = (
            convolve_causally(module, module, rows)
            if isinstance(module, nn.Conv1d)
            else module(rows)
        )
        if not isinstance(y, Tensor) or y.shape != rows.shape:
            raise ValueError(
                f"linattn: conv1d, a {type(module).__name__}, must return its input's shape, "
                f"{list(rows.shape)}, got {describe(y)}"
            )
        return y if activation is None else silu(y)


def count_taps(module: nn.Module, default: int) -> int:
    """The taps of the widest ``nn.Conv1d`` that the module is or holds, or else ``default``."""
    sizes = [reach(x) + 1 for x in module.modules() if isinstance(x, nn.Conv1d)]
    return max(sizes) if sizes else default


def _read_rows(state: Tensor, rows: Tensor | None) -> Tensor:
    """A copy of these rows, with zeros for a negative one. None is the state itself."""
    if rows is None:
        return state
    pool = state if state.size(0) else state.new_zeros(1, *state.shape[1:])
    return pool[rows.long().clamp(0, pool.size(0) - 1)].masked_fill((rows < 0)[:, None, None], 0)


def _lay_out(
    x: Tensor, history: Tensor, ignored: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Rows in which each sequence's history is followed by its kept tokens, and the index, like x,
    that gathers the tokens from them. Ignored tokens all go to one spare place at the end."""
    (batch, length, channels), held = x.shape, history.size(2)
    offsets = torch.arange(2, device=x.device) * length if cu_seqlens is None else cu_seqlens
    offsets = offsets.long().clamp(0, length)
    sequences = offsets.size(0) - 1  # in each row
    spare = length + sequences * held

    kept = x.new_ones(batch, length, dtype=torch.bool) if ignored is None else ~ignored
    kept_before = pad(kept.cumsum(1), (1, 0))
    tokens = torch.arange(length, device=x.device)
    histories_before = torch.searchsorted(offsets[:-1], tokens, right=True)
    places = (kept_before[:, :-1] + histories_before * held).where(kept, spare)
    history_places = repeat_each(kept_before[:, offsets[:-1]], held, 1)
    history_places = history_places + torch.arange(sequences * held, device=x.device)

    index = torch.cat([history_places, places], 1)[..., None].expand(-1, -1, channels)
    source = torch.cat([history.mT.reshape(batch, sequences * held, channels), x], 1)
    rows = x.new_zeros(batch, spare + 1, channels).scatter(1, index, source)
    return rows, index[:, sequences * held :]
