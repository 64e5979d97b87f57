"""What Mamba3 has beyond the other layers: mamba_ssm's conventions, and its angles."""

import copy
import io
import math

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, short
from layers import UNCONVOLVED, E, assert_same, used_pool
from torch.nn.functional import rms_norm, silu, softplus

import linattn
from linattn.nn import Mamba3

each_form = pytest.mark.parametrize("name", UNCONVOLVED)


def by_definition(layer, x):
    """The block on its state_dict, with complex numbers and the channels in mamba_ssm's order."""
    p = dict(layer.named_parameters())
    (H, R, K), V, P = p["B_bias"].shape, layer.head_dim, layer.num_pairs
    sizes = [H * V] * 2 + [R * layer.num_groups * K] * 2 + [H] * 3 + [P]
    z, u, B, C, d, a, lam, w = (x @ p["in_proj.weight"].T).split(sizes, 2)
    dt = softplus(d + p["dt_bias"])
    g = -dt * torch.where(a >= 0, 1 + a, 1 / (1 + a.abs())).clamp(min=1e-4)
    angles = (math.pi * w.tanh()[:, :, None] * dt[..., None]).cumsum(1)
    first = torch.arange(P) * (2 if R == 1 else 1)
    second = first + (1 if R == 1 else K // 2)

    def rotated(y, name):
        y = rms_norm(y.unflatten(2, (R, -1, K)), [K], p[f"{name}_norm.weight"], 1e-5)
        y = y.transpose(2, 3).repeat_interleave(H // layer.num_groups, 2) + p[f"{name}_bias"]
        turned = torch.complex(y[..., first], y[..., second]) * (1j * angles[:, :, :, None]).exp()
        return y.index_copy(4, first, turned.real).index_copy(4, second, turned.imag)

    v = u.unflatten(2, (H, 1, V)) * p.get("mimo_x", 1)
    tokens = [y.transpose(2, 3) for y in (rotated(C, "C"), rotated(B, "B"), v)]
    out = linattn.reference.mamba3(*tokens, g, dt, lam.sigmoid())[0].transpose(2, 3)
    out = out + p["D"].view(H, 1, 1) * v
    if "norm.weight" in p:
        out = rms_norm(out, [V], eps=1e-5) * p["norm.weight"].view(H, 1, V)
    out = out * silu(z.unflatten(2, (H, 1, V)) * p.get("mimo_z", 1)) * p.get("mimo_o", 1)
    return out.sum(3).flatten(2) @ p["out_proj.weight"].T


@each_form
@pytest.mark.parametrize(
    "options",
    [{"output_norm": False}, {"output_norm": True, "rope_fraction": 1.0, "num_groups": 1}],
    ids=["half", "whole"],
)
def test_the_block_is_its_definition(device, name, options):
    exact, x = UNCONVOLVED[name](dtype=F64, **options), torch.randn(2, 20, E, dtype=F64)
    for parameter in exact.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    layer = copy.deepcopy(exact).to(device)
    results = [
        [y, *torch.autograd.grad(y.square().sum(), list(owner.parameters()))]
        for y, owner in ((layer(x.to(device)), layer), (by_definition(exact, x), exact))
    ]
    assert_same(*results, 1e-9)


@each_form
def test_a_norm_that_takes_no_gate_is_gated_by_the_block(name):
    layer, x = UNCONVOLVED[name](output_norm=False), torch.randn(2, 5, E)
    expected = layer(x)
    layer.norm = torch.nn.Identity()
    assert_within(layer(x), expected, 1e-6)


def test_the_parameters_are_those_of_mamba_ssm():
    layer = Mamba3(64, mimo_rank=4, output_norm=True, dtype=BF16)
    vectors = dict.fromkeys(("B_bias", "C_bias"), (2, 4, 128))
    vectors |= dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), (2, 4, 64))
    norms = dict.fromkeys(("B_norm.weight", "C_norm.weight", "norm.weight"), (128,))
    wide = vectors | norms | {"dt_bias": (2,), "D": (2,)}
    projections = {"in_proj.weight": (256 + 1024 + 6 + 32, 64), "out_proj.weight": (64, 128)}
    found = layer.state_dict()
    assert {key: x.shape for key, x in found.items()} == wide | projections
    assert {key for key, x in found.items() if x.dtype == F32} == wide.keys()
    for key in wide.keys() - {"dt_bias"}:
        assert found[key].eq(0.25 if key in ("mimo_x", "mimo_o") else 1).all(), key
    assert all(0.00099 < step < 0.101 for step in softplus(found["dt_bias"]))
    assert Mamba3(64).state_dict()["B_bias"].shape == (2, 1, 128)
    assert not any(key.startswith(("mimo", "norm")) for key in Mamba3(64).state_dict())


