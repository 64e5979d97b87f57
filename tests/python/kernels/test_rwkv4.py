"""What RWKV-4 has beyond the other scans: a running exponent. On every back end."""

import math

import pytest
import torch
from contract import (
    BOUNDS,
    F32,
    F64,
    assert_within,
    single_and_half,
    thread_counts,
)
from scan_contract import (
    SPLIT,
    assert_agree,
    call,
    check,
    decode,
    on_tokens,
    operands,
    rescaled,
    without,
)

import linattn


def test_the_rwkv4_reference_is_a_softmax_over_the_past():
    k, v, w, u = without(operands("rwkv4", (2, 9, 5), "cpu", F64), "state").values()
    age = (torch.arange(9)[:, None] - 1 - torch.arange(9))[..., None]
    scores = k[:, None] + torch.where(age == -1, u, age * w).masked_fill(age < -1, -math.inf)
    expected = (scores.softmax(2) * v[:, None]).sum(2)
    assert_within(linattn.reference.rwkv4(k, v, w, u)[0], expected, 1e-14)


@single_and_half
@pytest.mark.parametrize("keys", ["high", "low", "falling", "rising", "spikes"])
def test_rwkv4_keys_of_a_thousand(device, dtype, keys):
    inputs = operands("rwkv4", (1, 400, 6), device, dtype) | {"state": None}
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
    check("rwkv4", inputs, floor=1)


def test_rwkv4s_empty_state(device):
    inputs = operands("rwkv4", (2, 20, 4), device) | {"state": None}
    inputs["k"] -= 1000
    empty = call("rwkv4", on_tokens(lambda x: x[:, :0], inputs))[1]
    assert empty[..., 0].tolist() == [[0, 0, -math.inf]] * 2
    out, final = call("rwkv4", inputs)
    assert torch.equal(out[:, 0], inputs["v"][:, 0])
    for state in (empty, empty.clamp(min=-1e38)):
        results = check("rwkv4", inputs | {"state": state})
        assert torch.equal(results["out"], out)
        assert not results["dstate"].any()
        assert_agree(decode("rwkv4", inputs | {"state": state}), out)
        assert_agree(rescaled(state, final[:, 2:]).float(), final[:, :2])


def test_an_rwkv4_key_of_minus_infinity_has_no_weight(device):
    inputs = without(operands("rwkv4", (1, 20, 4), device), "state")
    inputs["k"][:, [0, 7]] = -math.inf
    finite = inputs | {"k": inputs["k"].clamp(min=-1e4)}
    expected = check("rwkv4", finite, ones=True)
    out = call("rwkv4", {key: x.requires_grad_() for key, x in inputs.items()})[0]
    assert torch.equal(out, expected["out"])
    for key, grad in zip(inputs, torch.autograd.grad(out.sum(), [*inputs.values()]), strict=True):
        assert_within(grad, expected["d" + key], BOUNDS[F32], key)


@thread_counts(5)
def test_the_gradient_of_rwkv4s_exponent_stops_at_the_key_that_set_it(device, threads, count):
    """In float64 the check compares the exponent too. The sequence is split."""
    inputs = operands("rwkv4", SPLIT, device, F64)
    inputs["w"].fill_(-1e-4)
    inputs["k"][:, SPLIT[1] // 2] = 10
    threads(count)
    check("rwkv4", inputs)
