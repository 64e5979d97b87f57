"""What the blocks have beyond the other layers."""

import copy
from itertools import pairwise

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, short
from layers import BLOCKS, LAYERS, UNCONVOLVED, E
from moved_layers import LENGTH, assert_every_method_gives
from torch.nn.functional import softplus

import linattn
from linattn.nn import GatedDeltaNet, Mamba2

MAMBA2_OPTIONS = {"num_heads": 3, "bias": True, "conv_bias": False, "dt_limit": (0.01, 0.03)}
MAMBA2_OPTIONS |= {"D_per_channel": True, "gate_first": False, "norm_groups": 2, "input_scale": 0.7}
MAMBA2_OPTIONS |= {"projection_scales": (0.5, 1.5, 2, 3, 0.25)}
DELTA_OPTIONS = {"allow_neg_eigval": True, "lower_bound": -2, "gate_rank": 3}
WITH_OPTIONS = {
    "delta": DELTA_OPTIONS | {"use_gate": False, "use_short_conv": False},
    "kda": DELTA_OPTIONS | {"conv_bias": True, "gate_bias": True, "gate_activation": "silu"},
    "mamba2": MAMBA2_OPTIONS | {"num_groups": 1, "use_norm": False},
}


def with_gradients(layer, out, x, upstream):
    return torch.autograd.grad(out, [x, *layer.parameters()], upstream)


@pytest.mark.parametrize("name", BLOCKS | UNCONVOLVED)
def test_masked_tokens_are_absent_whatever_they_hold(device, name):
    layer = LAYERS[name](device=device, dtype=F64)
    x, upstream = torch.randn(2, 1, 30, E, dtype=F64).to(device)
    mask = (torch.rand(1, 30) < 0.4).index_fill(1, torch.tensor([0, 29]), True).to(device)
    kept, short_x = ~mask[0], x[~mask][None].requires_grad_()
    expected, expected_state = layer.step(short_x)
    wanted = with_gradients(layer, expected, short_x, upstream[:, kept])
    x = x.masked_fill(mask[..., None], torch.nan).requires_grad_()
    stepped, state = layer.step(x, None, mask)
    for out in (layer(x, mask), stepped):
        grads = with_gradients(layer, out, x, upstream)
        for actual, alone in ((out, expected), (grads[0], wanted[0])):
            assert_within(actual[:, kept], alone, 1e-10)
            assert not actual[mask].any()
        for actual, alone in zip((*grads[1:], *state), (*wanted[1:], *expected_state), strict=True):
            assert_within(actual, alone, 1e-10)


@pytest.mark.parametrize("name", BLOCKS | UNCONVOLVED)
def test_packed_sequences_are_each_as_if_alone(device, name):
    layer, offsets = LAYERS[name](device=device, dtype=F64), [0, 2, 2, 3, 20]
    x, upstream = torch.randn(2, 1, 24, E, dtype=F64).to(device)
    x[:, 20:] = torch.nan
    x.requires_grad_()
    cu_seqlens = torch.tensor(offsets, device=device)
    start = layer.step(torch.randn(4, 5, E).to(x))[1].detach()
    alone = [layer.step(x[:, a:b], start.select([n])) for n, (a, b) in enumerate(pairwise(offsets))]
    expected = torch.cat([out for out, _ in alone], 1)
    out, state = layer.step(x, start, cu_seqlens=cu_seqlens)
    assert_within(out[:, :20], expected, 1e-10)
    assert not out[:, 20:].any()
    for actual, *rows in zip(state, *(state for _, state in alone), strict=True):
        assert_within(actual, torch.cat(rows), 1e-10)
    grads = with_gradients(layer, out, x, upstream)
    wanted = with_gradients(layer, expected, x, upstream[:, :20])
    for actual, each in zip(grads, wanted, strict=True):
        assert_within(actual, each, 1e-10)
    assert_within(layer(x, cu_seqlens=cu_seqlens)[:, 3:20], layer(x[:, 3:20]), 1e-10)


@pytest.mark.parametrize("name", BLOCKS | UNCONVOLVED)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_half_precision_is_near_float64(device, name, dtype, how):
    exact = LAYERS[name](dtype=dtype).double()
    layer = copy.deepcopy(exact).to(device, dtype if how == "cast" else F32)
    x, upstream = torch.randn(2, 2, 40, E).to(dtype).double()
    leaf = x.to(layer.out_proj.weight).requires_grad_()
    with torch.autocast(device, dtype, enabled=how == "autocast"):
        out = layer(leaf)
    expected = exact(x.requires_grad_())
    assert out.dtype == dtype
    assert_within(out, expected, 2 * BOUNDS[dtype])
    grads = with_gradients(layer, out, leaf, upstream.to(out))
    wanted = with_gradients(exact, expected, x, upstream)
    for i, (actual, each) in enumerate(zip(grads, wanted, strict=True)):
        assert_within(actual, each, 6 * BOUNDS[dtype], f"gradient {i}")


