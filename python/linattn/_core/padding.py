"""Finds the tokens that a call ignores, and blanks them before arithmetic outside the kernels."""

import torch
from torch import Tensor

from linattn._core.checks import describe
from linattn._core.dtensors import replicated_like
from linattn._core.kinds import check_optional_tensors, check_tensors


def ignored_tokens(
    x: Tensor, key_padding_mask: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor | None:
    """Bool ``[B, T]`` for ``x`` of ``[B, T, ...]``: masked, or past the last packed sequence."""
    mask = key_padding_mask
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != x.shape[:2] or mask.device != x.device:
            raise ValueError(
                f"linattn: key_padding_mask must be a tensor of shape {list(x.shape[:2])} on "
                f"{x.device}, got {describe(mask)}"
            )
        if mask.dtype != torch.bool:
            raise TypeError(
                f"linattn: key_padding_mask (True = ignore) must be bool, got {mask.dtype}"
            )
    if cu_seqlens is None:
        return mask
    is_vector = isinstance(cu_seqlens, Tensor) and cu_seqlens.dim() == 1 and cu_seqlens.size(0) > 0
    if not is_vector or cu_seqlens.device != x.device:
        raise ValueError(
            f"linattn: cu_seqlens must be a tensor of shape [N + 1] on {x.device}, "
            f"got {describe(cu_seqlens)}"
        )
    return _with_tail(x, mask, cu_seqlens)


def _with_tail(x: Tensor, mask: Tensor | None, cu_seqlens: Tensor) -> Tensor:
    # The largest is the last, unless they are wrong. Then the tail must not hide a GPU's NaN.
    tail = _from_on(cu_seqlens.max(), x.size(1))
    if mask is None:
        return tail.expand(x.shape[:2])
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        mask, tail = replicated_like(mask, tail), replicated_like(tail, mask)
    return mask | tail


def _from_on(first: Tensor, length: int) -> Tensor:
    """Bool ``[length]``: True from the position ``first`` on."""
    positions = torch.arange(length, device=first.device)
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        positions = replicated_like(positions, first)
    return positions >= first


def skipped_tokens(
    x: Tensor, key_padding_mask: Tensor | None, slots: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor | None:
    """:func:`ignored_tokens` of a step, and those of the sequences whose slot is negative.

    The operator has checked the arguments. TorchScript compiles this too.
    """
    ignored = key_padding_mask
    if cu_seqlens is not None:
        ignored = _with_tail(x, key_padding_mask, cu_seqlens)
    if slots is None:
        return ignored
    if cu_seqlens is None:
        no_slot = (slots < 0).unsqueeze(1)
        no_slot = no_slot if x.size(1) == 1 else no_slot.expand(x.shape[:2])
    else:
        positions = torch.arange(x.size(1), device=x.device).unsqueeze(0)
        sequences = torch.searchsorted(cu_seqlens[1:].long().contiguous(), positions, right=True)
        no_slot = torch.nn.functional.pad(slots < 0, (0, 1))[sequences]  # the tail is sequence N
    return no_slot if ignored is None else no_slot | ignored


def zeroed(x: Tensor, ignored: Tensor | None) -> Tensor:
    """``x``, ``[B, T, ...]``, with zeros for the ignored tokens, whose gradient is then zero too.

    A tensor of another batch size or length is passed over, for the operator to report.
    """
    if ignored is None or x.shape[:2] != ignored.shape:
        return x
    return _blanked(x, ignored.view(*ignored.shape, *[1] * (x.dim() - 2)))


def _blanked(x: Tensor, where: Tensor) -> Tensor:
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        x, where = replicated_like(x, where), replicated_like(where, x)
    return x.masked_fill(where, 0)


def zero_ignored(
    query: Tensor, key: Tensor, key_padding_mask: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Keep what ignored tokens hold, NaN included, out of a feature map and its gradients.

    Tensors that do not fit are passed over, for the operator to report.
    """
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        check_tensors(query=query, key=key)
        check_optional_tensors(key_padding_mask=key_padding_mask, cu_seqlens=cu_seqlens)
    if query.dim() != 4 or key.dim() != 4:
        return query, key
    mask = key_padding_mask
    if mask is not None and mask.dtype == torch.bool and mask.dim() == 2:  # noqa: SIM102
        if mask.size(0) == key.size(0) and mask.size(1) == key.size(2):
            key = _blanked(key, mask[:, None, :, None].to(key.device))
    if cu_seqlens is not None and cu_seqlens.dim() == 1:  # noqa: SIM102
        if cu_seqlens.size(0) > 0 and query.size(2) == key.size(2):
            tail = _from_on(cu_seqlens[-1].to(key.device), key.size(2))[:, None]
            query, key = _blanked(query, tail), _blanked(key, tail)
    return query, key
