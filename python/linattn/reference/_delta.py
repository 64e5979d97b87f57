"""Gated DeltaNet and KDA in plain PyTorch, one token at a time."""

from torch import Tensor
from torch.nn.functional import softplus

from linattn.reference._scans import common_state_dtype, scan_tokens


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """See :func:`linattn.models.gated_delta_rule`. With g of ``[B, T, H, K]`` it is KDA."""
    key_dim, (heads, value_dim) = k.size(3), v.shape[2:]
    out_heads = max(q.size(2), heads)
    factor = key_dim**-0.5 if scale is None else scale

    def features(x: Tensor, wanted: int) -> Tensor:
        x = x.view(-1, key_dim)
        if use_qk_l2norm_in_kernel:
            x = x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(wanted // x.size(0), 0).view(heads, -1, key_dim)

    def log_decay(a: Tensor) -> Tensor:
        x = a if dt_bias is None else a + dt_bias.view_as(a)
        rate = 1 if A_log is None else A_log.to(a).view(heads, 1, 1).exp()
        if lower_bound is None:
            return -rate * softplus(x, threshold=40)
        return lower_bound * (rate * x).sigmoid()

    def step(s: Tensor, _: Tensor, *token: Tensor) -> tuple[Tensor, Tensor]:
        q, k = features(token[0], out_heads), features(token[1], heads)
        v, g, beta = (x.view(heads, -1, 1) for x in token[2:])
        if use_beta_sigmoid_in_kernel:
            beta = (2 if allow_neg_eigval else 1) * beta.sigmoid()
        s = (log_decay(g) if use_gate_in_kernel else g).exp() * s
        s = s + beta * k.mT * (v.mT - k @ s)
        return factor * (q @ s).flatten(), s

    g = v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    like_out = v.new_zeros(*v.shape[:2], out_heads, value_dim)
    empty = v.new_zeros(heads, key_dim, value_dim, dtype=common_state_dtype(q, k, v))
    tokens = [x.flatten(2).contiguous() for x in (like_out, q, k, v, g, beta)]
    out, state = scan_tokens(step, tokens, empty, initial_state, key_padding_mask, cu_seqlens)
    return out.view(like_out.shape), state if output_final_state else None
