"""Inputs for each recurrence of linattn.compat.fla, and its result by fla-core's plain references.

A reference takes the tokens, the constants, `state` and `scale`, and returns the output and the
final state.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from fla_source import plain
from torch.nn.functional import logsigmoid, normalize, softplus

H, K, V = 2, 8, 12


class Case(NamedTuple):
    functions: list[str]
    tokens: dict[str, str]  # each argument's kind in DRAW
    reference: Callable
    options: dict = {}  # noqa: RUF012
    constants: dict = {}  # noqa: RUF012  (each parameter's shape)
    heads: int = H  # of the values
    extra_state: Callable | None = None  # draws the state's second part for N sequences


def draw(kind, batch, length, heads):
    def noise(*shape):
        return torch.randn(batch, length, *shape)

    return {
        "key": lambda: noise(H, K),
        "unit": lambda: normalize(noise(H, K), dim=-1),
        "short": lambda: 0.5 * normalize(noise(H, K), dim=-1),
        "positive": lambda: noise(H, K).exp(),
        "value": lambda: noise(heads, V),
        "raw": lambda: noise(heads),
        "raw channels": lambda: noise(heads, K),
        "decay": lambda: logsigmoid(noise(heads) + 2),
        "key decay": lambda: logsigmoid(noise(H) + 2),
        "decays": lambda: logsigmoid(noise(heads, K) + 2),
        "gate": lambda: noise(heads).sigmoid(),
        "key gate": lambda: noise(H).sigmoid(),
        "gates": lambda: noise(heads, K).sigmoid(),
        "value gates": lambda: noise(heads, V).sigmoid(),
    }[kind]()


def with_state(path, name, *tokens, state, **options):
    return plain(path, name)(*tokens, initial_state=state, output_final_state=True, **options)


def heads_first(path, name, *tokens, state, constants=(), **options):
    tokens = [x.transpose(1, 2) for x in tokens]
    out, final = with_state(path, name, *tokens, *constants, state=state, **options)
    return out.transpose(1, 2), final


def rescaled(q, scale):
    """For the references that always scale by K^-0.5."""
    return q if scale is None else q * scale * K**0.5


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def shared(v, *tokens):
    return [x.repeat_interleave(v.size(2) // x.size(2), 2) for x in tokens]


def gate(g, A_log, dt_bias, lower_bound=None):
    """gate.py's plain functions stand beside Triton kernels, so they cannot be loaded alone."""
    rate, x = A_log.exp()[:, None], g + dt_bias.view(g.shape[-2:])
    return -rate * softplus(x) if lower_bound is None else lower_bound * (rate * x).sigmoid()


def linear(q, k, v, state, scale, normalize):
    options = {"state": state, "scale": scale, "normalize": normalize}
    return with_state("linear_attn/naive.py", "naive_recurrent_linear_attn", q, k, v, **options)


def gla(q, k, v, g, state, scale):
    return with_state(
        "gla/naive.py", "naive_recurrent_gla", rescaled(q, scale), k, v, g, state=state
    )


def simple_gla(q, k, v, state, scale, g=0, g_gamma=0):
    g = torch.zeros(v.shape[:3]) + g + g_gamma
    name = "naive_recurrent_simple_gla"
    return with_state("simple_gla/naive.py", name, q, k, v, g, state=state, scale=scale)


def lightnet(q, k, v, state, scale):
    """fla-core has no reference of its gate."""
    memory, z = state or (None, torch.full_like(k[:, :1], -1e4))
    sums = [z]
    for token in k.split(1, 1):
        sums.append(sums[-1].logaddexp(token))
    z = torch.cat(sums, 1)
    out, memory = gla(q, (k - z[:, 1:]).exp(), v, -z.diff(dim=1), memory, scale)
    return out, (memory, sums[-1])


def delta(q, k, v, beta, state, scale):
    tokens = (rescaled(q, scale), k, v, beta)
    return heads_first("delta_rule/naive.py", "delta_rule_recurrence", *tokens, state=state)


def gated_delta(q, k, v, g, beta, **options):
    name = "naive_recurrent_gated_delta_rule"
    return with_state("gated_delta_rule/naive.py", name, *shared(v, q, k), v, beta, g, **options)


def kda(q, k, v, g, beta, **options):
    return with_state("kda/naive.py", "naive_recurrent_kda", q, k, v, g, beta, **options)


