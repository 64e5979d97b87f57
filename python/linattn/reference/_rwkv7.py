"""RWKV-7 in plain PyTorch, one token at a time."""

from torch import Tensor

from linattn.reference._scans import common_state_dtype, scan_tokens


def rwkv7(
    r: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """See :func:`linattn.models.rwkv7`."""
    heads, key_dim = k.shape[2:]
    factor = key_dim**-0.5 if scale is None else scale

    def step(s: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
        v, r, k, w, a, b = (x.view(heads, 1, -1) for x in token)
        s = w.mT.exp() * s + b.mT * (a @ s) + k.mT * v
        return factor * (r @ s).flatten(), s

    empty = v.new_zeros(heads, key_dim, v.size(3), dtype=common_state_dtype(r, k, v, a, b))
    tokens = [x.flatten(2).contiguous() for x in (v, r, k, w, a, b)]
    out, state = scan_tokens(step, tokens, empty, initial_state, key_padding_mask, cu_seqlens)
    return out.view(v.shape), state if output_final_state else None
