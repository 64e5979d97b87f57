"""The short convolution's results, on every back end."""

import math
from random import Random

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    CASES,
    DTYPES,
    F16,
    F32,
    F64,
    SEED,
    assert_within,
    random_mask,
    short,
    single_and_half,
)
from conv_contract import check, decode, inside_nans, operands

import linattn

SILU = {"activation": "silu"}
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)


def test_the_reference_is_torchs_convolution():
    x, weight, bias, _ = operands((2, 9, 5), 3, "cpu", F64)
    theirs = torch.conv1d(x.mT, weight[:, None], bias, padding=2, groups=5)[..., :9].mT
    ours = linattn.reference.causal_conv1d(x, weight, bias, **SILU)
    assert_within(ours, torch.nn.functional.silu(theirs), 1e-14)


def test_the_last_tap_is_on_the_current_token_and_the_state_is_oldest_first(device):
    x = torch.tensor([1.0, 2, 9, 3], device=device).view(1, 4, 1)
    weight = torch.tensor([[100.0, 10, 1]], device=device)
    out, state = linattn.causal_conv1d_with_state(x, weight, key_padding_mask=x[..., 0] == 9)
    assert out.flatten().tolist() == [1, 12, 0, 123]
    assert state.tolist() == [[[2, 3]]]


@every_dtype
@pytest.mark.parametrize("taps", range(1, 9))
def test_dtypes_and_taps(device, dtype, taps):
    x, weight, bias, state = operands((2, 300, 12), taps, device, dtype)
    check([x, weight, bias, state], **SILU)
    check([x, weight, None])
    check([x, weight, None, None], **SILU)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
def test_float32_weights_and_state_beside_half_precision(device, dtype):
    inputs = operands((2, 70, 8), 4, device, dtype, others=F32)
    out = check(inputs, **SILU)["out"]
    assert torch.equal(decode(*inputs, **SILU), out)


@single_and_half
@pytest.mark.parametrize("taps", [2, 4, 6])
def test_lengths_and_channels(device, dtype, taps):
    for length in (*range(10), 47, 48, 49, 255, 256, 257, 513):
        check(operands((1, length, 4), taps, device, dtype), floor=1, **SILU)
    for shape in (
        (0, 5, 4),
        (2, 5, 0),
        (3, 5, 1),
        (1, 5, 3),
        (1, 5, 100),
        (2, 5, 259),
        (1, 2, 520),
    ):
        check(operands(shape, taps, device, dtype), floor=1, **SILU)


@every_dtype
@pytest.mark.parametrize("taps", [1, 4, 5])
def test_whole_continued_and_stepwise_agree_to_the_bit(device, dtype, taps):
    x, weight, bias, start = operands((2, 20, 8), taps, device, dtype)
    mask = random_mask((2, 20), 0.3, device)
    whole, final = linattn.causal_conv1d_with_state(
        x, weight, bias, start, key_padding_mask=mask, **SILU
    )
    outs, state = [], start
    for part, own in zip(x.split([1, 0, 2, 17], 1), mask.split([1, 0, 2, 17], 1), strict=True):
        out, state = linattn.causal_conv1d_with_state(
            part, weight, bias, state, key_padding_mask=own, **SILU
        )
        outs.append(out)
    assert torch.equal(torch.cat(outs, 1), whole)
    assert torch.equal(state, final)
    assert torch.equal(decode(x, weight, bias, start, mask, **SILU), whole)
    assert torch.equal(start, final)


@single_and_half
@pytest.mark.parametrize("taps", [3, 8])
def test_an_ignored_token_is_absent_whatever_it_holds(device, dtype, taps):
    x, weight, bias, state = operands((6, 600, 4), taps, device, dtype)
    t = torch.arange(600, device=device)
    rows = [t < 530, t > 40, (t > 1) & (t < 598), t % 3 == 0, t % 270 != 5, t >= 0]
    mask = torch.stack(rows).T.contiguous().T
    x = x.masked_fill(mask[..., None], math.nan)
    results = check([x, weight, bias, state], key_padding_mask=mask, **SILU)
    assert not results["out"][mask].any()
    assert not results["dx"][mask].any()
    for b, ignored in enumerate(mask):
        alone = linattn.causal_conv1d_with_state(
            x[b, ~ignored][None], weight, bias, state[b : b + 1], **SILU
        )
        assert torch.equal(results["out"][b, ~ignored], alone[0][0])
        assert torch.equal(results["state"][b], alone[1][0])


@single_and_half
@pytest.mark.parametrize(
    "offsets", [[0], [0, 5, 5, 9], [0, 50, 100], [0, 1, 2, 300, 301, 600]], ids=short
)
def test_packed_sequences(device, dtype, offsets):
    x, *others = operands((1, 600, 8), 4, device, dtype, rows=len(offsets) - 1)
    x[:, offsets[-1] :] = math.nan
    cu_seqlens = torch.tensor(offsets, device=device)
    mask = random_mask((1, 600), 0.2, device)
    results = check([x, *others], cu_seqlens=cu_seqlens, key_padding_mask=mask, **SILU)
    assert not results["out"][:, offsets[-1] :].any()
    check([x, *others[:2]], cu_seqlens=cu_seqlens.int().repeat_interleave(2)[::2])


