"""What is particular to ssd: its step size, its skip and gate, and the forms of its arguments."""

import math

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, assert_within, random_mask, short
from descriptions import SSD
from descriptions.arguments import without
from torch.nn.functional import silu

from linattn import models, reference

every_path = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=short)


@every_path
@pytest.mark.parametrize("absent", [("D",), ("z",), ("D", "z", "dt_bias")], ids="-".join)
def test_arguments_that_are_left_out(device, dtype, absent):
    inputs = SSD.draw(device, (1, 40), dtype, absent=absent, skip_per_channel=True)
    SSD.check(inputs)
    SSD.check_steps(SSD.cut(inputs, slice(2)))


@every_path
@pytest.mark.parametrize("softplus", [False, True])
def test_the_limits_stop_the_gradient_of_dt(device, dtype, softplus):
    inputs = SSD.draw(device, (1, 40), dtype, dt_softplus=softplus, dt_limit=(0.1, 0.6))
    inputs["dt_bias"] = torch.tensor([-0.5, 0.25, 0, -1], device=device)
    steps = inputs["dt"] + inputs["dt_bias"]
    steps = torch.nn.functional.softplus(steps) if softplus else steps
    limited = (steps < 0.1) | (steps > 0.6)
    assert 0 < limited.sum() < limited.numel()
    assert not SSD.check(inputs)["ddt"][limited].any()


@every_path
def test_weights_in_the_dtype_of_the_tokens(device, dtype):
    inputs = SSD.draw(device, (2, 40), dtype, skip_per_channel=True)
    SSD.check(inputs | {name: inputs[name].to(dtype) for name in ("A", "D", "dt_bias")})


@every_path
def test_b_and_c_may_have_other_groups(device, dtype):
    inputs = SSD.draw(device, (1, 40), dtype, heads=4, groups=2)
    SSD.check(inputs | {"C": inputs["C"][:, :, :1]})


@every_path
def test_extreme_steps_and_gates(device, dtype):
    """softplus and silu neither overflow nor cancel, and a long step forgets the state."""
    inputs = SSD.draw(device, (1, 40), dtype)
    inputs["dt"][:, 5::9], inputs["dt"][:, 7::9] = 200, -200
    inputs["z"][:, 3::5], inputs["z"][:, 4::5, 0] = -200, 100
    small = {name: inputs[name] / 100 for name in "BC"}  # for gradients that float16 holds
    SSD.check(inputs | small | {"A": inputs["A"] - 1, "x": inputs["x"] / 10})


@every_path
def test_an_infinite_rate_keeps_only_the_token_itself(device, dtype):
    inputs = SSD.draw(device, (1, 40), dtype)
    inputs["A"] = torch.full_like(inputs["A"], -math.inf)
    assert_within(SSD.call(inputs)[0], SSD.call(inputs, reference)[0], BOUNDS[dtype])
    assert all(x.isfinite().all() for x in SSD.evaluate(inputs).values())


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *[("D", shape) for shape in [(), (1,), (4, 1), (1, 8), (1, 1, 4, 8), (3, 9, 1, 1)]],
        *[("z", shape) for shape in [(), (8,), (3, 1, 4, 1)]],
        *[("dt_bias", shape) for shape in [(), (1,), (9, 1), (3, 9, 4)]],
    ],
    ids=str,
)
def test_d_z_and_the_bias_broadcast(device, name, shape):
    inputs = without(SSD.draw(device, (3, 9)), "state") | {name: torch.randn(shape, device=device)}
    leaves = [inputs[name].requires_grad_(), inputs["x"].requires_grad_()]
    mask = inputs["key_padding_mask"] = random_mask((3, 9), 0.3, device)
    D = inputs["D"][:, None] if inputs["D"].dim() == 1 else inputs["D"]
    bare = without(inputs, "D", "z", "dt_bias") | {"dt": inputs["dt"] + inputs["dt_bias"]}
    expected = (reference.ssd(**bare) + D * inputs["x"]) * silu(inputs["z"])
    expected = expected.masked_fill(mask[..., None, None], 0)
    out, upstream = models.ssd(**inputs), torch.randn_like(expected)
    assert_within(out, expected, BOUNDS[F32])
    grads = (torch.autograd.grad(y, leaves, upstream) for y in (out, expected))
    for actual, wanted in zip(*grads, strict=True):
        assert_within(actual, wanted, 1e-4)


def test_the_bias_may_be_a_float(device):
    inputs = SSD.draw(device, (1, 9))
    expected = SSD.call(inputs | {"dt_bias": torch.full((4,), -1.5, device=device)})
    assert all(map(torch.equal, SSD.call(inputs | {"dt_bias": -1.5}), expected))


def test_more_groups_of_c_than_heads_each_read_a_head(device):
    inputs = SSD.draw(device, (1, 9), absent=("D", "z"))
    C = torch.randn(1, 9, 12, 16, device=device)
    y, state = SSD.call(inputs | {"C": C})
    for i in range(3):
        expected = SSD.call(inputs | {"C": C[:, :, i::3]})
        assert all(map(torch.equal, (y[:, :, i::3], state), expected))