def comba(q, k, v, p, g, beta, **options):
    tokens = (*shared(v, q, k), v, *shared(v, p), beta, g)
    return with_state("comba/naive.py", "naive_recurrent_comba", *tokens, **options)


def gdn2(q, k, v, g, b, w, **options):
    return with_state(
        "gdn2/naive.py", "naive_recurrent_gdn2", *shared(v, q, k), v, g, b, w, **options
    )


def dplr(q, k, v, a, b, gk, state, scale):
    tokens = (rescaled(q, scale), k, v, a, b, gk)
    path = "generalized_delta_rule/dplr/naive.py"
    return heads_first(path, "dplr_recurrence", *tokens, state=state)


def iplr(q, k, v, a, b, state, scale):
    tokens = (rescaled(q, scale), k, v, a, b)
    path = "generalized_delta_rule/iplr/naive.py"
    return heads_first(path, "iplr_recurrence", *tokens, state=state)


def rwkv6(r, k, v, w, u, **options):
    path = "rwkv6/recurrent_naive.py"
    return heads_first(path, "naive_recurrent_rwkv6", r, k, v, w, constants=[u], **options)


def preconditioned(rule, state, **arguments):
    memory, moments = state or (None, None)
    out, *final = with_state(
        f"{rule}/naive.py",
        f"naive_recurrent_{rule}",
        state=memory,
        initial_A_state=moments,
        **arguments,
    )
    return out, tuple(final)


def forms(name, *others):
    return [f"{form}_{name}" for form in ("chunk", "fused_recurrent", *others)]


QKV = {"q": "key", "k": "key", "v": "value"}
UNIT = QKV | {"k": "unit"}
RKV = {"r": "key", "k": "key", "v": "value", "w": "decays"}
LOW_RANK = {"a": "short", "b": "short"}
ATK = QKV | {"beta": "gate", "g_atk": "key decay", "beta_atk": "key gate"}
L2 = {"use_qk_l2norm_in_kernel": True}
GATE = L2 | {"use_gate_in_kernel": True}
RAW = GATE | {"use_beta_sigmoid_in_kernel": True}
GATES = {"A_log": (2 * H,), "dt_bias": (2 * H * K,)}
RETENTION = (1 - 2 ** (-5.0 - torch.arange(H))).log()

