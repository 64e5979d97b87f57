"""LightNet's running log-sum-exp along the tokens of ``[B, T, H, K]``.

torch's ``logcumsumexp`` knows no packed sequences, and on the CPU it takes ten times as long as the
attention. So a gated scan sums ``exp(logits - peak)``, where the peak is the running maximum.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from linattn import models
from linattn._core.checks import has_values
from linattn._core.dtypes import without_autocast

_FEW_LOGITS = 2**14  # up to here the scan's many small calls cost more than logcumsumexp


def running_log_sums(
    logits: Tensor, start: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """z, the log decay ``z[t - 1] - z[t]``, and each sequence's last z. It reads no offsets.

    ``start``, ``[N, 1, H, K]``, is z before each sequence. Where it is -inf, nothing decays.
    """
    length = logits.size(1)
    if length == 0:
        return logits, logits, start
    is_empty = start == -math.inf
    first = start.masked_fill(is_empty, torch.finfo(start.dtype).min)  # -inf gives NaN gradients
    if cu_seqlens is not None:
        z = _scanned(logits, first, cu_seqlens)
    elif _is_eager_cpu(logits) and has_values(first) and logits.numel() > _FEW_LOGITS:
        z = _scanned(logits, first, None)
    else:
        z = torch.cat([first, logits], 1).logcumsumexp(1)[:, 1:]

    if cu_seqlens is None:
        own_first, last = z[:, :1], z[:, -1:].contiguous()
    else:
        own_first, last = (
            z[0, token.clamp(0, length - 1), None]
            for token in (cu_seqlens[:-1], cu_seqlens[1:] - 1)
        )
        last = last.where(cu_seqlens.diff()[:, None, None, None] != 0, start)
    return z, _less_previous(z, own_first.where(is_empty, first), cu_seqlens), last


def _is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and has_values(x)


def _less_previous(x: Tensor, first: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """``x[t - 1] - x[t]``, where ``first`` stands before each sequence."""
    if cu_seqlens is None:
        return torch.cat([first, x[:, :-1]], 1).sub_(x)
    spare = x.size(1)  # the row that empty sequences point at
    tokens = cu_seqlens[:-1].where(cu_seqlens.diff() > 0, spare).long().clamp(0, spare)
    previous = pad(x[0], (0, 0, 0, 0, 1, 0)).index_put((tokens,), first[:, 0])
    return previous[None, :-1] - x


def _scanned(logits: Tensor, first: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """z, from a finite z before each sequence."""
    first_peak = first.detach()
    if cu_seqlens is None:
        sequence, floor = None, first_peak
    else:  # the tail counts as one more sequence
        tokens = torch.arange(logits.size(1), device=logits.device)
        sequence = torch.searchsorted(cu_seqlens[1:].contiguous(), tokens, right=True)
        floor = pad(first_peak[:, 0], (0, 0, 0, 0, 0, 1)).index_select(0, sequence)
    peak = _running_maxima(logits.detach().maximum(floor), sequence)
    with without_autocast(logits):
        sums, _ = models.gated_scan(
            (logits - peak).exp_().flatten(2),
            _less_previous(peak, first_peak, cu_seqlens).flatten(2),
            (first - first_peak).exp().flatten(1),
            cu_seqlens=cu_seqlens,
        )
    if cu_seqlens is not None:
        sums = sums.clamp_min(0.5)  # the tail's are 0, and all others at least 1
    return sums.view_as(peak).log().add_(peak)


def _running_maxima(x: Tensor, sequence: Tensor | None) -> Tensor:
    """``cummax`` along the tokens, afresh wherever ``sequence`` changes. It may overwrite x."""
    if _is_eager_cpu(x):
        _accumulate_maxima(x, sequence)
        return x
    assert sequence is not None
    # asinh keeps the order and stays below 750, so each sequence outranks those before it.
    ranks = x.double().nan_to_num().asinh() + 1500 * sequence[:, None, None]
    return x.gather(1, ranks.cummax(1).indices)


def _accumulate_maxima(x: Tensor, sequence: Tensor | None) -> None:
    """In place, in two passes over x: the odd tokens take their pairs' maxima and accumulate those,
    and then each even token takes that of the odd one before it."""

    def take_previous(first: int) -> None:
        previous = x[:, first - 1 : -1 : 2]
        if sequence is not None:
            is_apart = sequence[first::2] != sequence[first - 1 : -1 : 2]
            previous = previous.index_fill(1, is_apart.nonzero()[:, 0], -math.inf)
        x[:, first::2].clamp_min_(previous)

    if x.size(1) > 1:
        take_previous(1)
        _accumulate_maxima(x[:, 1::2], None if sequence is None else sequence[1::2])
        take_previous(2)
