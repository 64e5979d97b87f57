"""The named entry points of linattn.models, each with its model's own recurrence for one token."""

from functools import partial

import torch
from contract import F32, F64
from torch.nn.functional import normalize, silu, softplus

from linattn import models

B, T, H, K, V = 2, 37, 4, 8, 16
NAMES = ["retention", "gla", "rwkv6", "rwkv7", "delta", "kda", "product", "gdn2", "ssd"]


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


def rwkv7_step(s, r, k, v, w, a, b):
    s = (w.exp().diag_embed() + outer(b, a)) @ s + outer(k, v)
    return read(r, s), s


def delta_step(s, q, k, v, g, beta):
    q, k = (normalize(x, dim=-1).repeat_interleave(2, 1) for x in (q, k))
    erase = torch.eye(K) - beta[..., None, None] * outer(k, k)
    s = g.exp()[..., None, None] * erase @ s + beta[..., None, None] * outer(k, v)
    return read(q, s) / K**0.5, s


def kda_step(s, q, k, v, g, beta):
    return delta_step(g.exp()[..., None] * s, q, k, v, torch.zeros_like(beta), beta)


def product_step(s, q, k, v, g, beta):
    _, s = delta_step(s, q, k[:, 0], v[:, 0], g, beta[:, 0])
    return delta_step(s, q, k[:, 1], v[:, 1], torch.zeros_like(g), beta[:, 1])


def gdn2_step(s, q, k, v, g, b, w):
    q, k = (normalize(x, dim=-1).repeat_interleave(2, 1) for x in (q, k))
    s = (torch.eye(K) - outer(k, b * k)) @ (g.exp()[..., None] * s) + outer(k, w * v)
    return read(q, s) / K**0.5, s


def ssd_step(h, x, dt, b, c, z, a, d, dt_bias):
    dt = softplus(dt + dt_bias).clamp(0.1, 2.0)
    b, c = (y.repeat_interleave(2, 1) for y in (b, c))
    h = (dt * a).exp()[..., None, None] * h + outer(dt[..., None] * x, b)
    return (read(c, h.mT) + d[:, None] * x) * silu(z), h


def ssd(x, dt, b, c, z, a, d, dt_bias, initial_state=None, output_final_state=False, **options):
    result = models.ssd(
        x,
        dt,
        a,
        b,
        c,
        D=d,
        z=z,
        dt_bias=dt_bias,
        dt_softplus=True,
        dt_limit=(0.1, 2.0),
        initial_states=initial_state,
        return_final_states=output_final_state,
        **options,
    )
    return result if output_final_state else (result, None)


def delta(*tensors, **options):
    return models.gated_delta_rule(*tensors, use_qk_l2norm_in_kernel=True, **options)


def kda(*tensors, **options):
    return models.kda(*tensors, use_qk_l2norm_in_kernel=True, **options)


def two_writes(function, q, k, v, g, beta, *state, **options):
    """DeltaProduct on writes of shape [B, T, 2, ...]."""
    k, v, beta = (x.flatten(1, 2) for x in (k, v, beta))
    return function(q, k, v, g, beta, *state, 2, use_qk_l2norm_in_kernel=True, **options)


def draw(name, batch):
    """The entry point, its step, the inputs per token, the parameters and the state's shape."""

    def normal(*shape):
        return torch.randn(batch, T, *shape)

    def gate(*shape):
        return -0.3 * torch.rand(batch, T, *shape)

    qkv = [normal(H, K), normal(H, K), normal(H, V)]
    groups = [1e3 * normal(2, K), 1e3 * normal(2, K)]  # long, so that l2norm's eps is lost
    unit = normalize(normal(H, K), dim=-1) if name == "rwkv7" else None
    low_rank = [] if unit is None else [gate(H, K), -unit, unit * torch.rand_like(unit)]
    return {
        "retention": (models.retention, retention_step, qkv, [], (H, K, V)),
        "gla": (models.gla, gla_step, [*qkv, gate(H, K)], [], (H, K, V)),
        "rwkv6": (models.rwkv6, rwkv6_step, [*qkv, gate(H, K)], [torch.randn(H, K)], (H, K, V)),
        "rwkv7": (models.rwkv7, rwkv7_step, [*qkv, *low_rank], [], (H, K, V)),
        "delta": (delta, delta_step, [*groups, qkv[2], gate(H), -3 * gate(H)], [], (H, K, V)),
        "kda": (kda, kda_step, [*groups, qkv[2], gate(H, K), -3 * gate(H)], [], (H, K, V)),
        "product": (
            partial(two_writes, models.gated_delta_product),
            product_step,
            [groups[0], 1e3 * normal(2, 2, K), normal(2, H, V), gate(H), -3 * gate(2, H)],
            [],
            (H, K, V),
        ),
        "gdn2": (
            partial(models.gdn2, use_qk_l2norm_in_kernel=True),
            gdn2_step,
            [*groups, qkv[2], gate(H, K), -3 * gate(H, K), -3 * gate(H, V)],
            [],
            (H, K, V),
        ),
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


def on(device, dtype, tensors):
    return [x.to(device, dtype) for x in tensors]


def ssd_in_place(x, dt, b, c, z, a, d, dt_bias, state, **options):
    return models.ssd_step(
        x,
        dt,
        a,
        b,
        c,
        state,
        D=d,
        z=z,
        dt_bias=dt_bias,
        dt_softplus=True,
        dt_limit=(0.1, 2.0),
        **options,
    )


STEPS = {
    "retention": models.retention_step,
    "gla": models.gla_step,
    "rwkv6": models.rwkv6_step,
    "rwkv7": models.rwkv7_step,
    "delta": partial(models.gated_delta_rule_step, use_qk_l2norm_in_kernel=True),
    "kda": partial(models.kda_step, use_qk_l2norm_in_kernel=True),
    "product": partial(two_writes, models.gated_delta_product_step),
    "gdn2": partial(models.gdn2_step, use_qk_l2norm_in_kernel=True),
    "ssd": ssd_in_place,
}


def one_token(name, batch, rows, device="cpu"):
    """The call on sequences, the tokens, the parameters and a state."""
    call, _, per_token, parameters, shape = draw(name, batch)
    tokens = on(device, F32, [x[:, :1] for x in per_token])
    return call, tokens, on(device, F32, parameters), torch.randn(rows, *shape).to(device)