@pytest.mark.parametrize("how", ["cast", "autocast"])
@torch.no_grad()
def test_float16_mamba2_does_not_overflow_before_its_norm(device, how):
    exact = BLOCKS["mamba2"](dtype=F16).double()
    exact.A_log.fill_(-12)
    exact.dt_bias.fill_(30)
    x = (4 * torch.randn(1, 1, E)).half().double().expand(1, 2048, E)
    expected, final = exact.step(x)
    assert final.kv.abs().max() > 2 * torch.finfo(F16).max
    layer = copy.deepcopy(exact).to(device, F16 if how == "cast" else F32)
    x = x.to(layer.out_proj.weight)
    with torch.autocast(device, F16, enabled=how == "autocast"):
        assert_within(layer(x), expected, 3 * BOUNDS[F16])
        state = layer.step(x[:, 1:])[1]
        assert_within(layer.step_(x[:, :1], state), expected[:, -1:], 3 * BOUNDS[F16])


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_float16_reads_a_state_beyond_its_range(device, name, how):
    exact = BLOCKS[name](dtype=F16).double()
    torch.nn.init.constant_(exact.A_log, -4)
    layer = copy.deepcopy(exact).to(device, F16 if how == "cast" else F32)
    x, upstream = torch.randn(2, 2, 9, E).half().double()
    start = exact.init_state(2)
    start.kv.copy_(3e6 * torch.randn(start.kv.shape))
    leaf, state = x.to(layer.out_proj.weight).requires_grad_(), layer.init_state(2)
    state.kv.copy_(start.kv)
    expected = exact.step(x.requires_grad_(), start)[0]
    with torch.autocast(device, F16, enabled=how == "autocast"):
        out = layer.step(leaf, state)[0]
        with torch.no_grad():
            first = layer.step_(leaf[:, :1], state.clone())
    assert out.dtype == first.dtype == F16
    assert_within(out, expected, 2 * BOUNDS[F16])
    assert_within(first, expected[:, :1], 2 * BOUNDS[F16])
    grads = with_gradients(layer, out, leaf, upstream.to(out))
    assert_within(grads[0], with_gradients(exact, expected, x, upstream)[0], 6 * BOUNDS[F16])


def test_float16_delta_rule_scales_only_values_that_could_overflow(device, monkeypatch):
    """Nearly parallel keys with opposite values build a state far larger than any value."""
    layer, length = GatedDeltaNet(E, 1, head_dim=2, device=device, dtype=F16), 400
    sign = 1 - 2 * (torch.arange(length) % 2.0)
    ones = torch.ones(length)
    mixed = torch.stack([0 * ones, ones, ones, sign / 8, 6e4 * sign, sign], 1)[None].half()
    gates = (torch.full((1, length, 1), -99.0), torch.full((1, length, 1), 99.0))  # no decay, β = 1
    on_cpu = copy.deepcopy(layer).cpu()
    expected = on_cpu._recur(mixed.double(), tuple(x.double() for x in gates), None, True)
    assert expected[0][..., 0].abs().max() > 2e5

    dtypes = []

    def recording(q, k, v, *args, **options):
        dtypes.append(v.dtype)
        return linattn.models.gated_delta_rule(q, k, v, *args, **options)

    monkeypatch.setattr(linattn.nn._gated_delta_net, "gated_delta_rule", recording)
    actual = layer._recur_in_range(mixed.to(device), tuple(x.to(device) for x in gates), None, True)
    assert dtypes == [F16]
    for x, y in zip(actual, expected, strict=True):
        for channel in (0, 1):
            assert_within(x[..., channel], y[..., channel], 2 * BOUNDS[F16])


