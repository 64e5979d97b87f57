"""RWKV-6 in plain PyTorch, one token at a time."""

from torch import Tensor

from linattn.reference._scans import common_state_dtype, scan_tokens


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
) -> tuple[Tensor, Tensor | None]:
    """See :func:`linattn.models.rwkv6`."""
    key_dim, (state_heads, value_dim) = k.size(3), v.shape[2:]
    factor = key_dim**-0.5 if scale is None else scale
    v = v.expand(-1, -1, max(r.size(2), state_heads), -1)  # to the output's shape

    def step(s: Tensor, v: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
        r, k, w = (x.view(-1, key_dim, 1) for x in token)
        write = k * v.view(-1, 1, value_dim)
        out = r.mT @ (s + u.to(s.dtype)[..., None] * write)
        return factor * out.flatten(), w.exp() * s + write[:state_heads]

    empty = v.new_zeros(state_heads, key_dim, value_dim, dtype=common_state_dtype(r, k, v))
    tokens = [x.flatten(2).contiguous() for x in (v, r, k, w)]
    out, state = scan_tokens(step, tokens, empty, initial_state, key_padding_mask, cu_seqlens)
    return out.view(v.shape), state if output_final_state else None
