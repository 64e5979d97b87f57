"""What the short convolution has beyond the shared tests."""

import math

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    F16,
    F32,
    F64,
    assert_within,
    every_dtype,
    random_mask,
    short,
    single_and_half,
)
from descriptions import CONV
from descriptions.arguments import for_reference, tensors, without
from descriptions.base import upstream_of_sum

import linattn
from linattn._ops.convolution import step_on_last_inputs


def test_the_last_tap_is_on_the_current_token_and_the_state_is_oldest_first(device):
    x = torch.tensor([1.0, 2, 9, 3], device=device).view(1, 4, 1)
    weight = torch.tensor([[100.0, 10, 1]], device=device)
    out, state = linattn.causal_conv1d_with_state(x, weight, key_padding_mask=x[..., 0] == 9)
    assert out.flatten().tolist() == [1, 12, 0, 123]
    assert state.tolist() == [[[2, 3]]]


@every_dtype
@pytest.mark.parametrize("taps", range(1, 9))
def test_taps_with_and_without_a_bias(device, dtype, taps):
    inputs = CONV.draw(device, (2, 300), dtype, channels=12, taps=taps)
    CONV.check(inputs)
    CONV.check(without(inputs, "state", "bias", "activation"))
    CONV.check(inputs | {"state": None, "bias": None})


@pytest.mark.parametrize(
    ("taps", "dtype", "others"),
    [(9, F32, F32), (15, BF16, BF16), (16, F64, F64), (30, F16, F32)],
    ids=short,
)
def test_more_taps_than_a_kernel_holds(device, taps, dtype, others):
    """They run in parts, and each must skip the same tokens and the same rows of a pool."""
    inputs = CONV.draw(device, (1, 60), dtype, channels=5, taps=taps, rows=3, others=others)
    mask = random_mask((1, 60), 0.2, device)
    offsets = torch.tensor([0, 3, 3, 57], device=device)
    packed = CONV.with_nans(inputs, mask) | {"key_padding_mask": mask, "cu_seqlens": offsets}
    CONV.check(packed)
    CONV.check(without(packed, "state", "bias", "activation"))

    pool = inputs["state"].clone()
    out, row = CONV.call(inputs | {"state": pool[1:2]})
    stepped = CONV.decode(inputs | {"slots": torch.tensor([1], device=device)})
    assert_within(stepped, out, BOUNDS[dtype])
    assert torch.equal(inputs["state"], torch.cat([pool[:1], row.to(others), pool[2:]]))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
def test_float32_weights_and_state_beside_half_precision(device, dtype):
    inputs = CONV.draw(device, (2, 70), dtype, others=F32)
    out = CONV.check(inputs)["out"]
    assert torch.equal(CONV.decode(inputs), out)


@pytest.mark.parametrize(
    ("dtype", "others"), [(F32, F32), (BF16, BF16), (F16, F16), (F64, F64), (BF16, F32)], ids=short
)
@pytest.mark.parametrize(
    ("taps", "channels"), [(4, 1104), (4, 16), (4, 6), (1, 16), (3, 16), (8, 5), (17, 5)]
)
@pytest.mark.parametrize("keeps_oldest", [False, True])
def test_steps_on_a_pool_of_either_width(device, dtype, others, taps, channels, keeps_oldest):
    """The CPU has a kernel of its own for four taps on whole vectors of channels."""
    kept = taps - 1 + keeps_oldest
    x = torch.randn(4, 2, channels, device=device).to(dtype)
    weight, bias, pool = (
        torch.randn(shape, device=device).to(others)
        for shape in ((channels, taps), (channels,), (5, channels, kept))
    )
    slots = torch.tensor([4, -1, 0, 2], device=device)
    mask = torch.tensor([[0, 0], [0, 0], [1, 0], [0, 0]], device=device, dtype=torch.bool)
    x[mask] = math.nan
    options = {"activation": "silu", "key_padding_mask": mask}
    start = pool[slots, :, int(keeps_oldest) :]
    expected = linattn.causal_conv1d_with_state(x, weight, bias, start, **options)[0]
    expected[1] = 0
    after = pool.clone()
    for b, row in ((0, 4), (2, 0), (3, 2)):
        inputs = torch.cat([pool[row], x[b, ~mask[b]].mT.to(others)], 1)
        after[row] = inputs[:, inputs.size(1) - kept :]

    step = step_on_last_inputs if keeps_oldest else linattn.causal_conv1d_step
    for t in range(2):
        options["key_padding_mask"] = mask[:, t : t + 1]
        out = step(x[:, t : t + 1], weight, bias, pool, slots=slots, **options)
        if taps <= 8:
            assert torch.equal(out, expected[:, t : t + 1])
        assert_within(out, expected[:, t : t + 1], BOUNDS[dtype])
    assert torch.equal(pool, after)