def test_float16_bounds_the_values_of_a_reflecting_key(device):
    """With β = 2, values of alternating sign add up, and outgrow their norm over the tokens."""
    layer = GatedDeltaNet(E, 1, head_dim=1, allow_neg_eigval=True, device=device, dtype=F16)
    ones, sign = torch.ones(400), 1 - 2 * (torch.arange(400) % 2.0)
    mixed = torch.stack([ones, ones, 200 * sign], 1)[None]
    gates = (torch.full((1, 400, 1), -99.0), torch.full((1, 400, 1), 99.0))
    out, _ = layer._recur_in_range(
        mixed.to(device, F16), tuple(x.to(device) for x in gates), None, False
    )
    assert_within(out.flatten(), 400 * sign * torch.arange(1, 401), 2 * BOUNDS[F16])


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
@pytest.mark.parametrize("how", ["cast", "autocast"])
@torch.no_grad()
def test_the_options_work_in_half_precision(device, name, dtype, how):
    exact = BLOCKS[name](dtype=dtype, **WITH_OPTIONS[name]).double()
    layer = copy.deepcopy(exact).to(device, dtype if how == "cast" else F32)
    x = torch.randn(2, LENGTH, E).to(dtype).double()
    with torch.autocast(device, dtype, enabled=how == "autocast"):
        rounded = x.to(layer.out_proj.weight)
        assert layer(rounded).dtype == dtype
        assert_every_method_gives(layer, rounded, exact(x), 2 * BOUNDS[dtype])


@pytest.mark.parametrize("name", BLOCKS)
@torch.no_grad()
def test_the_options_need_no_break_in_a_graph(name):
    layer, x = BLOCKS[name](**WITH_OPTIONS[name]), torch.randn(2, 5, E)

    def both(x, state):
        return layer(x), layer.step_(x, state)

    for out in torch.compile(both, backend="eager", fullgraph=True)(x, layer.init_state(2)):
        assert_within(out, layer(x), 1e-5)


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("conv_size", [1, 8])
@torch.no_grad()
def test_the_smallest_and_largest_convolution(device, name, conv_size):
    layer = BLOCKS[name](conv_size=conv_size, device=device)
    x, state = torch.randn(2, 10, E, device=device), layer.init_state(2)
    assert state.conv.size(2) == conv_size - 1
    assert_within(torch.cat([layer.step_(y, state) for y in x.split(1, 1)], 1), layer(x), 1e-5)


@pytest.mark.parametrize(
    ("make", "smallest_rate"),
    [
        (lambda **like: GatedDeltaNet(4, 512, head_dim=2, **like), 0),
        (lambda **like: GatedDeltaNet(4, 512, head_dim=2, decay="channel", **like), 1),
        (lambda **like: Mamba2(4, expand=128, head_dim=1, state_size=2, **like), 1),
    ],
    ids=list(BLOCKS),
)
def test_the_initialisation_is_the_papers_also_from_the_meta_device(make, smallest_rate):
    layer = make(device="meta", dtype=F64)
    assert all(x.is_meta and x.dtype == F64 for x in layer.parameters())
    layer.to_empty(device="cpu").requires_grad_(False)
    for x in layer.parameters():
        x.fill_(torch.nan)
    layer.reset_parameters()
    for each in (layer, make()):
        assert all(x.isfinite().all() for x in each.parameters())
        rate, step = each.A_log.exp(), softplus(each.dt_bias)
        assert smallest_rate < rate.min() < smallest_rate + 0.5
        assert 15.5 < rate.max() <= 16
        assert 0.00099 < step.min() < 0.008 < step.median() < 0.013 < step.max() < 0.101
        assert each.norm.weight.eq(1).all()
        assert getattr(each, "D", torch.ones(1)).eq(1).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: GatedDeltaNet(8, 3),
            "without head_dim, num_heads must divide embed_dim, 8, got 3",
        ),
        (lambda: GatedDeltaNet(8, 0), "num_heads must be positive, got 0"),
        (lambda: GatedDeltaNet(8, 2, num_value_heads=3), "num_value_heads must be a multiple"),
        (lambda: GatedDeltaNet(8, 2, head_dim=2000), "head_dim must be from 1 to 1024, got 2000"),
        (lambda: GatedDeltaNet(8, 2, conv_size=0), "conv_size must be positive, got 0"),
        (lambda: GatedDeltaNet(8, 2, decay="token"), "decay must be 'head' or 'channel'"),
        (lambda: GatedDeltaNet(8, 2, lower_bound=1), "lower_bound must be finite and not positive"),
        (lambda: GatedDeltaNet(8, 2, gate_activation="relu"), "gate_activation must be 'silu' or"),
        (lambda: GatedDeltaNet(8, 2, gate_rank=0), "gate_rank must be positive, got 0"),
        (lambda: GatedDeltaNet(8, 2, use_gate=False, gate_bias=True), "gate_bias .* need use_gate"),
        (
            lambda: GatedDeltaNet(8, 2, use_short_conv=False, conv_bias=True),
            "conv_bias needs use_short_conv",
        ),
        (lambda: Mamba2(64, expand=3, num_heads=2), "num_heads and expand give different widths"),
        (lambda: Mamba2(64, dt_limit=(1, 0)), "dt_limit must be in order"),
        (lambda: Mamba2(64, dt_limit=0.1), "dt_limit must be two numbers"),
        (lambda: Mamba2(64, norm_groups=3), "norm_groups must divide the inner width, 128, got 3"),
        (lambda: Mamba2(64, projection_scales=[1, 2]), "projection_scales must be five numbers"),
        (lambda: Mamba2(8), r"head_dim must divide expand \* embed_dim, 16, got 64"),
        (lambda: Mamba2(64, num_groups=3), "num_groups must divide the 2 heads, got 3"),
        (lambda: Mamba2(64, state_size=0), "state_size must be from 1 to 1024, got 0"),
        (lambda: Mamba2(64, expand=1.5), "expand must be an int, got 1.5"),
        (
            lambda: Mamba2(32)(torch.zeros(3, 32)),
            r"x must have shape \[B, T, 32\], got .*\[3, 32\]",
        ),
        (lambda: Mamba2(32)(torch.zeros(1, 3, 32), torch.zeros(1, 3)), "key_padding_mask .* bool"),
        (lambda: Mamba2(32).step(torch.zeros(1, 3, 32), (1, 2)), "state must be a LayerState"),
    ],
)
def test_misuse_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=f"linattn: {message}"):
        make()


