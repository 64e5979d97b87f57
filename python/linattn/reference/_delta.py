"""The delta rules in plain PyTorch, one token at a time."""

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
    return gated_delta_product(
        q,
        k,
        v,
        g,
        beta,
        1,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        key_padding_mask=key_padding_mask,
        cu_seqlens=cu_seqlens,
    )


def gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    num_householder: int,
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
    """See :func:`linattn.models.gated_delta_product`."""
    key_dim, (heads, value_dim) = k.size(3), v.shape[2:]
    out_heads = max(q.size(2), heads)
    factor = key_dim**-0.5 if scale is None else scale

    def step(s: Tensor, _: Tensor, q: Tensor, g: Tensor, *writes: Tensor) -> tuple[Tensor, Tensor]:
        g = g.view(heads, -1, 1)
        s = (_log_decay(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g).exp() * s
        for k, v, beta in zip(*(x.chunk(num_householder) for x in writes), strict=True):
            k = _features(k, heads, key_dim, use_qk_l2norm_in_kernel)[:, None]
            if use_beta_sigmoid_in_kernel:
                beta = (2 if allow_neg_eigval else 1) * beta.sigmoid()
            s = s + beta.view(heads, 1, 1) * k.mT * (v.view(heads, 1, -1) - k @ s)
        q = _features(q, out_heads, key_dim, use_qk_l2norm_in_kernel).view(heads, -1, key_dim)
        return factor * (q @ s).flatten(), s

    g = v.new_zeros(*q.shape[:2], heads) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    like_out = v.new_zeros(*q.shape[:2], out_heads, value_dim)
    empty = v.new_zeros(heads, key_dim, value_dim, dtype=common_state_dtype(q, k, v))
    writes = [x.unflatten(1, (q.size(1), num_householder)) for x in (k, v, beta)]
    tokens = [x.flatten(2).contiguous() for x in (like_out, q, g, *writes)]
    out, state = scan_tokens(step, tokens, empty, initial_state, key_padding_mask, cu_seqlens)
    return out.view(like_out.shape), state if output_final_state else None


def gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    key_padding_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """See :func:`linattn.models.gdn2`."""
    key_dim, (heads, value_dim) = k.size(3), v.shape[2:]
    factor = key_dim**-0.5 if scale is None else scale

    def step(
        s: Tensor, v: Tensor, w: Tensor, b: Tensor, g: Tensor, *qk: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k = (_features(x, heads, key_dim, use_qk_l2norm_in_kernel)[:, None] for x in qk)
        g = g.view(heads, -1, 1)
        s = (_log_decay(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g).exp() * s
        s = s + k.mT * ((w * v).view(heads, 1, -1) - (b.view_as(k) * k) @ s)
        return factor * (q @ s).flatten(), s

    empty = v.new_zeros(heads, key_dim, value_dim, dtype=common_state_dtype(q, k, v))
    tokens = [x.flatten(2).contiguous() for x in (v, w, b, g, q, k)]
    out, state = scan_tokens(step, tokens, empty, initial_state, key_padding_mask, cu_seqlens)
    return out.view(v.shape), state if output_final_state else None


def _features(x: Tensor, heads: int, key_dim: int, l2norm: bool) -> Tensor:
    """A token's queries or keys as ``[heads, K]``, with the shared heads repeated."""
    x = x.view(-1, key_dim)
    if l2norm:
        x = x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt()
    return x.repeat_interleave(heads // x.size(0), 0)


def _log_decay(
    a: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    """The log decay for a token's raw projection, ``[H, K or 1, 1]``."""
    x = a if dt_bias is None else a + dt_bias.view_as(a)
    rate = 1 if A_log is None else A_log.to(a).view(-1, 1, 1).exp()
    if lower_bound is None:
        return -rate * softplus(x, threshold=40)
    return lower_bound * (rate * x).sigmoid()
