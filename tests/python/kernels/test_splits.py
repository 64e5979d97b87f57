"""A sequence that is split over threads or blocks gets the result that it gets in one piece."""

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    F32,
    F64,
    assert_within,
    gates,
    random_state,
    short,
    single_and_half,
    thread_counts,
    tokens,
)
from descriptions import ATTENTION, GATED_SCAN, RWKV7, SELECTIVE_SCAN
from descriptions.arguments import attention_call, for_reference, without
from descriptions.attention import check
from descriptions.scans import SPLIT
from torch.nn.functional import normalize

LENGTH, SIZE = 1536, 32  # enough work for six threads on one head


def expanding(case, device, dtype):
    """An operator, a call whose transitions overflow within a segment, and the values' name."""
    if case == "gated_scan":
        inputs = GATED_SCAN.draw(device, **SPLIT, dtype=dtype)
        return GATED_SCAN, inputs | {"g": torch.full_like(inputs["g"], 2)}, "x"
    if case == "selective_scan":
        inputs = SELECTIVE_SCAN.draw(device, **SPLIT, dtype=dtype, planes=1)
        return SELECTIVE_SCAN, inputs | {"A": -inputs["A"] / 2 + 0.7, "dt_limit": (0.7, 1)}, "x"
    if case == "rwkv7":
        inputs = RWKV7.draw(device, (1, LENGTH), dtype, heads=1, key_dim=SIZE)
        return RWKV7, inputs | {"b": -30 * inputs["a"]}, "v"
    query, key, value = tokens((1, 1, LENGTH, SIZE), device, dtype)
    ones = torch.ones_like(key[..., 0])
    growth = 1 if dtype == BF16 else 3  # which must not overflow within one chunk
    options = {
        "long keys": {"beta": ones, "key": 8 * normalize(key, dim=3)},
        "large beta": {"beta": 60 * ones, "feature_map": "l2norm", "log_decay": -0.01 * ones},
        "growth": {"log_decay": growth * ones},
        "growth by channel": {"log_decay": growth * torch.ones_like(key)},
    }[case]
    common = {"is_causal": True, "feature_map": "identity", "normalize": False}
    return ATTENTION, attention_call((query, key, value), **common) | options, "value"


@thread_counts(4, 1, 6)
@pytest.mark.parametrize("dtype", [F32, F64, BF16], ids=short)
@pytest.mark.parametrize(
    "case",
    [
        *("long keys", "large beta", "growth", "growth by channel"),
        *("rwkv7", "gated_scan", "selective_scan"),
    ],
)
def test_transitions_that_expand_leave_a_state_of_zero(device, threads, count, dtype, case):
    """Forward, only the last four values are not 0. Backward, only the first four gradients."""
    op, inputs, values = expanding(case, device, dtype)
    inputs, first, last = without(inputs, "state"), slice(4), slice(-4, None)
    op.at(inputs[values], slice(-4)).zero_()
    x = inputs[values].requires_grad_()
    threads(count)
    out = op.call(inputs)[0]
    (grad,) = torch.autograd.grad(op.at(out, first).sum(), x)

    exact = op.call(for_reference(op.cut(inputs, last)), op.reference)[0]
    assert not op.at(out, slice(-4)).any()
    assert_within(op.at(out, last), exact, BOUNDS[dtype])
    exact = op.evaluate(for_reference(op.cut(inputs, first)), library=op.reference)["d" + values]
    assert not op.at(grad, slice(4, None)).any()
    assert_within(op.at(grad, first), exact, BOUNDS[dtype])


@thread_counts(6, 1)
@single_and_half
def test_a_state_that_expanding_keys_agree_with_stays(device, threads, count, dtype):
    """Each key already reads its value, so it writes nothing. From a state of 0 it would."""
    query = torch.randn(1, 1, LENGTH, SIZE, device=device).to(dtype)
    held = torch.randint(-4, 5, (1, 1, SIZE, SIZE), device=device).float()
    key = 2 * torch.eye(SIZE, device=device).repeat(LENGTH // SIZE, 1).expand_as(query)
    state = ATTENTION.library.State(held, held[..., 0, :0])
    options = {"feature_map": "identity", "normalize": False, "scale": 1.0}
    inputs = attention_call((query, key.to(dtype), (key @ held).to(dtype)), state, **options)
    threads(count)
    out, final = ATTENTION.call(inputs | {"beta": torch.full_like(query[..., 0], 16.1)})
    assert torch.equal(final.kv, held)
    assert_within(out, query.double() @ held.double(), BOUNDS[dtype])


@thread_counts(5, 1)
def test_a_large_state_outlasts_a_decay_that_underflows(device, threads, count):
    """Each segment's total decay is below float32's range, and the state after it is not."""
    inputs = GATED_SCAN.draw(device, **SPLIT)
    inputs["x"].zero_(), inputs["g"].zero_(), inputs["state"].fill_(1e30)
    inputs["g"][:, 4000:4064] = -1.5
    threads(count)
    assert_within(GATED_SCAN.call(inputs)[1], torch.full((1, 3), 1e30 * torch.e**-96), 1e-5)


@thread_counts(5, 1)
@single_and_half
def test_so_does_a_large_state_of_attention(device, threads, count, dtype):
    inputs = ATTENTION.draw(device, (1, LENGTH), dtype, heads=1, key_dim=SIZE, rule="token")
    if dtype == BF16:  # a GPU splits no normalised call with a decay in half precision
        state = inputs["state"]
        inputs |= {"normalize": False, "state": state._replace(z=state.z[..., :0])}
    inputs["value"].zero_(), inputs["log_decay"].zero_(), inputs["state"].kv.fill_(1e30)
    inputs["log_decay"][..., 800:896] = -1
    threads(count)
    final = ATTENTION.call(inputs)[1].kv
    assert_within(final, torch.full_like(final, 1e30 * torch.e**-96), BOUNDS[dtype])


@thread_counts(4)
@pytest.mark.parametrize("strength", [1e-3, 2.0], ids=["lasting", "forgetting"])
@pytest.mark.parametrize("offsets", [None, [0, 256, 256, 2030]], ids=["dense", "packed"])
def test_a_long_head_in_half_precision(device, threads, count, strength, offsets):
    """Long enough for a GPU's own plan to split it. tests/emulator cuts the other rules."""
    # Under a long memory a head's dg is nearly one number, which alone could be near 0 by chance.
    inputs = tokens((1, 1 if offsets else 3, 2048 if offsets else 1100, 16), device, BF16)
    options = gates("delta+token", inputs, strength=strength)
    options["beta"] *= 0.02  # or the writes alone would erase the first segment before the last
    if offsets:
        options["cu_seqlens"] = torch.tensor(offsets, device=device)
    threads(count)
    check(inputs, random_state(*inputs[1:], rows=3 if offsets else 1, normalize=False), **options)


@thread_counts(6, 1, 2)
@pytest.mark.parametrize("rule", ["plain", "token", "channel"])
def test_values_far_from_zero_keep_the_gradients_bounds(device, threads, count, rule):
    """The gradient of z passes between segments centred, as it does between spans."""
    inputs = tokens((1, 1, LENGTH, SIZE), device, mean=1000.0)
    threads(count)
    check(inputs, is_causal=True, **gates(rule, inputs, strength=0.01))
