"""Half-precision calls whose gates, states or gradients span far more than their dtype's digits."""

from typing import NamedTuple

import pytest
import torch
from contract import BF16, BOUNDS, F16, assert_within, gates, short, tokens
from descriptions import ATTENTION, RWKV7
from descriptions.arguments import attention_call, for_reference
from descriptions.base import random_upstream

import linattn

BARE = {"feature_map": "identity", "normalize": False}
both_halves = pytest.mark.parametrize("dtype", [BF16, F16], ids=short)
channel_rules = pytest.mark.parametrize("rule", ["channel", "delta+channel", "rwkv7"])


class Sizes(NamedTuple):
    state: float
    values: float
    writes: float  # beta, or else the keys
    scale: float
    state_gradient: float


# The state or its gradient is outside float16's range, and the results in float16 are inside it.
RANGES = {
    "huge-state": Sizes(state=1e6, values=1e3, writes=1, scale=1e-3, state_gradient=1e-4),
    "tiny-state": Sizes(state=1e-6, values=1e-6, writes=1, scale=1e3, state_gradient=1e2),
    "huge-gradient": Sizes(state=1e-3, values=1e-3, writes=1e-3, scale=10, state_gradient=1e6),
}


def draw(rule, device, length, dtype):
    """An operator, an unnormalised call with a state, and the names of its values and its decay."""
    if rule == "rwkv7":
        return RWKV7, RWKV7.draw(device, (1, length), dtype, strength=0.1), "v", "w"
    inputs = tokens((1, 2, length, 16), device, dtype)
    kv = torch.randn(1, 2, 16, 16).to(device)
    call = attention_call(inputs, ATTENTION.library.State(kv, kv[..., 0, :0]))
    return ATTENTION, call | BARE | gates(rule, inputs), "value", "log_decay"


def state_of(inputs):
    return getattr(inputs["state"], "kv", inputs["state"])


@pytest.mark.parametrize("rule", ["token", "channel", "delta+token", "delta+channel", "rwkv7"])
@pytest.mark.parametrize("sizes", RANGES.values(), ids=RANGES)
def test_float16_calls_have_float32s_range_inside(device, rule, sizes):
    op, inputs, value, _ = draw(rule, device, 100, F16)
    state_of(inputs).mul_(sizes.state)
    inputs[value] *= sizes.values
    inputs[next(name for name in ("beta", "key", "k") if name in inputs)] *= sizes.writes
    drawn = random_upstream(F16)

    def upstream(name, like):
        return drawn(name, like) * (1 if name == "out" else sizes.state_gradient)

    op.check(inputs | {"scale": sizes.scale}, upstream=upstream)


@pytest.mark.parametrize("rule", ["token", "delta+token"])
def test_huge_later_float16_values_change_no_earlier_bit(device, rule):
    """A GPU scales float16 operands, and the later tokens of a chunk must not set that scale."""
    _, inputs, _, _ = draw(rule, device, 80, F16)
    inputs["value"] *= 1e-4
    state_of(inputs).mul_(1e-4)
    before = ATTENTION.call(inputs)[0]
    for first in (70, 40, 9):
        inputs["value"][:, :, first:] = 6e4
        assert torch.equal(ATTENTION.call(inputs)[0][:, :, :first], before[:, :, :first])


@pytest.mark.parametrize("rule", ["token", "delta+token"])
def test_a_huge_row_of_a_float16_calls_state_leaves_the_others_their_digits(device, rule):
    """No query or key reads that row, so the results are far smaller than it."""
    op, inputs, _, _ = draw(rule, device, 80, F16)
    state_of(inputs)[:, :, 0] *= 1e6
    inputs["query"][..., 0] = inputs["key"][..., 0] = 0
    exact = op.call(for_reference(inputs), op.reference)[0]
    assert_within(op.call(inputs)[0], exact, BOUNDS[F16])


@both_halves
@channel_rules
def test_weak_and_very_strong_channels_side_by_side(device, rule, dtype):
    op, inputs, _, decay = draw(rule, device, 100, dtype)
    strengths = torch.tensor([1e-3, 300, 1, 60, 1e-3, 1e4, 10, 1e-3] * 2, device=device)
    inputs[decay] *= strengths
    loss = op.random_loss(inputs)
    actual = op.check(inputs, **loss)
    exact = op.evaluate(for_reference(inputs), library=op.reference, **loss)
    for channel in (0, 3):  # neither kind may hide behind the other's norm
        got, wanted = (x["d" + decay][..., channel] for x in (actual, exact))
        assert_within(got, wanted, BOUNDS[dtype], f"channel {channel}")


@both_halves
@channel_rules
@pytest.mark.parametrize("later", [-30.0, -torch.inf])
def test_later_gates_that_turn_strong_change_no_earlier_bit(device, rule, dtype, later):
    op, inputs, _, decay = draw(rule, device, 48, dtype)
    before = op.call(inputs)[0]
    for first in (37, 24, 17, 5):
        op.at(inputs[decay], slice(first, None))[..., ::3] = later
        out = op.call(inputs)[0]
        assert torch.equal(op.at(out, slice(first)), op.at(before, slice(first)))
        assert not torch.equal(op.at(out, first), op.at(before, first))


@pytest.mark.parametrize("rule", ["token", "delta+token"])
def test_a_constant_decays_gradient_has_the_error_of_the_terms_that_it_sums(device, rule):
    """Where the tokens' gradients cancel, the bound holds against their size and not their sum."""
    inputs = tokens((1, 16, 100, 16), device, BF16)
    call = attention_call(inputs, is_causal=True) | BARE | gates(rule, inputs)
    constant = call["log_decay"][0, :, 0]
    loss = ATTENTION.random_loss(call)
    actual = ATTENTION.evaluate(call | {"log_decay": constant}, **loss)["dlog_decay"]
    per_token = for_reference(call | {"log_decay": constant[None, :, None].repeat(1, 1, 100)})
    terms = ATTENTION.evaluate(per_token, library=ATTENTION.reference, **loss)["dlog_decay"][0]
    for head, own in enumerate(terms):
        assert_within(actual[head], own.sum(), BOUNDS[BF16], norm=own.abs().sum())


@pytest.mark.parametrize("channels", [(), (16,)], ids=["token", "channel"])
def test_float16_keeps_its_bound_while_one_key_reflects_the_state(device, channels):
    """At β = 2 nothing corrects a rounding error that is the same in every chunk."""
    query, value = torch.randn(2, 1, 2, 2048, 16).half()
    key = torch.randn(1, 2, 1, 16).half().expand_as(query)
    log_decay, beta = torch.full((1, 2, 2048, *channels), -1e-3), torch.full((1, 2, 2048), 2.0)

    def attend(library, *to):
        q, k, v, g, b = (x.to(*to) for x in (query, key, value, log_decay.half(), beta))
        options = {"feature_map": "l2norm", "normalize": False, "log_decay": g, "beta": b}
        return library.linear_attention(q, k, v, is_causal=True, **options)[:, :, -256:]

    assert_within(attend(linattn, device), attend(linattn.reference, torch.float64), BOUNDS[F16])
