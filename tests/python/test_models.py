"""Each named entry point against its model's own recurrence, token by token."""

from itertools import pairwise

import pytest
import torch
from contract import BF16, BOUNDS, F64, assert_within, short
from torch.nn.functional import normalize, silu, softplus

from linattn import models

B, T, H, K, V = 2, 37, 4, 8, 16


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def read(q, s):
    return (q[..., None] * s).sum(-2)


def retention_step(s, q, k, v):
    s = (1 - 2 ** (-5 - torch.arange(H, dtype=F64)))[:, None, None] * s + outer(k, v)
    return read(q, s) / K**0.5, s


def gla_step(s, q, k, v, g):
    s = g.exp()[..., None] * s + outer(k, v)
    return read(q, s) / K**0.5, s


def rwkv6_step(s, r, k, v, w, u):
    return read(r, s + outer(u * k, v)), w.exp()[..., None] * s + outer(k, v)


def delta_step(s, q, k, v, g, beta):
    q, k = (normalize(x, dim=-1).repeat_interleave(2, 1) for x in (q, k))
    erase = torch.eye(K) - beta[..., None, None] * outer(k, k)
    s = g.exp()[..., None, None] * erase @ s + beta[..., None, None] * outer(k, v)
    return read(q, s) / K**0.5, s


def ssd_step(h, x, dt, b, c, z, a, d, dt_bias):
    dt = softplus(dt + dt_bias).clamp(0.1, 2.0)
    b, c = (y.repeat_interleave(2, 1) for y in (b, c))
    h = (dt * a).exp()[..., None, None] * h + outer(dt[..., None] * x, b)
    return (read(c, h.mT) + d[:, None] * x) * silu(z), h


def ssd(x, dt, b, c, z, a, d, dt_bias, initial_state, output_final_state, cu_seqlens):
    result = models.ssd(
        x, dt, a, b, c, D=d, z=z, dt_bias=dt_bias, dt_softplus=True, dt_limit=(0.1, 2.0),
        initial_states=initial_state, return_final_states=output_final_state, cu_seqlens=cu_seqlens,
    )  # fmt: skip
    return result if output_final_state else (result, None)


def delta(*tensors, **options):
    return models.gated_delta_rule(*tensors, use_qk_l2norm_in_kernel=True, **options)


def draw(name, batch):
    """The entry point, its step, the inputs per token, the parameters and the state's shape."""

    def normal(*shape):
        return torch.randn(batch, T, *shape)

    def gate(*shape):
        return -0.3 * torch.rand(batch, T, *shape)

    qkv = [normal(H, K), normal(H, K), normal(H, V)]
    groups = [1e3 * normal(2, K), 1e3 * normal(2, K)]  # long, so that l2norm's eps is lost
    return {
        "retention": (models.retention, retention_step, qkv, [], (H, K, V)),
        "gla": (models.gla, gla_step, [*qkv, gate(H, K)], [], (H, K, V)),
        "rwkv6": (models.rwkv6, rwkv6_step, [*qkv, gate(H, K)], [torch.randn(H, K)], (H, K, V)),
        "delta": (delta, delta_step, [*groups, qkv[2], gate(H), -3 * gate(H)], [], (H, K, V)),
        "ssd": (
            ssd,
            ssd_step,
            [qkv[2], normal(H), normal(2, K), normal(2, K), normal(H, V)],
            [-torch.rand(H), torch.randn(H), torch.randn(H)],
            (H, V, K),
        ),
    }[name]


def loop(step, per_token, parameters, state):
    outs = []
    for token in zip(*(x.unbind(1) for x in per_token), strict=True):
        out, state = step(state, *token, *parameters)
        outs.append(out)
    return outs, state


@pytest.mark.parametrize("name", ["retention", "gla", "rwkv6", "delta", "ssd"])
@pytest.mark.parametrize("dtype", [F64, BF16], ids=short)
@pytest.mark.parametrize("offsets", [None, [0, 20, 20, 21, T]], ids=["dense", "packed"])
@pytest.mark.parametrize("has_state", [False, True], ids=["stateless", "state"])
def test_a_model_matches_its_recurrence(device, name, dtype, offsets, has_state):
    call, step, per_token, parameters, shape = draw(name, 1 if offsets else B)
    start = has_state * torch.randn(len(offsets) - 1 if offsets else B, *shape)
    exact = [x.to(dtype).double().requires_grad_() for x in (*per_token, *parameters, start)]
    leaves = [x.detach().to(device, dtype).requires_grad_() for x in exact]

    out, state = call(
        *leaves[:-1],
        initial_state=leaves[-1] if has_state else None,
        output_final_state=has_state,
        cu_seqlens=offsets and torch.tensor(offsets, device=device),
    )
    tokens, parameters, start = exact[: len(per_token)], exact[len(per_token) : -1], exact[-1]
    runs = [
        loop(step, [x[:, a:b] for x in tokens], parameters, start[n : n + 1] if offsets else start)
        for n, (a, b) in enumerate(pairwise(offsets or [0, T]))
    ]
    expected = [
        torch.stack([x for outs, _ in runs for x in outs], 1),
        torch.cat([s for _, s in runs]),
    ]
    assert out.dtype == dtype
    assert (state is not None) == has_state
    count = 1 + has_state
    upstream = [torch.randn_like(x).to(dtype).double() for x in expected]

    def with_grads(results, inputs):
        loss = sum((x.cpu() * y).sum() for x, y in zip(results[:count], upstream, strict=False))
        return *results[:count], *torch.autograd.grad(loss, inputs if has_state else inputs[:-1])

    pairs = zip(with_grads([out, state], leaves), with_grads(expected, exact), strict=True)
    for i, (actual, wanted) in enumerate(pairs):
        assert_within(actual, wanted, BOUNDS[dtype] * (2 if dtype == BF16 else 1), f"result {i}")


@pytest.mark.parametrize("name", ["retention", "gla", "rwkv6", "delta", "ssd"])
@pytest.mark.parametrize("offsets", [[0, 20], [0, 20, 30]], ids=["tail", "next"])
def test_nan_after_a_packed_sequence_stays_out_of_it(name, offsets):
    call, _, per_token, parameters, _ = draw(name, 1)

    def results(tokens, offsets):
        leaves = [x.double().requires_grad_() for x in (*tokens, *parameters)]
        options = {"initial_state": None, "output_final_state": False, "cu_seqlens": offsets}
        out, _ = call(*leaves, **options)
        return out, *torch.autograd.grad(out.sum(), leaves)

    alone = results([x[:, :20] for x in per_token], None)
    for x in per_token:
        x[:, 20:] = torch.nan
    packed = results(per_token, torch.tensor(offsets))
    for x, expected in zip(packed, alone, strict=True):
        if x.dim() > 2:
            assert_within(x[:, :20], expected, 1e-10)
            assert not x[:, offsets[-1] :].any()
        elif len(offsets) == 2:  # a parameter, which all sequences share
            assert_within(x, expected, 1e-10)


def test_wrong_layouts_are_named():
    x = torch.zeros(B, T, H, K)
    with pytest.raises(ValueError, match=r"g must be \[B, T, heads, D\], got \[2, 37, 4\]"):
        models.gla(x, x, x, x[..., 0])
    with pytest.raises(ValueError, match=r"u must have shape \[4, 8\], got \[8\]"):
        models.rwkv6(x, x, x, x, x[0, 0, 0])
    with pytest.raises(ValueError, match="dt and A must have shapes"):
        models.ssd(x, x[..., 0], torch.zeros(K), x, x)
