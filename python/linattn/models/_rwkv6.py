"""RWKV-6, whose tokens read the state before they write to it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from linattn._core.checks import check_layout, check_operand
from linattn._core.dtypes import widen
from linattn._core.indices import are_out_of_order
from linattn._core.padding import ignored_tokens, skipped_tokens, zeroed
from linattn.models._rwkv6_reads import Result, attend, attend_step


def rwkv6(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Result:
    """RWKV-6: ``out = scale·rᵀ(S + diag(u)·kvᵀ)``, and then ``S ← diag(exp w)·S + kvᵀ``.

    Args:
        r, k: ``[B, T, H, K]``.
        v: ``[B, T, H, V]``.
        w: the log decay, ``[B, T, H, K]``: ``-exp`` of what the layer computes.
        u: the bonus of a token's own key, ``[H, K]``.
        scale: the model itself has none, so it is 1 by default.

    :mod:`linattn.models` describes the other arguments.

    Returns:
        The output, ``[B, T, H, V]``, and the ``[N, H, K, V]`` state or None.
    """
    _check(r, k, v, w, u, is_step=False)
    scale = r.size(3) ** -0.5 if scale is None else scale
    ignored = ignored_tokens(r, key_padding_mask, cu_seqlens)
    r, k, v = (zeroed(x, ignored) for x in (r, k, v))

    # The operator reads after a token's write, and RWKV before it. So r[t + 1] is the query of
    # token t, even if that token is masked, and the outputs are shifted back. The first token of a
    # sequence reads the initial state instead. Empty sequences point at a spare last row.
    batch, length = r.shape[:2]
    spare = batch * length
    offsets = cu_seqlens
    if offsets is None:  # a batch without tokens or a state may be of any size
        sequences = 0 if length == 0 and initial_state is None else batch
        offsets = torch.arange(sequences + 1, device=r.device) * length
    # The clamp keeps bad offsets in bounds until the operator reports them.
    firsts = torch.where(offsets[1:] > offsets[:-1], offsets[:-1], spare).long().clamp(0, spare)
    rows = pad(r.flatten(0, 1), (0, 0, 0, 0, 0, 1))
    shifted, state = attend(
        rows.index_fill(0, firsts, 0)[1:].view(r.shape),
        k,
        v,
        w,
        initial_state,
        output_final_state,
        scale=scale,
        key_padding_mask=key_padding_mask,
        cu_seqlens=cu_seqlens,
        masked_queries_read=True,
    )
    first_out = shifted.new_zeros(firsts.size(0), *shifted.shape[2:])
    if initial_state is not None:
        first_out = (scale * (widen(rows[firsts, :, :, None]) * initial_state).sum(2)).to(shifted)
    if cu_seqlens is not None:  # on a GPU wrong offsets give NaN, also for the first tokens
        is_wrong = are_out_of_order(cu_seqlens, length) | (cu_seqlens[0] != 0)
        first_out = first_out.masked_fill(is_wrong, torch.nan)
    out = pad(shifted.flatten(0, 1), (0, 0, 0, 0, 1, 0)).index_copy(0, firsts, first_out)[:-1]
    out = out.view(shifted.shape) + _bonus(r, k, v, u, scale)
    return zeroed(out, ignored).to(shifted.dtype), state


def rwkv6_step(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    state: Tensor,
    scale: float | None = 1.0,
    *,
    key_padding_mask: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """:func:`rwkv6` for T = 1. It updates ``state``, ``[N, H, K, V]``, in place."""
    _check(r, k, v, w, u, is_step=True)
    scale = r.size(3) ** -0.5 if scale is None else scale
    # A step in which every token is masked reads the state as it is before the write.
    before = attend_step(
        r,
        k,
        v,
        w,
        state,
        scale=scale,
        key_padding_mask=r.new_ones(r.shape[:2], dtype=torch.bool),
        slots=slots,
        masked_queries_read=True,
    )
    out = before + _bonus(r, k, v, u, scale)
    attend_step(
        r,
        k,
        v,
        w,
        state,
        scale=scale,
        key_padding_mask=key_padding_mask,
        slots=slots,
        masked_queries_read=True,
    )
    return zeroed(out, skipped_tokens(key_padding_mask, slots)).to(before.dtype)


def _bonus(r: Tensor, k: Tensor, v: Tensor, u: Tensor, scale: float) -> Tensor:
    """What a token reads of its own value. r·u·k may not fit in float16."""
    return scale * (widen(r) * u * k).sum(3, keepdim=True) * v


def _check(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, *, is_step: bool) -> None:
    check_layout(r=r, k=k, v=v, w=w)
    check_operand("u", u, r, is_step=is_step)
    if u.shape != r.shape[2:]:
        raise ValueError(f"linattn: u must have shape {list(r.shape[2:])}, got {list(u.shape)}")
    if any(x.size(2) not in (1, max(r.size(2), v.size(2))) for x in (r, k, v)):
        raise ValueError(
            "linattn: r, k and v must have the same number of heads, or one, "
            f"got {r.size(2)}, {k.size(2)} and {v.size(2)}"
        )