@pytest.mark.parametrize("taps", [2, 4, 5])
def test_nan_reaches_only_its_own_window(device, taps):
    x, weight, bias, _ = operands((1, 100, 4), taps, device)
    x[0, [20, 47, 59]] = math.nan
    x.requires_grad_()
    offsets = torch.tensor([0, 60, 100], device=device)
    outs = [
        library.causal_conv1d(x, weight, bias, cu_seqlens=offsets, **SILU)
        for library in (linattn, linattn.reference)
    ]
    grads = [torch.autograd.grad(out.sum(), x)[0] for out in outs]
    assert outs[0][0, :, 0].isnan().sum() == 2 * taps + 1
    for ours, expected in (outs, grads):
        assert torch.equal(ours.isnan(), expected.isnan())


@single_and_half
def test_any_strides_give_the_same_result(device, dtype):
    inputs = operands((2, 60, 8), 4, device, dtype)
    expected = linattn.causal_conv1d_with_state(*inputs, **SILU)
    for layout in (
        lambda x: inside_nans(x, 1),
        lambda x: inside_nans(x, 4),
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    ):
        odd = [layout(x) for x in inputs]
        results = check(odd, **SILU)
        assert torch.equal(results["out"], expected[0])
        assert torch.equal(decode(*odd, **SILU), expected[0])
        assert torch.equal(odd[3], expected[1])
    x, weight, bias, state = inputs
    check([x[:1].expand_as(x), weight[:1].expand_as(weight), bias, state[:1].expand_as(state)])
    x = x.requires_grad_()
    ours, exact = (
        torch.autograd.grad(library.causal_conv1d(x, weight, **SILU).sum(), x)[0]
        for library in (linattn, linattn.reference)
    )
    assert_within(ours, exact, BOUNDS[dtype])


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
    out = linattn.causal_conv1d(x, x.new_ones(10, 1), **SILU)
    expected = torch.nn.functional.silu(exact)
    (out.sum().cpu() + expected.sum()).backward()
    for ours, theirs in ((out, expected), (x.grad, exact.grad)):
        assert torch.allclose(ours.flatten().cpu().double(), theirs, rtol=BOUNDS[dtype], atol=0)


def test_a_long_sequence_keeps_the_weights_gradient_accurate(device):
    x, weight, bias, _ = operands((1, 100_000, 4), 4, device)
    check([x + 1, weight, bias], **SILU)


def test_a_large_batch(device):
    x, weight, bias, _ = operands((65_538, 2, 4), 2, device)
    out = linattn.causal_conv1d(x, weight, bias)
    assert_within(out[:, 1], x[:, 0] * weight[:, 0] + x[:, 1] * weight[:, 1] + bias, 1e-6)


def test_offsets_beyond_32_bits(device):
    x, weight, bias, state = operands((2, 5, 8), 4, device, F16)
    memory = torch.empty(2**31 + 256, device=device, dtype=F16)
    far_x = memory.as_strided(x.shape, (2**31 + 8, 8, 1)).copy_(x)
    far_state = memory.as_strided(state.shape, (2**31 + 8, 3, 1), 64).copy_(state)
    assert torch.equal(
        check([far_x, weight, bias, far_state])["out"], decode(x, weight, bias, state)
    )
    decode(x, weight, bias, far_state)
    assert torch.equal(far_state, state)


def test_the_same_bits_on_every_run_and_thread_count(device, threads):
    inputs = operands((2, 700, 600), 4, device)
    runs = []
    for count in (1, 2, 5):
        threads(count)
        torch.manual_seed(1)
        runs.append(check(inputs, **SILU))
    assert all(torch.equal(run[name], x) for run in runs[1:] for name, x in runs[0].items())


def check_a_random_case(random, device):
    torch.manual_seed(random.getrandbits(32))
    packed = random.random() < 0.4
    length = random.choice([random.randrange(12), random.randrange(700)])
    shape = (1 if packed else random.randrange(4), length, random.choice([1, 4, 7, 16, 36]))
    options = {"activation": random.choice([None, "silu"])}
    rows = random.randrange(5) if packed else None
    if packed:
        cuts = sorted(random.randint(0, length) for _ in range(rows))
        options["cu_seqlens"] = torch.tensor([0, *cuts], device=device)
    if random.random() < 0.6:
        options["key_padding_mask"] = random_mask(
            shape[:2], random.choice([0.1, 0.9, 0.99]), device
        )
    dtype = random.choice(DTYPES)
    inputs = operands(shape, random.randint(1, 8), device, dtype, rows=rows)
    check(inputs[: random.choice([3, 4])], floor=3, **options)


def test_random_cases(device):
    """LINATTN_CASES and LINATTN_SEED choose the draws."""
    for case in range(CASES):
        check_a_random_case(Random(f"{SEED},{case}"), device)