@each_form
@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
@torch.no_grad()
def test_later_tokens_change_no_earlier_bit(device, name, dtype):
    layer, x = UNCONVOLVED[name](device=device, dtype=dtype), torch.randn(2, 70, E)
    changed = torch.cat([x[:, :43], 9 * torch.randn(2, 27, E)], 1)
    assert torch.equal(*(layer(y.to(device, dtype))[:, :43] for y in (x, changed)))


@torch.no_grad()
def test_the_angles_stay_accurate_after_many_turns(device):
    """One head, in which every token turns each pair the same way, by about a third of a turn."""
    exact = Mamba3(4, head_dim=4, expand=1, state_size=8).double()
    exact.dt_bias.zero_()
    exact.in_proj.weight[-2:] = 1
    layer, x = copy.deepcopy(exact).to(device, F32), torch.rand(1, 100_000, 4)
    expected, x = exact(x.double())[:, -64:], x.to(device)
    assert_within(layer(x)[:, -64:], expected, BOUNDS[F32])
    state = layer.step(x[:, :-64])[1]
    assert state.turns.min() > 20_000
    steps = [layer.step_(y, state) for y in x[:, -64:].split(1, 1)]
    assert_within(torch.cat(steps, 1), expected, BOUNDS[F32])


@each_form
@pytest.mark.parametrize("how", ["cast", "autocast"])
@torch.no_grad()
def test_float16_reads_a_state_beyond_its_range(device, name, how):
    exact = UNCONVOLVED[name](dtype=F16, output_norm=True).double()
    layer = copy.deepcopy(exact).to(device, F16 if how == "cast" else F32)
    x, start = torch.randn(2, 9, E).half().double(), exact.init_state(2)
    start.kv.normal_(std=3e6)
    expected, state = exact.step(x, start)[0], start.to(device, F32)
    x = x.to(layer.out_proj.weight)
    with torch.autocast(device, F16, enabled=how == "autocast"):
        for out in (layer.step(x, state)[0], layer.step_(x, state)):
            assert out.dtype == F16
            assert_within(out, expected, 2 * BOUNDS[F16])


@each_form
def test_the_states_are_saved_and_cast_like_the_others(name):
    state = used_pool(UNCONVOLVED[name](), 3)
    states, file = (state, linattn.models.Mamba3State(*state[:3])), io.BytesIO()
    torch.save(states, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list(map(type, loaded)) == list(map(type, states))
    torch.testing.assert_close(loaded, states, rtol=0, atol=0)
    assert [x.dtype for x in state.to(BF16)] == [F32, F32, F32, F64]


def test_a_draft_of_a_block_of_other_sizes_is_refused_and_changes_nothing():
    layer, x = UNCONVOLVED["mamba3"]().requires_grad_(False), torch.randn(2, 3, E)
    pool = used_pool(layer, 2)
    before = pool.clone()
    for options in ({"rope_fraction": 1.0}, {"mimo_rank": 2}):
        other = UNCONVOLVED["mamba3"](**options).requires_grad_(False)
        with pytest.raises((TypeError, ValueError), match="linattn"):
            layer.commit_(other.verify(x, other.init_state(2))[1], pool, [1, 1])
        assert all(map(torch.equal, pool, before))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_dim": 48}, r"head_dim must divide expand \* embed_dim, 128, got 48"),
        ({"mimo_rank": 0}, "mimo_rank must be positive, got 0"),
        ({"mimo_rank": 2, "state_size": 9}, "the MIMO form needs an even state_size, got 9"),
        ({"rope_fraction": 1.5}, "rope_fraction must cover from 2 to all 128 channels"),
        ({"state_size": 3}, "rope_fraction must cover from 2 to all 3 channels"),
    ],
)
def test_wrong_sizes_are_named(options, message):
    with pytest.raises(ValueError, match=f"linattn: {message}"):
        Mamba3(64, **options)
