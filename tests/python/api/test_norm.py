"""gated_rms_norm, and the two modules of the blocks on their own."""

import pytest
import torch
from contract import F64, assert_within
from torch.nn.functional import conv1d, rms_norm, silu

import linattn
from linattn import gated_rms_norm
from linattn.nn import GatedRMSNorm, ShortConvolution


def test_the_reference_is_the_definition():
    x, gate = torch.randn(2, 3, 8, dtype=F64)
    weight, norm = torch.randn(8, dtype=F64), linattn.reference.gated_rms_norm
    assert_within(norm(x, gate, weight), rms_norm(x, [8], weight, 1e-6) * silu(gate), 1e-12)
    halves = [rms_norm(y, [4], None, 0.5) for y in (x * gate.sigmoid()).chunk(2, 1)]
    options = {"eps": 0.5, "group_size": 4, "activation": "sigmoid", "gate_first": True}
    assert_within(norm(x, gate, weight, **options), torch.cat(halves, 1) * weight, 1e-12)


def test_the_norm_without_a_gate_without_tokens_and_mapped():
    norm, (x, gate) = GatedRMSNorm(8, group_size=4), torch.randn(2, 3, 8)
    assert_within(norm(x), rms_norm(x.view(3, 2, 4), [4], None, 1e-6).view(3, 8), 1e-6)
    assert norm(x[:0], gate[:0]).shape == (0, 8)
    with torch.no_grad():
        assert_within(torch.vmap(norm, (0, None))(x, gate[0]), norm(x, gate[[0] * 3]), 1e-6)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": 1.0}, "x must be a tensor"),
        ({"x": torch.ones(2, 8).long()}, "x must be float32, bfloat16, float16 or float64"),
        ({"gate": torch.ones(1, 8)}, r"gate must have shape .* = \[2, 8\], got \[1, 8\]"),
        ({"weight": torch.ones(4)}, r"weight must have shape .* = \[8\], got \[4\]"),
        ({"weight": torch.ones(8, device="meta")}, "weight must be on x's device, cpu"),
        ({"eps": -1.0}, "eps must not be negative"),
        ({"eps": torch.ones(())}, "eps must be a float"),
        ({"group_size": 3}, "group_size must divide 8 channels, got 3"),
        ({"group_size": 0}, "group_size must be positive"),
        ({"activation": "relu"}, "activation must be 'silu' or 'sigmoid'"),
    ],
)
def test_misuse_is_named(changed, message):
    with pytest.raises((TypeError, ValueError), match=f"linattn: {message}"):
        gated_rms_norm(**{"x": torch.ones(2, 8), "gate": None, "weight": None} | changed)


@torch.no_grad()
def test_the_short_convolutions_three_calls_are_torchs(device):
    conv, x = ShortConvolution(6, 3, device=device), torch.randn(2, 7, 6, device=device)
    expected = conv1d(x.mT, conv.weight, conv.bias, padding=2, groups=6).mT[:, :7]
    assert_within(conv(x), expected, 1e-6)
    first, state = conv.step(x[:, :6], conv.init_state(2), activation="silu")
    last = conv.step_(x[:, 6:], state, activation="silu")
    assert_within(torch.cat([first, last], 1), silu(expected), 1e-6)
    assert torch.equal(state, x[:, 5:].mT)
