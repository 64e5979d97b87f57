"""What RWKV-4 has beyond the other scans: a running exponent."""

import math

import pytest
import torch
from contract import BOUNDS, F32, F64, assert_within, single_and_half, thread_counts
from descriptions import RWKV4
from descriptions.arguments import without
from descriptions.base import ones_upstream
from descriptions.scans import SPLIT, rescaled


@single_and_half
@pytest.mark.parametrize("keys", ["high", "low", "falling", "rising", "spikes"])
def test_rwkv4_keys_of_a_thousand(device, dtype, keys):
    inputs = RWKV4.draw(device, (1, 400), dtype, channels=6) | {"state": None}
    t = torch.arange(400, device=device)[:, None]
    sign = {
        "high": t >= 0,
        "low": t < 0,
        "falling": t < 100,
        "rising": t > 100,
        "spikes": t % 97 == 9,
    }
    inputs["k"] += torch.where(sign[keys], 1000, -1000)
    inputs["w"] *= torch.logspace(-4, 2, 6, device=device)
    RWKV4.check(inputs, floor=1)


def test_rwkv4s_empty_state(device):
    inputs = RWKV4.draw(device, (2, 20), channels=4) | {"state": None}
    inputs["k"] -= 1000
    empty = RWKV4.call(RWKV4.on_tokens(lambda x: x[:, :0], inputs))[1]
    assert empty[..., 0].tolist() == [[0, 0, -math.inf]] * 2
    out, final = RWKV4.call(inputs)
    assert torch.equal(out[:, 0], inputs["v"][:, 0])
    for state in (empty, empty.clamp(min=-1e38)):
        results = RWKV4.check(inputs | {"state": state})
        assert torch.equal(results["out"], out)
        assert not results["dstate"].any()
        stepped = {"out": RWKV4.decode(inputs | {"state": state})}
        stepped["state"] = rescaled(state, final[:, 2:]).float()
        RWKV4.assert_agree(stepped, {"out": out, "state": final[:, :2]}, F32)


def test_an_rwkv4_key_of_minus_infinity_has_no_weight(device):
    inputs = without(RWKV4.draw(device, (1, 20), channels=4), "state")
    inputs["k"][:, [0, 7]] = -math.inf
    finite = inputs | {"k": inputs["k"].clamp(min=-1e4)}
    expected = RWKV4.check(finite, upstream=ones_upstream)
    out = RWKV4.call({key: x.requires_grad_() for key, x in inputs.items()})[0]
    assert torch.equal(out, expected["out"])
    for key, grad in zip(inputs, torch.autograd.grad(out.sum(), [*inputs.values()]), strict=True):
        assert_within(grad, expected["d" + key], BOUNDS[F32], key)


@thread_counts(5)
def test_the_gradient_of_rwkv4s_exponent_stops_at_the_key_that_set_it(device, threads, count):
    """In float64 the check compares the exponent too. The sequence is split."""
    inputs = RWKV4.draw(device, **SPLIT, dtype=F64)
    inputs["w"].fill_(-1e-4)
    inputs["k"][:, SPLIT["shape"][1] // 2] = 10
    threads(count)
    RWKV4.check(inputs)


def one_large_key(device, key, length, w):
    """A channel for each w, in which the first token has this key and all others about 0."""
    inputs = RWKV4.draw(device, (1, length), channels=len(w)) | {"state": None}
    inputs["k"][:, 0] = key
    return inputs | {"w": torch.tensor(w, device=device)}


@thread_counts(5, 1)
@pytest.mark.parametrize(
    ("key", "length", "w"),
    [
        pytest.param(
            2e4, 200_000, [-6e-4, -9e-4, -1e-3, -0.03], marks=pytest.mark.beyond_emulation
        ),
        (1e6, 9000, [-0.02, -0.03, -0.033, -0.09, -0.1]),
        (1e30, 100, [-1.0, -20.0, -100.0]),
    ],
)
def test_a_key_may_outweigh_any_number_of_later_ones(device, threads, count, key, length, w):
    """Each m + w is rounded the same way: up in some channels, and down in others."""
    inputs = one_large_key(device, key, length, w)
    v = inputs["v"].requires_grad_()
    threads(count)
    out, state = RWKV4.call(inputs)
    assert_within(out, v[:, :1].expand_as(out), BOUNDS[F32])
    assert_within(state[:, 0] / state[:, 1], v[:, 0], BOUNDS[F32])
    (dv,) = torch.autograd.grad(out[:, -1].sum() + 0 * state[:, :2].sum(), v)
    assert_within(dv, (torch.arange(length) == 0)[None, :, None].expand_as(v), BOUNDS[F32])


@thread_counts(5)
def test_a_large_key_gives_way_when_it_has_decayed(device, threads, count):
    inputs = one_large_key(device, 2.0**20, SPLIT["shape"][1], [-0.03, -0.07, -0.2])
    inputs["k"][:, 1:] += 2.0**20 - 200
    threads(count)
    RWKV4.check(inputs)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(("key", "w"), [(2.0**24, [-0.45, -0.55, -1.4]), (1e30, [-0.45, -100.0])])
def test_short_calls_keep_rwkv4s_state_in_range(device, tokens, key, w):
    """The state between them has only the rounded m."""
    inputs = one_large_key(device, key, 301, w)
    inputs["state"] = RWKV4.call(RWKV4.cut(inputs, slice(1)))[1]
    for t in range(1, 301, tokens):
        part = RWKV4.cut(inputs, slice(t, t + tokens))
        out, inputs["state"] = (
            (RWKV4.step(part), part["state"]) if tokens == 1 else RWKV4.call(part)
        )
    assert_within(out[:, -1], inputs["v"][:, 0], BOUNDS[F32])
    _, d, m = inputs["state"][0].double()
    if key < 2**28:
        assert_within(m - key + d.log(), 300 * inputs["w"].double(), 1e-6)
