"""LightNet: GLA whose state is a mean of the values, each key channel weighing them by exp(k)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from linattn import models
from linattn._core.checks import check_layout
from linattn._core.dtypes import autocast_dtype, scan_precision, widen, without_autocast
from linattn.compat._checks import check_given, check_indices
from linattn.compat.fla._call import as_pair, without_tail
from linattn.compat.fla._decayed import chunk_gla


def chunk_lightnet(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor | None, Tensor]]:
    """GLA with the key ``exp(k - z)`` and the log decay ``z[t - 1] - z[t]``, where z is the running
    log-sum-exp of k.

    The state is the pair of S and the last z, ``[N, 1, H, K]``. The pair is always returned, but
    its S is None without ``output_final_state``.
    """
    check_layout(k=k, v=v)
    state, start = as_pair(initial_state)
    (logits,) = without_tail(cu_seqlens, widen(k))
    shape = (k.size(0) if cu_seqlens is None else cu_seqlens.size(0) - 1, 1, *k.shape[2:])
    check_given(shape, **{"initial_state[1]": start})
    start = logits.new_full(shape, -math.inf) if start is None else start.to(logits.dtype)
    if cu_seqlens is None:
        z, g, last = _running_sums(logits, start)
    else:
        check_indices("cu_seqlens", cu_seqlens, cu_seqlens.shape, k.device)
        z, g, last = _packed_running_sums(logits, start, cu_seqlens)
    (k,), precision = scan_precision(k)  # the keys shrink like 1 / T, out of float16's range
    key = (logits - z).exp().to(k.dtype)
    with precision:
        out, state = chunk_gla(
            q, key, v, g, scale, state, output_final_state, state_v_first, cu_seqlens
        )
    return out.to(autocast_dtype(v)), (state, last)


def _running_sums(logits: Tensor, start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """z, the log decay and the last z. Nothing decays while the sum is empty."""
    # logcumsumexp's gradient is NaN at -inf.
    is_empty = start == -math.inf
    first = start.masked_fill(is_empty, torch.finfo(start.dtype).min)
    sums = torch.cat([first, logits], 1).logcumsumexp(1)
    if logits.size(1) == 0:
        return logits, logits, start
    g = -sums.diff(dim=1)
    g[:, :1].masked_fill_(is_empty, 0)
    return sums[:, 1:], g, sums[:, -1:].contiguous()


def _packed_running_sums(
    logits: Tensor, start: Tensor, cu_seqlens: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """:func:`_running_sums` of each packed sequence, without reading the offsets.

    torch has no segmented logcumsumexp. So a scan sums ``exp(logits - peak)``, where the peak is
    the sequence's running maximum. The tail counts as one more sequence.
    """
    length, count = logits.size(1), start.size(0)
    if length == 0:
        return logits, logits, start
    tokens = torch.arange(length, device=logits.device)
    sequence = torch.searchsorted(cu_seqlens[1:].contiguous(), tokens, right=True)[:, None, None]
    is_first = sequence != pad(sequence[:-1], (0, 0, 0, 0, 1, 0), value=-1)
    before = pad(start[:, 0], (0, 0, 0, 0, 0, 1))[sequence[:, 0, 0]]
    is_empty = before == -math.inf
    before = before.masked_fill(is_empty, torch.finfo(start.dtype).min)
    terms = torch.logaddexp(logits, before).where(is_first, logits)

    peak = _running_maxima(terms.detach(), sequence)
    rescale = (peak.roll(1, 1) - peak).masked_fill(is_first, 0)
    with without_autocast(logits):
        scaled = (terms - peak).exp().flatten(2)
        sums, _ = models.gated_scan(scaled, rescale.flatten(2), cu_seqlens=cu_seqlens)
    z = peak + sums.view_as(peak).masked_fill(sequence == count, 1).log()

    g = (before.where(is_first, z.roll(1, 1)) - z).masked_fill(is_first & is_empty, 0)
    last = z[0, (cu_seqlens[1:] - 1).clamp(0, length - 1), None]
    return z, g, last.where(cu_seqlens.diff()[:, None, None, None] != 0, start)


def _running_maxima(x: Tensor, sequence: Tensor) -> Tensor:
    """``cummax`` along the tokens of ``[1, T, H, K]``, which starts afresh with each sequence."""
    # asinh keeps the order and stays below 750, so each sequence outranks those before it.
    ranks = x.double().nan_to_num().asinh() + 1500 * sequence
    return x.gather(1, ranks.cummax(1).indices)