CASES = {
    "linear": Case(
        forms("linear_attn", "fused_chunk"),
        QKV,
        lambda **x: linear(**x, normalize=False),
        {"normalize": False},
    ),
    "normalized": Case(
        forms("linear_attn", "fused_chunk"),
        QKV | {"q": "positive", "k": "positive"},
        lambda **x: linear(**x, normalize=True),
        {"normalize": True},
        extra_state=lambda n: torch.rand(n, 1, H, K),
    ),
    "gla": Case(["chunk_gla"], QKV | {"g": "decays"}, gla),
    "gk": Case(["fused_recurrent_gla"], QKV | {"gk": "decays"}, lambda gk, **x: gla(g=gk, **x)),
    "no gk": Case(["fused_recurrent_gla"], QKV, simple_gla),
    "simple": Case(forms("simple_gla", "fused_chunk"), QKV | {"g": "decay"}, simple_gla),
    "g_gamma": Case(
        forms("simple_gla", "fused_chunk"), QKV, simple_gla, constants={"g_gamma": (H,)}
    ),
    "both": Case(
        ["fused_recurrent_simple_gla"],
        QKV | {"g": "decay"},
        simple_gla,
        constants={"g_gamma": (H,)},
    ),
    "retention": Case(
        forms("retention", "fused_chunk"), QKV, lambda **x: simple_gla(**x, g_gamma=RETENTION)
    ),
    "lightning": Case(
        forms("lightning_attn"),
        QKV,
        lambda **x: simple_gla(**x, g_gamma=torch.tensor([0, -1.0])),
        {"layer_idx": 3, "num_layers": 4},
    ),
    "lightnet": Case(
        forms("lightnet"), QKV, lightnet, extra_state=lambda n: torch.randn(n, 1, H, K)
    ),
    "delta": Case(forms("delta_rule", "fused_chunk"), UNIT | {"beta": "gate"}, delta),
    "delta l2": Case(
        forms("delta_rule"),
        QKV,
        lambda q, k, v, **x: delta(unit(q), unit(k), v, torch.ones(v.shape[:3]), **x),
        L2 | {"beta": None},
    ),
    "gdn": Case(
        forms("gated_delta_rule") + forms("gdn"), UNIT | {"g": "decay", "beta": "gate"}, gated_delta
    ),
    "gdn raw": Case(
        forms("gated_delta_rule"),
        QKV | {"g": "raw", "beta": "raw"},
        lambda q, k, g, beta, A_log, dt_bias, **x: gated_delta(
            unit(q),
            unit(k),
            g=gate(g[..., None], A_log, dt_bias)[..., 0],
            beta=2 * beta.sigmoid(),
            **x,
        ),
        RAW | {"allow_neg_eigval": True},
        GATES | {"dt_bias": (2 * H,)},
        2 * H,
    ),
    "gdn gk": Case(
        ["fused_recurrent_gated_delta_rule"],
        UNIT | {"g": "decay", "gk": "decays", "beta": "gate"},
        lambda g, gk, **x: kda(g=gk + g[..., None], **x),
    ),
    "kda": Case(forms("kda"), UNIT | {"g": "decays", "beta": "gate"}, kda),
    "kda raw": Case(
        forms("kda"),
        QKV | {"g": "raw channels", "beta": "raw"},
        lambda q, k, g, beta, A_log, dt_bias, **x: kda(
            unit(q), unit(k), g=gate(g, A_log, dt_bias), beta=beta.sigmoid(), **x
        ),
        RAW,
        GATES,
        2 * H,
    ),
    "kda bounded": Case(
        forms("kda"),
        QKV | {"g": "raw channels", "beta": "raw"},
        lambda q, k, g, beta, A_log, dt_bias, **x: kda(
            unit(q), unit(k), g=gate(g, A_log, dt_bias, -2), beta=2 * beta.sigmoid(), **x
        ),
        RAW | {"lower_bound": -2.0, "allow_neg_eigval": True},
        GATES,
        2 * H,
    ),
    "comba": Case(
        forms("comba"),
        QKV | {"p": "key", "g": "decay", "beta": "gate"},
        lambda q, k, p, **x: comba(unit(q), unit(k), p=unit(p), **x),
        L2,
        heads=2 * H,
    ),
    "comba bare": Case(
        forms("comba"),
        UNIT | {"g": "decay"},
        lambda k, g, **x: comba(k=k, p=k, g=g, beta=torch.ones_like(g), **x),
        {"p": None},
    ),
    "gdn2": Case(forms("gdn2"), UNIT | {"g": "decays", "b": "gates", "w": "value gates"}, gdn2),
    "gdn2 raw": Case(
        forms("gdn2"),
        QKV | {"g": "raw channels", "b": "gates", "w": "value gates"},
        lambda q, k, g, A_log, dt_bias, **x: gdn2(
            unit(q), unit(k), g=gate(g, A_log, dt_bias, -2), **x
        ),
        GATE | {"lower_bound": -2.0},
        GATES,
        2 * H,
    ),
    "precond gdn": Case(
        forms("precond_gated_delta_rule"),
        ATK | {"g": "decay"},
        lambda **x: preconditioned("precond_gated_delta_rule", **x, x=2.0, eps=1e-2),
        {"x": 2.0, "eps": 1e-2},
        {"log_atk_scale": (H,)},
        2 * H,
        lambda n: torch.rand(n, H, K),
    ),
    "precond kda": Case(
        forms("precond_kda"),
        ATK | {"g": "raw channels"},
        lambda q, k, g, A_log, dt_bias, **x: preconditioned(
            "precond_kda", q=unit(q), k=unit(k), g=gate(g, A_log, dt_bias, -2), **x
        ),
        GATE | {"lower_bound": -2.0},
        {"A_log": (H,), "dt_bias": (H * K,)},
        extra_state=lambda n: torch.rand(n, H, K),
    ),
    "rwkv6": Case(forms("rwkv6"), RKV, rwkv6, constants={"u": (H, K)}),
    "rwkv7": Case(forms("rwkv7"), RKV | LOW_RANK, lambda r, w, **x: dplr(r, gk=w, **x)),
    "rwkv7 kk": Case(
        ["fused_mul_recurrent_rwkv7"],
        RKV | {"kk": "unit", "a": "gates"},
        lambda r, w, kk, a, **x: dplr(r, gk=w, a=-kk, b=kk * a, **x),
    ),
    "dplr": Case(forms("dplr_delta_rule"), QKV | LOW_RANK | {"gk": "decays"}, dplr),
    "iplr": Case(forms("iplr_delta_rule"), QKV | LOW_RANK, iplr),
}
