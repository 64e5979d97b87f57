"""Mamba-3 with one write for each token.

With a = lam·dt and e = (1 - lam)·dt, token t is written with the weight a[t], and again with the
next token's e before that token's decay. So it is written once with their sum, and reads itself
with a[t] alone. A sequence's last token has no next one, which makes the final state S.
"""

from typing import Any

import torch
from torch import Tensor

from linattn._core.dtypes import widen
from linattn._core.heads import per_value_head, repeat_each
from linattn._core.padding import zeroed
from linattn._ops.mamba3_states import Mamba3State
from linattn.models._attend import Result, attend
from linattn.models._mamba3.arguments import Tokens
from linattn.models._mamba3.delay import delay
from linattn.models._writes import for_each_write, in_writes

MAX_RANK = 16  # of weighted_attention


def run_whole_rows(tokens: Tokens, scale: float | None, masks: dict[str, Any]) -> Tensor:
    """The output of a call without states, a mask or packing, in which tokens are adjacent."""
    own = tokens.lam * tokens.dt
    again = torch.cat([tokens.dt - own, torch.zeros_like(own[:, :1])], 1)[:, 1:]
    return _attend(tokens, own, again, None, False, scale, masks)[0]


def run_merged(
    tokens: Tokens,
    state: Mamba3State | None,
    returns_state: bool,
    scale: float | None,
    masks: dict[str, Any],
) -> tuple[Tensor, Mamba3State | None]:
    """The output, and the final state or None, for at least one token."""
    sequences = tokens.count_sequences(masks["cu_seqlens"])
    previous, last = _link_tokens(tokens.g, sequences, masks)
    dt, lam = (zeroed(x, previous == 0) for x in (tokens.dt, tokens.lam))
    own = lam * dt
    first, again = _hand_back(dt - own, previous, sequences)
    kv = None if state is None else _written_again(state, first)
    out, kv = _attend(tokens, own, again, kv, returns_state, scale, masks)
    if kv is None:
        return out, None
    key, value = (None, None) if state is None else state[1:]
    return out, Mamba3State(kv, _last(tokens.k, last, key), _last(tokens.v, last, value))


def _link_tokens(g: Tensor, sequences: int, masks: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The place before each token, ``[B, T]``, and each sequence's last token, ``[N]``.

    Place 0 comes before the ignored tokens. Then there is a place for each sequence's initial
    state, and then one for each token. The last token counts through all rows, and is negative in
    a sequence without one.
    """
    count = g.size(0) * g.size(1)
    places = torch.arange(1, 1 + sequences + count, dtype=torch.float64, device=g.device)
    links = delay(places[sequences:].view(*g.shape[:2], 1), places[:sequences, None], masks)
    previous, last = (x[..., 0].nan_to_num().long() for x in links)  # a GPU's wrong offsets are NaN
    return previous, last - (1 + sequences)


def _hand_back(weights: Tensor, previous: Tensor, sequences: int) -> tuple[Tensor, Tensor]:
    """Moves each token's weights to the place before it. Returns those of the initial states,
    ``[N, H]``, and those of the tokens."""
    rows = weights.flatten(0, 1)
    places = rows.new_zeros(1 + sequences + rows.size(0), rows.size(1))
    places = places.scatter(0, previous.view(-1, 1).expand(rows.shape), rows)
    _, states, tokens = places.split_with_sizes((1, sequences, rows.size(0)))
    return states, tokens.view(weights.shape)


def _written_again(state: Mamba3State, weight: Tensor) -> Tensor:
    """S with the second write of the token that the state holds."""
    kv, key, value = state
    if key.dim() == 3:
        key, value = key[:, None], value[:, None]
    key = per_value_head(key, value) * weight[:, None, :, None]
    for k, v in zip(key.unbind(1), value.unbind(1), strict=True):  # autocast would round a matmul
        kv = kv.addcmul(k[..., None], v[:, :, None])
    return kv


def _last(x: Tensor, last: Tensor, earlier: Tensor | None) -> Tensor:
    """Each sequence's last token, or what its initial state holds."""
    index = last.clamp(min=0)
    found = widen(x[index // x.size(1), index % x.size(1)])
    is_empty = (last < 0).view(-1, *[1] * (found.dim() - 1))
    return found.masked_fill(is_empty, 0) if earlier is None else earlier.where(is_empty, found)


def _attend(
    tokens: Tokens,
    own: Tensor,
    again: Tensor,
    kv: Tensor | None,
    returns_state: bool,
    scale: float | None,
    masks: dict[str, Any],
) -> Result:
    """The MIMO form has R positions for each token, and the decay at the first. Zeros fill R up to
    a power of two."""
    weight, rank = own + again, 1 << (tokens.rank() - 1).bit_length()
    if not tokens.is_mimo():
        options = {"weight": weight, "own_weight": own, **masks}
        return attend(*tokens[:4], kv, returns_state, scale=scale, **options)
    q, k, v = (_filled(x, rank).flatten(1, 2) for x in tokens[:3])
    out, kv = attend(
        q,
        k,
        v,
        _filled(tokens.g[:, :, None], rank).flatten(1, 2),
        kv,
        returns_state,
        scale=scale,
        key_padding_mask=for_each_write(masks["key_padding_mask"], rank),
        cu_seqlens=in_writes(masks["cu_seqlens"], rank),
        weight=repeat_each(weight, rank, 1),
        own_weight=repeat_each(own, rank, 1),
        rank=rank,
    )
    out = torch.unflatten(out, 1, (tokens.g.size(1), rank))
    return out if rank == tokens.rank() else out[:, :, : tokens.rank()].contiguous(), kv


def _filled(x: Tensor, rank: int) -> Tensor:
    """x, ``[B, T, R, ...]``, with zeros up to this R."""
    if x.size(2) == rank:
        return x
    return torch.cat([x, *[torch.zeros_like(x[:, :, :1])] * (rank - x.size(2))], 2)
