"""Linear attention in plain PyTorch: in blocks of tokens, or with gates one by one."""

from itertools import pairwise

import torch
from torch import Tensor

from linattn._core.dtypes import state_dtype
from linattn._ops.features import FeatureMap, is_exponential
from linattn._ops.states import State
from linattn.reference._heads import apply_feature_map, repeat_heads

_BLOCK = 64  # tokens whose scores are held at once; 1 would be the plain recurrence


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool = False,
    feature_map: FeatureMap = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
) -> Tensor:
    """See :func:`linattn.linear_attention`."""
    options = (feature_map, normalize, eps, scale, key_padding_mask, cu_seqlens, log_decay, beta)
    return _attend(query, key, value, None, is_causal, *options)[0]


def linear_attention_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: tuple[Tensor, Tensor] | None = None,
    *,
    feature_map: FeatureMap = "elu",
    normalize: bool = True,
    eps: float = 1e-6,
    scale: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
) -> tuple[Tensor, State]:
    """See :func:`linattn.linear_attention_with_state`."""
    options = (feature_map, normalize, eps, scale, key_padding_mask, cu_seqlens, log_decay, beta)
    return _attend(query, key, value, state, True, *options)


def _sequence(q: Tensor, k: Tensor, v: Tensor, s: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Return qᵀS for each token, and the last S."""
    if not causal:
        s = s + k.mT @ v
        return q @ repeat_heads(s, q.size(1)), s
    outs = []
    for qs, ks, vs in zip(*(x.split(_BLOCK, 2) for x in (q, k, v)), strict=True):
        before, keys, values = (repeat_heads(x, q.size(1)) for x in (s, ks, vs))
        outs.append(qs @ before + (qs @ keys.mT).tril() @ values)
        s = s + ks.mT @ vs
    return torch.cat(outs, 2), s


def _recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, s: Tensor
) -> tuple[Tensor, Tensor]:
    """:func:`_sequence` with gates, token by token."""
    outs = [q[:, :, :0] @ repeat_heads(s, q.size(1))]
    betas = [None] * q.size(2) if beta is None else beta.unsqueeze(3).unbind(2)
    rows = (x.unsqueeze(3).unbind(2) for x in (q, k, v))
    decays = g.exp().unsqueeze(4).unbind(2)
    for query, key, value, decay, rate in zip(*rows, decays, betas, strict=True):
        s = decay * s
        s = s + key.mT * (value if rate is None else rate * (value - key @ s))
        outs.append(query @ repeat_heads(s, q.size(1)))
    return torch.cat(outs, 2), s


def _per_token(gates: Tensor, like: Tensor, ignored: Tensor) -> Tensor:
    """``[B, H, T, 1 or K]``, with zeros for ignored tokens."""
    gates = gates[None, :, None] if gates.dim() == 1 else gates
    gates = gates[..., None] if gates.dim() == 3 else gates
    return gates.to(like.dtype).expand(*like.shape[:3], -1).masked_fill(ignored, 0)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: tuple[Tensor, Tensor] | None,
    causal: bool,
    feature_map: FeatureMap,
    normalize: bool,
    eps: float,
    scale: float | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    log_decay: Tensor | None,
    beta: Tensor | None,
) -> tuple[Tensor, State]:
    out_dtype, dtype = query.dtype, state_dtype(query.dtype)
    batch, heads, length, value_dim = value.shape
    offsets = None if cu_seqlens is None else cu_seqlens.tolist()
    ignored = key.new_zeros(batch, length, dtype=torch.bool) if mask is None else mask
    if offsets is not None:
        tail = torch.arange(length, device=key.device) >= offsets[-1]
        ignored, query = ignored | tail, query.masked_fill(tail[:, None], 0)
    ignored = ignored[:, None, :, None]

    q = repeat_heads(apply_feature_map(query, feature_map), max(heads, query.size(1)))
    k = apply_feature_map(key.masked_fill(ignored, 0), feature_map)
    k = repeat_heads(k, heads).masked_fill(ignored, 0)
    v = value.to(dtype).masked_fill(ignored, 0)
    if is_exponential(feature_map) and normalize and eps in (0.0, 1e-6):
        q, eps = q / q.detach().amax(-1, keepdim=True), 0.0  # positive features need no eps
    q = q * (scale if scale is not None else 1 if normalize else q.size(3) ** -0.5)
    if state is None:
        rows = batch if offsets is None else len(offsets) - 1
        size = (rows, heads, k.size(3), value_dim)
        state = State.zeros(*size, normalize=normalize, dtype=dtype, device=k.device)

    # z is the column of S that a value of 1 would write.
    s, z = state
    if normalize:
        s, v = torch.cat([s, z[..., None]], 3), torch.nn.functional.pad(v, (0, 1), value=1)
    gated = log_decay is not None or beta is not None
    g = _per_token(k.new_zeros(heads) if log_decay is None else log_decay, k, ignored)
    rates = None if beta is None else _per_token(beta, k, ignored)

    def run(tokens: slice, s: Tensor) -> tuple[Tensor, Tensor]:
        qs, ks, vs, gs = (x[:, :, tokens] for x in (q, k, v, g))
        if not gated:
            return _sequence(qs, ks, vs, s, causal)
        return _recurrence(qs, ks, vs, gs, None if rates is None else rates[:, :, tokens], s)

    if offsets is None:
        out, s = run(slice(None), s)
    else:
        runs = [run(slice(a, b), s[n : n + 1]) for n, (a, b) in enumerate(pairwise(offsets))]
        rest = q[:, :, offsets[-1] :] @ q.new_zeros(q.size(3), v.size(3))
        out = torch.cat([*(x for x, _ in runs), rest], 2)
        s = torch.cat([s[:0], *(x for _, x in runs)])
    if normalize:
        denominator = out[..., -1:] + eps
        zero = denominator == 0
        out = (out[..., :-1] / denominator.masked_fill(zero, 1)).masked_fill(zero, 0)
        s, z = s[..., :-1], s[..., -1]
    return out.to(out_dtype), State(s, z)
