"""Calls on the CPU, each beside the plainer call that does most of its work."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

import linattn
from harness.bench import Bench
from harness.problem import FORWARD, PASSES, Problem
from harness.tables import Ratio, Rows, Table, grid, milliseconds
from linattn import feature_maps, models, reference
from linattn.compat import fla
from operators._rules import ELU, TOKEN, random_tokens

Pair = tuple[Problem, Problem]  # the call, which is checked, and the plainer one


def gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    return models.gla(q, k, v, g)[0]


def gla_inputs(length: int) -> list[Tensor]:
    shape = (1, length, 32, 64)
    return [*random_tokens(shape), -0.6 * torch.rand(shape)]


def rwkv6(length: int) -> Pair:
    inputs = gla_inputs(length)
    ours = Problem(
        lambda *x: models.rwkv6(*x)[0],
        lambda *x: reference.rwkv6(*x)[0],
        [*inputs, torch.randn(32, 64)],
        given=lambda x: x[..., -1:, :],  # the last head
    )
    return ours, Problem(gla, gla, inputs)


def lightnet(length: int) -> Pair:
    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        z = k.logcumsumexp(1)
        return gla(q, (k - z).exp(), v, -z.diff(dim=1, prepend=z[:, :1]))

    inputs = gla_inputs(length)
    ours = Problem(lambda *x: fla.chunk_lightnet(*x)[0], plain, inputs[:3])
    return ours, Problem(gla, gla, inputs)


def ssd(state_size: int, length: int) -> Pair:
    """Mamba-2 130M's heads. The bare operator is given the log decay, and has no skip."""

    def call(function: Callable[..., Any], *inputs: Tensor) -> Tensor:
        return function(*inputs[:5], D=inputs[5], dt_bias=inputs[6], dt_softplus=True)

    x, dt = torch.randn(1, length, 24, 64), torch.randn(1, length, 24)
    B, C = torch.randn(2, 1, length, 1, state_size)
    A, D, bias = -torch.rand(24), torch.randn(24), torch.randn(24) - 3
    ours = Problem(
        partial(call, models.ssd), partial(call, reference.ssd), [x, dt, A, B, C, D, bias]
    )
    bare = TOKEN.problem([y.transpose(1, 2) for y in (C, B, x, softplus(dt + bias) * A)])
    bare.like_output = 2
    return ours, bare


def with_features(make: Callable[[], torch.nn.Module], length: int) -> Pair:
    phi, inputs = make().requires_grad_(False), random_tokens((1, 16, length, 64))
    call = partial(linattn.linear_attention, is_causal=True)
    plain = partial(reference.linear_attention, is_causal=True, eps=0.0)
    ours = Problem(
        partial(call, feature_map=phi), partial(plain, feature_map=deepcopy(phi).double()), inputs
    )
    on_features = partial(call, feature_map="identity")
    features = [phi(inputs[0]), phi(inputs[1]), inputs[2]]
    return ours, Problem(on_features, on_features, features, like_output=2)


def odd_heads(size: int, padded: int, length: int) -> Pair:
    ours, other = (ELU.problem(random_tokens((1, 32, length, x))) for x in (size, padded))
    return ours, other


class Contest(NamedTuple):
    pair: Callable[[int], Pair]
    most_time: float | None = None  # our goal for the forward pass


CONTESTS = {
    ("`rwkv6`", "`gla`"): Contest(rwkv6, 1.2),
    ("`ssd`, state size 128", "its bare operator"): Contest(partial(ssd, 128), 1.25),
    ("`ssd`, state size 16", "its bare operator"): Contest(partial(ssd, 16), 1.25),
    ("`chunk_lightnet`", "`gla`"): Contest(lightnet),
    **{
        (f"`{phi.__name__}`", "its features"): Contest(partial(with_features, partial(phi, *sizes)))
        for phi, sizes in (
            (feature_maps.Taylor, (64,)),
            (feature_maps.RandomFeatures, (64, 128)),
            (feature_maps.Learned, (16, 64, 128)),
        )
    },
    ("heads of 8", "heads of 16"): Contest(partial(odd_heads, 8, 16)),
    ("heads of 40", "heads of 48"): Contest(partial(odd_heads, 40, 48)),
}


def against_plainer(bench: Bench, call: str, against: str, pass_name: str) -> Rows:
    contest = CONTESTS[call, against]
    ours, plainer = contest.pair(bench.size(512, 20))
    with torch.set_grad_enabled(pass_name != FORWARD):
        contenders = {call: ours.contender(pass_name, bound=1e-4)}
        mine, other = bench.time(contenders | {against: plainer.yardstick(pass_name)}).values()
    yield {
        "call": call,
        "against": against,
        "pass": pass_name,
        "its time": milliseconds(mine),
        "the other": milliseconds(other),
        "time": Ratio(mine / other, at_most=contest.most_time if pass_name == FORWARD else None),
    }


TABLES = [
    Table(
        "calls",
        "cpu",
        "Calls beside plainer ones, on 512 tokens, ms",
        against_plainer,
        [(*names, pass_name) for names, pass_name in grid(CONTESTS, PASSES)],
    )
]
