"""Mamba-3's recurrence, in which the trapezoidal rule writes each token twice.

Both of its forms run ``weighted_attention``. ``merged.py`` adds a token's two writes into one, and
copies no key or value. ``spread.py`` gives each write a position, so a state exists after every
token, as steps and ``batch_invariant`` need.
"""

from torch import Tensor
from typing_extensions import Unpack

from linattn._core.checks import as_float
from linattn._core.dtensors import is_dtensor
from linattn._core.dtypes import autocast_dtype, cast
from linattn._core.serving import Integers, Serving, read_serving
from linattn._ops.invariance.mode import is_batch_invariant
from linattn._ops.mamba3_states import Mamba3State
from linattn.models._mamba3.arguments import read_initial_state, read_pool, read_tokens
from linattn.models._mamba3.merged import MAX_RANK, run_merged, run_whole_rows
from linattn.models._mamba3.spread import run_spread, step_spread


def mamba3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    dt: Tensor,
    lam: Tensor,
    scale: float | None = 1.0,
    initial_state: Mamba3State | tuple[Tensor, Tensor, Tensor] | None = None,
    output_final_state: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Mamba3State | None]:
    """Mamba-3: ``S ← exp(g)·(S + (1 - lam)·dt·k'v'ᵀ) + lam·dt·kvᵀ`` and ``out = scale·qᵀS``,
    where k' and v' are the previous token's.

    In the MIMO form q, k, v and the output are ``[B, T, R, heads, D]``. A token writes the sum of
    its R products, and then each of its R queries reads.

    Args:
        q: ``[B, T, Hq, K]``, already rotated.
        k: ``[B, T, Hk, K]``, already rotated.
        v: ``[B, T, H, V]``.
        g: the log decay, ``[B, T, H]``.
        dt: the step size, ``[B, T, H]``.
        lam: the share of the step that goes to the token's own write, ``[B, T, H]``.
        initial_state: a :class:`Mamba3State`, or a tuple of its fields. None is zeros.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, max(Hq, H), V]``, and the :class:`Mamba3State` or None.
    """
    masks = {"key_padding_mask": key_padding_mask, "cu_seqlens": cu_seqlens}
    tokens = read_tokens(q, k, v, g, dt, lam, is_step=False)
    state = None if initial_state is None else read_initial_state(initial_state, tokens, cu_seqlens)
    may_merge = not is_batch_invariant() and g.numel() > 0 and tokens.rank() <= MAX_RANK
    has_state = state is not None or output_final_state
    if may_merge and not has_state and key_padding_mask is None and cu_seqlens is None:
        return cast(run_whole_rows(tokens, scale, masks), autocast_dtype(v)), None
    run = run_merged if may_merge and not is_dtensor(v) else run_spread  # indexing would gather it
    out, final = run(tokens, state, bool(output_final_state), scale, masks)
    return cast(out, autocast_dtype(v)), final


def mamba3_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    dt: Tensor,
    lam: Tensor,
    state: Mamba3State | tuple[Tensor, Tensor, Tensor],
    scale: float | None = 1.0,
    *,
    key_padding_mask: Tensor | None = None,
    slots: Integers | None = None,
    **serving: Unpack[Serving],
) -> Tensor:
    """:func:`mamba3` in place: it updates the fields of ``state``."""
    tokens = read_tokens(q, k, v, g, dt, lam, is_step=True)
    given = read_serving(serving, q)
    pool = read_pool(state, tokens, slots is not None, given.get("cu_seqlens"))
    out = step_spread(tokens, pool, as_float("scale", scale), key_padding_mask, slots, given)
    return cast(out, autocast_dtype(v))
