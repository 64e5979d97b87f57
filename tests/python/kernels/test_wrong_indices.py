"""The CUDA back end cannot refuse wrong offsets or slots without waiting, and gives NaN."""

import pytest
import torch
from cases import every_operator, grid
from contract import BF16, F16, F32, F64
from descriptions.arguments import on_state, parts
from descriptions.window import squares

import linattn


@pytest.fixture(autouse=True)
def _on_cuda(device, pytestconfig):
    if device == "cpu" and not pytestconfig.getoption("emulator"):
        pytest.skip("the CPU refuses them")


WRONG_OFFSETS = [(0, 30, 20, 40), (0, 10, 20, 41), (1, 10, 20, 40), (0, -(2**31), 0, 0)]


@every_operator({"dtype": [F64, BF16]}, attention=grid(rule=["plain", "delta+channel"]))
def test_wrong_offsets_make_every_result_nan(device, op, draw):
    inputs = draw(device, (1, 40), rows=3)
    for offsets, integers in zip(WRONG_OFFSETS, [torch.int64, torch.int32] * 2, strict=True):
        cu_seqlens = torch.tensor(offsets, dtype=integers, device=device)
        for name, x in op.evaluate(inputs | {"cu_seqlens": cu_seqlens}).items():
            assert not x.is_floating_point() or x.isnan().all(), (offsets, name)


@every_operator(
    {"dtype": [F32, F16]},
    attention=grid(rule="plain") + grid(rule="delta+token", values_first=True),
    conv=grid(taps=[4, 12]),
    window=grid(feature_map=["elu", squares, None], held=(2, 0, 9, 9, 5)),
)
def test_a_wrong_slot_makes_its_own_rows_nan(device, op, draw):
    """Sequences 0 and 4 share a slot, that of 2 is too large, and 3 is skipped."""
    inputs = draw(device, (5, 1), rows=5)
    right = on_state(torch.clone, inputs)
    expected = op.step(right | {"slots": torch.tensor([-1, 0, -1, -1, -1], device=device)})
    out = op.step(inputs | {"slots": torch.tensor([3, 0, 5, -1, 3], device=device)})
    assert out[[0, 2, 4]].isnan().all()
    assert torch.equal(out[[1, 3]], expected[[1, 3]])
    for name, x in parts(inputs["state"]).items():
        assert not x.is_floating_point() or x[3].isnan().all(), name
        assert torch.equal(x[[0, 1, 2, 4]], parts(right["state"])[name][[0, 1, 2, 4]]), name


LAYERS = {
    "linear": lambda: linattn.nn.LinearAttention(16, 2, is_causal=True),
    "windowed": lambda: linattn.nn.WindowedAttention(16, 2, window=3),
    "gated_deltanet": lambda: linattn.nn.GatedDeltaNet(16, 2),
    "mamba2": lambda: linattn.nn.Mamba2(16, head_dim=8, state_size=4),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_does_not_hide_the_nan(device, name):
    layer, x = LAYERS[name]().to(device), torch.randn(4, 1, 16, device=device)
    packed = layer(x.transpose(0, 1), cu_seqlens=torch.tensor([0, 2, 4, 0], device=device))
    assert packed.isnan().all()
    with torch.no_grad():
        out = layer.step_(x, layer.init_state(3), slots=torch.tensor([1, 1, 3, 0], device=device))
    assert out[:3].isnan().all()
    assert out[3].isfinite().all()


def test_rwkv6_does_not_hide_the_nan_of_first_tokens(device):
    r, u = torch.randn(1, 3, 2, 4, device=device), torch.randn(2, 4, device=device)
    cu_seqlens = torch.tensor([0, 1, 2, 3, 0], device=device)
    assert linattn.models.rwkv6(r, r, r, -r.abs(), u, cu_seqlens=cu_seqlens)[0].isnan().all()
