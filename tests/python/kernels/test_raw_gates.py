"""The delta rule's raw gates, and what the named recurrences do with an ignored token's query."""

import math

import pytest
import torch
from contract import BF16, BOUNDS, F32, assert_equal, assert_within, random_mask, short
from descriptions import DELTA
from descriptions.arguments import without

from linattn import models, reference

every_path = pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
every_decay = pytest.mark.parametrize("per_channel", [False, True], ids=["token", "channel"])


@every_path
@every_decay
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_extreme_projections(device, dtype, per_channel, lower_bound):
    """softplus and sigmoid neither overflow nor cancel, and a large gate forgets the state."""
    inputs = DELTA.draw(device, (1, 40), dtype, per_channel=per_channel, lower_bound=lower_bound)
    inputs["g"][:, 5::9], inputs["g"][:, 7::9] = 300, -300
    inputs["beta"][:, 3::5], inputs["beta"][:, 4::5] = -200, 200
    DELTA.check(inputs)
    DELTA.check_steps(DELTA.cut(inputs, slice(3, 8)))


@every_path
@every_decay
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_infinite_projections_have_finite_gradients(device, dtype, per_channel, lower_bound):
    inputs = DELTA.draw(device, (1, 40), dtype, per_channel=per_channel, lower_bound=lower_bound)
    for name in ("g", "beta"):
        inputs[name][:, 5], inputs[name][:, 21] = math.inf, -math.inf
    results = DELTA.evaluate(inputs)
    assert_within(results["out"], DELTA.call(inputs, reference)[0], BOUNDS[dtype])
    assert all(x.isfinite().all() for x in results.values())


@every_decay
def test_a_weak_decay_keeps_its_relative_precision(device, per_channel):
    """softplus(x) is near exp(x) here, which log(1 + exp(x)) in float32 would lose."""
    inputs = DELTA.draw(device, (1, 70), per_channel=per_channel)
    DELTA.check(inputs | {"A_log": inputs["A_log"] + 14, "dt_bias": inputs["dt_bias"] - 14})


@every_path
@pytest.mark.parametrize("raw", ["g", "beta"])
def test_either_gate_may_be_raw_alone(device, dtype, raw):
    inputs = DELTA.draw(device, (2, 20), dtype, query_heads=8)
    if raw == "g":
        inputs |= {"beta": inputs["beta"].sigmoid(), "use_beta_sigmoid_in_kernel": False}
    else:
        inputs = without(inputs, "A_log", "dt_bias", "use_gate_in_kernel")
        inputs |= {"g": -inputs["g"].abs() / 8, "allow_neg_eigval": True}
    DELTA.check(inputs)


def test_the_weights_may_have_any_shape_and_learn_alone(device):
    inputs = DELTA.draw(device, (1, 20), per_channel=True)
    expected = DELTA.evaluate(without(inputs, "state"))
    weights = [inputs["A_log"].view(1, 1, -1, 1), inputs["dt_bias"].view(4, -1)]
    A_log, dt_bias = (x.requires_grad_() for x in weights)
    out, _ = models.kda(**without(inputs, "state") | {"A_log": A_log, "dt_bias": dt_bias})
    grads = [x.flatten() for x in torch.autograd.grad(out.sum(), weights)]
    actual = dict(zip(("out", "dA_log", "ddt_bias"), (out, *grads), strict=True))
    assert_equal(actual, {name: expected[name] for name in actual})


@every_path
@pytest.mark.parametrize("name", ["retention", "gla"])
def test_an_ignored_query_is_not_read_under_a_plain_decay(device, dtype, name):
    drawn = DELTA.draw(device, (2, 40), dtype, per_channel=True)
    mask = random_mask((2, 40), 0.3, device)
    tokens = [drawn[x] for x in "qkv"] + [-drawn["g"].abs()] * (name == "gla")

    def results(filling):
        leaves = [x.masked_fill(mask[..., None, None], filling).requires_grad_() for x in tokens]
        out, _ = getattr(models, name)(*leaves, key_padding_mask=mask)
        upstream = torch.ones_like(out).masked_fill(mask[..., None, None], filling)
        return dict(enumerate([out, *torch.autograd.grad(out, leaves, upstream)]))

    spoiled = results(math.nan)
    assert_equal(spoiled, results(1))
    assert not any(x[mask].any() for x in spoiled.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_gate_in_kernel": False}, "A_log, dt_bias and lower_bound need use_gate_in_kernel"),
        ({"g": None}, "use_gate_in_kernel needs g"),
        ({"lower_bound": -math.inf}, "lower_bound must be finite"),
        ({"use_beta_sigmoid_in_kernel": False, "allow_neg_eigval": True}, "allow_neg_eigval needs"),
    ],
)
def test_an_option_that_would_be_dropped_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        DELTA.call(DELTA.draw("cpu", (1, 3)) | changes)
