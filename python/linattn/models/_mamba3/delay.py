"""Gives each token the previous token of its sequence. A convolution with the taps 1 and 0 does
that, and knows masks, packing and pools."""

from typing import Any

import torch
from torch import Tensor

from linattn._core.dtypes import state_dtype
from linattn._ops.convolution import causal_conv1d_step, causal_conv1d_with_state

_READING = ("key_padding_mask", "slots", "read_slots", "cu_seqlens")


def delay(x: Tensor, first: Tensor | None, masks: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """x, ``[B, T, ...]``, one token later, and each sequence's last token, ``[N, ...]``.

    A sequence starts with its row of ``first``, or with zeros. An ignored token gets zeros.
    """
    row, state = x.flatten(2), None if first is None else first.flatten(1)[..., None]
    out, last = causal_conv1d_with_state(row, _taps(row), None, state, **masks)
    return out.view(x.shape), last.view(last.size(0), *x.shape[2:])


def delay_step(x: Tensor, pool: Tensor, options: dict[str, Any]) -> Tensor:
    """:func:`delay` as a step with these keywords, which keeps the last tokens in ``pool``."""
    row, state = x.flatten(2), pool.flatten(1)[..., None]
    taps = _taps(row)
    if "accepted" in options:  # with which a step has no output
        reading = {name: options[name] for name in _READING if name in options}
        out = causal_conv1d_step(row, taps, None, state, dry_run=True, **reading)
        causal_conv1d_step(row, taps, None, state, **options)
    else:
        out = causal_conv1d_step(row, taps, None, state, **options)
    if not (options.get("dry_run") or _has_dense_rows(pool)):  # so flatten may have copied it
        pool.copy_(state.view(pool.shape))
    return out.view(x.shape)


def _taps(row: Tensor) -> Tensor:
    taps = torch.arange(1, -1, -1, dtype=state_dtype(row.dtype), device=row.device)
    return taps.expand(row.size(2), 2)


def _has_dense_rows(pool: Tensor) -> bool:
    return pool.is_contiguous() or pool[0].is_contiguous()
