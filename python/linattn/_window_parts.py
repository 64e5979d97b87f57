"""The steps of windowed attention, in the part of Python that TorchScript compiles.

A token's rank is the number of unmasked tokens up to and including it. A query of rank c has the
keys of ranks c - window + 1 to c in its window, and an unmasked one evicts rank c - window from it
into the linear state. So every mask and every state comes down to gathering keys by rank.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from linattn._state import widen
from linattn._window_state import WindowState


class History(NamedTuple):
    """The state's window and then the new tokens, in the state's dtype. Ignored rows are zero."""

    key: Tensor  # [B, Hk, L, K], where L is the state's window plus T
    value: Tensor  # [B, H, L, V]
    ignored: Tensor  # [B, L]


class PartialSums(NamedTuple):
    """Attention over some of the keys, before the division. The sums are in units of exp(shift)."""

    numerator: Tensor  # [B, heads, T, V], the sum of weight·value
    denominator: Tensor  # [B, heads, T, 1], the sum of the weights
    shift: Tensor  # broadcasts to the denominator


def check(
    query: Tensor, key: Tensor, value: Tensor, state: WindowState | None, window: int, fused: str,
    eps: float, key_padding_mask: Tensor | None,
) -> None:  # fmt: skip
    meta = torch.device("meta")
    torch.ops.linattn.linear_attention(
        query.detach().to(meta), key.detach().to(meta), value.detach().to(meta), True, fused, True,
        eps, None, None if key_padding_mask is None else key_padding_mask.to(meta),
    )  # fmt: skip
    if window < 0:
        raise ValueError(f"linattn: window must not be negative, got {window}")
    for name, x in [("key", key), ("value", value)]:
        if x.device != query.device:
            raise ValueError(
                f"linattn: {name} must be on query's device, {query.device}, got {x.device}"
            )
    if state is not None:
        _check_shape("state.key", state.key, [key.size(0), key.size(1), window, key.size(3)])
        _check_shape(
            "state.value", state.value, [key.size(0), value.size(1), window, value.size(3)]
        )
        _check_shape("state.length", state.length, [key.size(0)])
        if state.value.dtype == torch.float64 and value.dtype != torch.float64:
            raise TypeError("linattn: state must be float32 for these inputs, got float64")


def _check_shape(name: str, x: Tensor, expected: list[int]) -> None:
    if list(x.shape) != expected:
        raise ValueError(f"linattn: {name} must have shape {expected}, got {list(x.shape)}")


def extend(
    state: WindowState | None, key: Tensor, value: Tensor, key_padding_mask: Tensor | None
) -> History:
    key, value = widen(key), widen(value)
    if key_padding_mask is None:
        ignored = torch.zeros(key.size(0), key.size(2), dtype=torch.bool, device=key.device)
    else:
        ignored = key_padding_mask
        key = key.masked_fill(ignored[:, None, :, None], 0.0)
        value = value.masked_fill(ignored[:, None, :, None], 0.0)
    if state is None:
        return History(key, value, ignored)
    unfilled = torch.arange(state.key.size(2), 0, -1, device=key.device) > state.length[:, None]
    return History(
        torch.cat([state.key, key], 2),
        torch.cat([state.value, value], 2),
        torch.cat([unfilled, ignored], 1),
    )


def _by_rank(x: Tensor, ignored: Tensor, ranks: Tensor, heads: int) -> Tensor:
    """``[B, heads, n, D]``: the rows of ``x`` with the ``[B, n]`` ranks; zeros where none has."""
    batch, x_heads, length, _ = x.shape
    # Unmasked tokens come first, and the row of zeros that is appended below comes last.
    positions = pad(ignored.to(torch.int8), (0, 1), value=1.0).sort(stable=True, dim=1)[1]
    exists = (ranks >= 1) & (ranks <= (~ignored).sum(1, keepdim=True))
    rows = positions.gather(1, torch.where(exists, ranks - 1, length))
    sources = torch.arange(batch * heads, device=x.device) // (heads // x_heads)
    # Unlike indexing, embedding sums its gradient in a fixed order.
    return embedding(
        sources.view(batch, heads, 1) * (length + 1) + rows[:, None],
        pad(x, (0, 0, 0, 1)).flatten(0, 2),
    )


def _softmax_part(
    query: Tensor, history: History, ranks: Tensor, window: int, softmax_scale: float
) -> PartialSums:
    """Softmax weights, for blocks of queries against the keys in any of their windows."""
    length, heads = query.size(2), max(query.size(1), history.value.size(1))
    block = 1 if length == 1 else max(16, min(window, 64))
    blocks = (length + block - 1) // block
    query = pad(query * softmax_scale, (0, 0, 0, blocks * block - length))
    if query.size(1) < heads:
        query = query.repeat_interleave(heads // query.size(1), 1)
    query_ranks = pad(ranks, (0, blocks * block - length)).unflatten(1, (blocks, block))
    span = window + block - 1
    key_ranks = query_ranks[:, :, :1] + torch.arange(1 - window, block, device=query.device)
    key = _by_rank(history.key, history.ignored, key_ranks.flatten(1), heads)
    value = _by_rank(history.value, history.ignored, key_ranks.flatten(1), heads)

    newest, oldest = query_ranks[..., None], (query_ranks[..., None] - window + 1).clamp(min=1)
    unseen = (key_ranks[:, :, None] > newest) | (key_ranks[:, :, None] < oldest)
    scores = query.unflatten(2, (blocks, block)) @ key.unflatten(2, (blocks, span)).mT
    scores = scores.masked_fill_(unseen[:, None], -math.inf)
    shift = scores.detach().amax(-1, keepdim=True)
    weights = scores.sub_(shift.nan_to_num(neginf=0.0)).exp_()
    return PartialSums(
        (weights @ value.unflatten(2, (blocks, span))).flatten(2, 3)[:, :, :length],
        weights.sum(-1, keepdim=True).flatten(2, 3)[:, :, :length],
        shift.flatten(2, 3)[:, :, :length],
    )


def _merge(softmax: PartialSums, linear: PartialSums) -> Tensor:
    """The output. Both parts are first divided by the larger one's size, so neither overflows."""
    linear_shift = torch.where(linear.denominator == 0, -math.inf, linear.shift)
    common_shift = (
        torch.maximum(softmax.shift, linear_shift + linear.denominator.abs().log())
        .detach()
        .nan_to_num(neginf=0.0)
    )
    softmax_factor = (softmax.shift - common_shift).exp()
    linear_factor = (linear_shift - common_shift).exp()
    denominator = softmax.denominator * softmax_factor + linear.denominator * linear_factor
    denominator = denominator.masked_fill(denominator == 0, 1.0)  # an empty row gives 0
    softmax_out = softmax.numerator * (softmax_factor / denominator)
    return softmax_out + linear.numerator * (linear_factor / denominator)


