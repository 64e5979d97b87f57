"""LightNet: GLA whose state is a mean of the values, each key channel weighing them by exp(k)."""

import math
from typing import Any

from torch import Tensor

from linattn._core.checks import check_given, check_layout
from linattn._core.dtypes import autocast_dtype, scan_precision, widen
from linattn.compat._checks import check_indices
from linattn.compat.fla._call import as_pair, without_tail
from linattn.compat.fla._decayed import chunk_gla
from linattn.compat.fla._log_sums import running_log_sums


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
    if cu_seqlens is not None:
        check_indices("cu_seqlens", cu_seqlens, cu_seqlens.shape, k.device)
    z, g, last = running_log_sums(logits, start, cu_seqlens)
    (k,), precision = scan_precision(k)  # the keys shrink like 1 / T, out of float16's range
    key = (logits - z).exp_().to(k.dtype)
    with precision:
        out, state = chunk_gla(
            q, key, v, g, scale, state, output_final_state, state_v_first, cu_seqlens
        )
    return out.to(autocast_dtype(v)), (state, last)
