"""The short convolution in plain PyTorch, for :mod:`linattn.reference`."""

from itertools import pairwise

import torch
from torch import Tensor

from linattn._core.dtypes import widen


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """See :func:`linattn.causal_conv1d`."""
    return causal_conv1d_with_state(
        x,
        weight,
        bias,
        activation=activation,
        key_padding_mask=key_padding_mask,
        cu_seqlens=cu_seqlens,
    )[0]


def causal_conv1d_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    activation: str | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """See :func:`linattn.causal_conv1d_with_state`."""
    (batch, length, channels), taps = x.shape, weight.size(1)
    rows = widen(x).flatten(0, 1)
    offsets = [b * length for b in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    state = rows.new_zeros(len(offsets) - 1, channels, taps - 1) if state is None else widen(state)
    out, finals = torch.zeros_like(rows), [state[:0]]
    for before, (begin, end) in zip(state, pairwise(offsets), strict=True):
        tokens = torch.arange(begin, end, device=x.device)
        if key_padding_mask is not None:
            tokens = tokens[~key_padding_mask.flatten()[begin:end]]
        inputs, count = torch.cat([before.T, rows[tokens]]), len(tokens)
        y = torch.stack([weight[:, j] * inputs[j : j + count] for j in range(taps)]).sum(0)
        y = y if bias is None else y + bias
        out = out.index_copy(0, tokens, y if activation is None else torch.nn.functional.silu(y))
        finals.append(inputs[count:].T[None])
    return out.view(x.shape).to(x.dtype), torch.cat(finals).to(x.dtype)
