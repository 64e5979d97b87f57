"""Each family of CUDA kernels on packed sequences with states, at sizes that need padding."""

import pytest
import torch
from contract import (
    BF16,
    F16,
    F32,
    F64,
    gates,
    random_mask,
    random_state,
    short,
    tokens,
)
from descriptions import CONV, RWKV7, SSD, window
from descriptions.attention import check, check_decode
from descriptions.scans import every_scan


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(F32, 20), (BF16, 48), (BF16, 128), (F16, 64), (F16, 72), (BF16, 153)],
    ids=short,
)
def test_attention(device, dtype, size):
    inputs = tokens((1, 1, 800, size), device, dtype)
    options = {
        "key_padding_mask": random_mask((1, 800), 0.2, device),
        "cu_seqlens": torch.tensor([0, 9, 790], device=device),
    }
    check(inputs, random_state(*inputs[1:], rows=2), **options)
    check([x[:, :, :70] for x in inputs], is_causal=False)
    check_decode([x[:, :, :2] for x in inputs], random_state(*inputs[1:]))


@pytest.mark.parametrize(
    ("rule", "dtype", "size"),
    [
        ("token", BF16, 48),
        ("token", F16, 128),
        ("channel", F32, 20),
        ("delta+token", BF16, 20),
        ("channel", BF16, 72),
        ("delta+channel", F16, 40),
        ("delta+token", F32, 24),
    ],
    ids=short,
)
def test_attention_with_gates(device, rule, dtype, size):
    inputs = tokens((1, 1, 600, size), device, dtype)
    options = gates(rule, inputs, strength=0.01)
    state = random_state(*inputs[1:], rows=2, normalize="beta" not in options)
    check(inputs, state, cu_seqlens=torch.tensor([0, 9, 590], device=device), **options)
    few = [x[:, :, :2] for x in inputs]
    check_decode(few, state.select([0]), **gates(rule, few))


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 256), (F16, 264), (F32, 200)], ids=short)
def test_attention_on_wide_heads(device, dtype, size):
    inputs = tokens((1, 1, 70, size), device, dtype)
    check(inputs, is_causal=True, normalize=False)
    check(inputs, is_causal=True, **gates("delta+channel", inputs))


def check_packed_and_a_step(op, inputs, device):
    mask, offsets = random_mask((1, 200), 0.2, device), torch.tensor([0, 9, 190], device=device)
    op.check(inputs | {"key_padding_mask": mask, "cu_seqlens": offsets})
    token = op.cut(inputs, slice(1))
    expected, _ = op.call(op.pick(token, [0], rows=[1]))
    assert torch.equal(op.step(token | {"slots": torch.tensor([1], device=device)}), expected)


@pytest.mark.parametrize(
    ("dtype", "channels", "taps"), [(F32, 8, 4), (BF16, 132, 3), (F16, 5, 7)], ids=short
)
def test_the_convolution(device, dtype, channels, taps):
    check_packed_and_a_step(
        CONV, CONV.draw(device, (1, 200), dtype, rows=2, channels=channels, taps=taps), device
    )


@pytest.mark.parametrize(("dtype", "size"), [(F32, 20), (BF16, 64), (F16, 72)], ids=short)
def test_rwkv7(device, dtype, size):
    inputs = RWKV7.draw(device, (1, 100), dtype, rows=2, heads=1, key_dim=size)
    RWKV7.check(inputs | {"cu_seqlens": torch.tensor([0, 9, 90], device=device)})
    RWKV7.check_steps(RWKV7.pick(RWKV7.cut(inputs, slice(1)), [0]))


@pytest.mark.parametrize(("dtype", "size"), [(F32, 20), (BF16, 64), (F16, 72)], ids=short)
def test_ssd(device, dtype, size):
    inputs = SSD.draw(device, (1, 100), dtype, rows=2, heads=2, key_dim=size, value_dim=size)
    SSD.check(inputs | {"cu_seqlens": torch.tensor([0, 9, 90], device=device)})
    SSD.check_steps(SSD.pick(SSD.cut(inputs, slice(1)), [0]))


@every_scan
@pytest.mark.parametrize(("dtype", "channels"), [(BF16, 132), (F64, 5)], ids=short)
def test_the_scans(device, op, dtype, channels):
    """A GPU cuts this row into segments."""
    check_packed_and_a_step(op, op.draw(device, (1, 200), dtype, rows=2, channels=channels), device)


@pytest.mark.parametrize(
    ("dtype", "size"), [(BF16, 64), (F16, 72), (BF16, 20), (F32, 136), (F64, 5)], ids=short
)
def test_the_window(device, dtype, size):
    inputs = tokens((1, 1, 200, size), device, dtype, heads=(2, 1))
    options = {"window": 70, "sinks": 3, "linear_log_weight": -5.0}
    state = window.used_state(inputs, [2, 90], **options)
    window.check(inputs, **options)
    window.check(
        inputs,
        state,
        key_padding_mask=random_mask((1, 200), 0.2, device),
        cu_seqlens=torch.tensor([0, 9, 190], device=device),
        **options,
    )
    window.check_decode([x[:, :, :2] for x in inputs], state.select([1]), **options)


@pytest.mark.parametrize("rule", ["token", "delta+channel"])
def test_steps_with_values_first(device, rule):
    inputs = tokens((2, 1, 2, 140), device, BF16, value_dim=70)
    options = gates(rule, inputs)
    kv, z = random_state(*inputs[1:], normalize="beta" not in options)
    check_decode(inputs, (kv.mT.contiguous().mT, z), **options)