def operators_in(run):
    with torch.profiler.profile(acc_events=True) as profile:
        result = run()
    return result, {x.name for x in profile.events()}


@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=short)
@pytest.mark.parametrize(
    "options", [{}, {"num_groups": 2}, MAMBA2_OPTIONS], ids=["1", "2", "options"]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_mamba2_steps_in_one_call_unless_a_hook_watches(dtype, options, mode):
    layer = Mamba2(E, head_dim=8, state_size=12, dtype=dtype, **options)
    torch.nn.init.normal_(layer.D)
    x, mask = torch.randn(3, 1, E, dtype=dtype), torch.tensor([[False], [True], [False]])
    with mode():
        pool = layer.step(torch.randn(5, 4, E, dtype=dtype))[1]

        def step():
            state = pool.clone()
            outs = [layer.step_(x, state, mask, torch.tensor(y)) for y in ([4, 0, -1], [2, 1, 4])]
            snapshots = {"snapshot_at": [1, -1], "snapshot_slots": [3, -1]}
            row = x.transpose(0, 1)
            outs.append(layer.step_(row, state, None, [0, 1], [0, 2, 3], [-1, 4], **snapshots))
            return *outs, *state

        together, names = operators_in(step)
        assert "linattn::_mamba2_step" in names
        for module in (layer.conv1d, layer.norm):
            seen = []
            with module.register_forward_hook(lambda *_, seen=seen: seen.append(1)):
                apart = step()
            assert len(seen) == 3
            assert all(map(torch.equal, together, apart))


def test_autograd_notices_that_mamba2_overwrote_a_saved_state():
    layer = Mamba2(E, head_dim=8, state_size=12)
    state, weight = layer.init_state(1), torch.ones((), requires_grad=True)
    losses = [(field * weight).sum() for field in state]
    with torch.no_grad():
        layer.step_(torch.randn(1, 1, E), state)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("projected", (1, 42), "in_proj's output must have 3 dimensions"),
        ("projected", (1, 1, 41), "in_proj's output must have shape"),
        ("conv_state", (1, 27, 3), "state must have shape"),
        ("kv", (2, 8, 6), "state.kv must have 4 dimensions"),
        ("kv", (1, 2, 0, 6), "channels do not fit"),
        ("kv", (1, 2, 7, 6), "channels do not fit"),
        ("conv_weight", (28, 4), "conv1d.weight must have 3 dimensions"),
    ],
)
def test_mamba2s_one_call_refuses_a_wrong_shape(name, shape, message):
    shapes = {"projected": (1, 1, 42), "conv_state": (1, 28, 3), "kv": (1, 2, 8, 6)}
    shapes |= {"conv_weight": (28, 1, 4), "conv_bias": (28,), "A_log": (2,), "D": (2,)}
    shapes |= {"dt_bias": (2,), "norm_weight": (12,), name: shape}
    tensors = [torch.randn(x) for x in shapes.values()]
    before = [x.clone() for x in tensors]
    with pytest.raises(ValueError, match=message):
        torch.ops.linattn._mamba2_step(*tensors, None, None, 1e-5, None)
    assert all(map(torch.equal, tensors, before))
