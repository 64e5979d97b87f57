"""LightNet: GLA whose state is a mean of the values, each key channel weighing them by exp(k)."""

import math
from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import check_layout
from linattn._core.dtypes import autocast_dtype, scan_precision, widen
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
    else:  # torch has no segmented logcumsumexp. The tail is one more sequence, which GLA ignores.
        sequences = logits.split(_lengths(cu_seqlens, k), 1)
        starts = [*start.unsqueeze(1), logits.new_zeros(1, *shape[1:])]
        zs, gs, lasts = zip(*map(_running_sums, sequences, starts), strict=True)
        z, g, last = torch.cat(zs, 1), torch.cat(gs, 1), torch.cat(lasts)[:-1]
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


def _lengths(cu_seqlens: Tensor, k: Tensor) -> list[int]:
    check_indices("cu_seqlens", cu_seqlens, cu_seqlens.shape, k.device)
    offsets = cu_seqlens.tolist()
    lengths = [end - first for first, end in zip(offsets, [*offsets[1:], k.size(1)], strict=True)]
    if k.size(0) != 1 or offsets[0] != 0 or min(lengths) < 0:
        raise ValueError(
            "linattn: cu_seqlens must rise from 0 to at most the length of a batch of one, "
            f"got {offsets} for k of shape {list(k.shape)}"
        )
    return lengths