@every_dtype
@pytest.mark.parametrize("shape", [(2, 32, 32), (1, 33, 300), (2, 271, 45), (1, 31, 64)], ids=str)
def test_channels_first_give_the_same_bits(device, dtype, shape):
    """The CPU transposes them in tiles, of which the last overlap."""
    batch, channels, length = shape
    x, upstream = torch.randn(2, batch, channels + 1, length + 3, device=device).to(dtype)
    x, upstream = (y[:, 1:, 2:-1].mT for y in (x, upstream))
    weight = torch.randn(channels, 4, device=device).to(dtype).requires_grad_()

    def results(x, upstream):
        out = linattn.causal_conv1d(x.requires_grad_(), weight, activation="silu")
        return out, *torch.autograd.grad(out, (x, weight), upstream)

    expected = results(x.contiguous(), upstream.contiguous())
    assert all(map(torch.equal, results(x, upstream), expected))


@single_and_half
@pytest.mark.parametrize("taps", [2, 4, 6])
def test_channels(device, dtype, taps):
    for *shape, channels in (
        (2, 5, 0),
        (3, 5, 1),
        (1, 5, 3),
        (1, 5, 100),
        (2, 5, 259),
        (1, 2, 520),
    ):
        CONV.check(CONV.draw(device, shape, dtype, channels=channels, taps=taps), floor=1)


@pytest.mark.parametrize("taps", [2, 4, 5, 17])
def test_nan_reaches_only_its_own_window(device, taps):
    inputs = without(CONV.draw(device, (1, 100), channels=4, taps=taps), "state")
    inputs["x"][0, [20, 47, 59]] = math.nan
    inputs["cu_seqlens"] = torch.tensor([0, 60, 100], device=device)
    ours = CONV.evaluate(inputs)
    expected = CONV.evaluate(for_reference(inputs), library=CONV.reference)
    assert ours["out"][0, :, 0].isnan().sum() == taps + min(taps + 1, 13)
    for name in ("out", "dx"):
        assert torch.equal(ours[name].isnan().cpu(), expected[name].isnan())


@single_and_half
def test_the_gradient_of_a_sum_without_a_bias(device, dtype):
    CONV.check(
        without(CONV.draw(device, (2, 60), dtype), "state", "bias"), upstream=upstream_of_sum
    )


def test_sums_are_wider_than_float16(device):
    x = torch.full((1, 4096, 4), 3e4, device=device, dtype=F16)
    weight = torch.tensor([2.0, 2, -2, -1.5], device=device).expand(4, 4)
    weight = weight.clone().requires_grad_()
    out = linattn.causal_conv1d(x, weight)
    assert (out[:, 3:] == 1.5e4).all()
    expected = 3e4 * (4096 - torch.arange(3.0, -1, -1)).expand(4, 4)
    assert_within(torch.autograd.grad(out, weight, torch.ones_like(out))[0], expected, 1e-5)


@pytest.mark.parametrize("dtype", [F32, F64], ids=short)
def test_silu_far_from_zero(device, dtype):
    p = torch.tensor([-1e30, -1e4, -80, -20, -1e-9, 1e-9, 20, 90, 1e4, 1e30], dtype=dtype)
    x, exact = p.view(1, 1, -1).to(device).requires_grad_(), p.double().requires_grad_()
    out = linattn.causal_conv1d(x, x.new_ones(10, 1), activation="silu")
    expected = torch.nn.functional.silu(exact)
    (out.sum().cpu() + expected.sum()).backward()
    for ours, theirs in ((out, expected), (x.grad, exact.grad)):
        assert torch.allclose(ours.flatten().cpu().double(), theirs, rtol=BOUNDS[dtype], atol=0)


def test_a_long_sequence_keeps_the_weights_gradient_accurate(device):
    inputs = without(CONV.draw(device, (1, 100_000), channels=4), "state")
    CONV.check(inputs | {"x": inputs["x"] + 1})


def test_a_large_batch(device):
    x, weight, bias, _ = tensors(CONV.draw(device, (65_538, 2), channels=4, taps=2)).values()
    out = linattn.causal_conv1d(x, weight, bias)
    assert_within(out[:, 1], x[:, 0] * weight[:, 0] + x[:, 1] * weight[:, 1] + bias, 1e-6)
