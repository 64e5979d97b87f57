"""Runs another module in a block's ``conv1d``, such as a wrapper that adds LoRA.

That module knows nothing of masks, packing or states. So it is given plain rows of tokens, in which
ignored tokens are left out and each sequence has its earlier inputs in front of it. The state is
kept by the convolution's operator, on taps of zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from linattn._core.checks import describe
from linattn._core.padding import ignored_tokens, zeroed
from linattn._ops.convolution import causal_conv1d_step, causal_conv1d_with_state
from linattn.nn._convolution import convolve_causally, reach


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
        rows, places = _lay_out(zeroed(x, ignored), history.to(x.dtype), ignored, cu_seqlens)
        return zeroed(self._run(rows, activation).gather(1, places), ignored), new_state

    def step_(
        self,
        x: Tensor,
        state: Tensor,
        key_padding_mask: Tensor | None,
        slots: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        operands = (x, x.new_zeros(x.size(2), self.conv_size), None, state)
        # A step on masked tokens checks the state and the slots, and changes nothing.
        all_masked = x.new_ones(x.shape[:2], dtype=torch.bool)
        causal_conv1d_step(*operands, key_padding_mask=all_masked, slots=slots)
        history = state
        if slots is not None:
            pool = state if state.size(0) else state.new_zeros(1, *state.shape[1:])
            history = pool[torch.as_tensor(slots).long().clamp(0, pool.size(0) - 1)]
        y = self._run(torch.cat([history.mT.to(x.dtype), x], 1), activation)[:, -1:]
        causal_conv1d_step(*operands, key_padding_mask=key_padding_mask, slots=slots)
        return y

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
    history_places = kept_before[:, offsets[:-1]].repeat_interleave(held, 1)
    history_places = history_places + torch.arange(sequences * held, device=x.device)

    index = torch.cat([history_places, places], 1)[..., None].expand(-1, -1, channels)
    source = torch.cat([history.mT.reshape(batch, sequences * held, channels), x], 1)
    rows = x.new_zeros(batch, spare + 1, channels).scatter(1, index, source)
    return rows, index[:, sequences * held :]