def attend(
    query: Tensor, history: History, query_features: Tensor, key_features: Tensor, fused: str,
    state: WindowState | None, window: int, softmax_scale: float | None, log_weight: Tensor,
    eps: float,
) -> tuple[Tensor, WindowState]:  # fmt: skip
    """``key_features`` are those of the history. With autocast off."""
    heads = max(query.size(1), history.value.size(1))
    if log_weight.dim() != 1 or log_weight.size(0) not in [heads, history.value.size(1), 1]:
        raise ValueError(
            f"linattn: linear_log_weight must have shape [{heads}], got {list(log_weight.shape)}"
        )
    ignored, from_state = history.ignored, history.ignored.size(1) - query.size(2)
    ranks = (~ignored).cumsum(1)[:, from_state:]

    evicts_none = ignored[:, from_state:] | (ranks <= window)
    evicted_key = _by_rank(widen(key_features), ignored, ranks - window, key_features.size(1))
    evicted_value = _by_rank(history.value, ignored, ranks - window, history.value.size(1))
    kv: Tensor | None = None
    z: Tensor | None = None
    no_z: Tensor | None = None
    if state is not None:
        kv, z, no_z = state.kv, state.z[..., None], state.z[..., :0]
    # The denominator is needed on its own, so z is run as the state of a value of 1.
    query_features = widen(query_features)
    numerator, new_kv, _ = torch.ops.linattn.linear_attention_with_state(
        query_features, evicted_key, evicted_value, kv, no_z, fused, False, 0.0, 1.0, evicts_none
    )
    denominator, new_z, _ = torch.ops.linattn.linear_attention_with_state(
        query_features,
        evicted_key,
        torch.ones_like(evicted_value[..., :1]),
        z,
        no_z,
        fused,
        False,
        0.0,
        1.0,
        evicts_none,
    )
    log_weight = log_weight.to(numerator).repeat_interleave(heads // log_weight.size(0))
    linear = PartialSums(numerator, denominator, log_weight[:, None, None])

    if window == 0:  # eps takes the window's place
        softmax = PartialSums(
            linear.shift.new_zeros(()),
            linear.shift.new_ones(()),
            linear.shift.new_full((), eps).log(),
        )
    else:
        scale = query.size(3) ** -0.5 if softmax_scale is None else softmax_scale
        softmax = _softmax_part(widen(query), history, ranks, window, scale)

    total = (~ignored).sum(1)
    last = total[:, None] + torch.arange(1 - window, 1, device=query.device)
    key = _by_rank(history.key, ignored, last, history.key.size(1))
    value = _by_rank(history.value, ignored, last, history.value.size(1))
    return _merge(softmax, linear).to(query.dtype), WindowState(
        new_kv, new_z.squeeze(3), key, value, total.clamp(max=window)
    )


def stateless_window(window: int, key: Tensor) -> int:
    """A window beyond the length changes nothing but the cost. Short ones stay, so that a compiled
    graph serves every length."""
    return min(window, max(key.size(2), 1)) if window > 256 and key.dim() == 4 else window
