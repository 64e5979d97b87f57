from functools import partial

import pytest
import torch
from contract import assert_within

import linattn
from linattn.nn import LinearAttention

LAYERS = {
    "plain": {},
    "shared-heads": {"num_kv_heads": 2, "bias": False},
    "bare": {"feature_map": "l2norm", "normalize": False, "scale": 2},
    "module-map": {"feature_map": torch.nn.Softplus()},
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("is_causal", [True, False])
def test_forward_is_the_reference_between_projections(device, name, is_causal):
    layer = LinearAttention(32, 4, is_causal=is_causal, device=device, **LAYERS[name])
    x = torch.randn(1, 20, 32, device=device)
    arguments = {
        "key_padding_mask": torch.rand(1, 20, device=device) < 0.2,
        "cu_seqlens": torch.tensor([0, 8, 20], device=device),
    }
    options = {k: v for k, v in LAYERS[name].items() if k not in ("num_kv_heads", "bias")}
    inputs = [
        projection(x).unflatten(2, (-1, 8)).transpose(1, 2)
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    ]
    out = linattn.reference.linear_attention(*inputs, is_causal=is_causal, **arguments, **options)
    assert_within(layer(x, **arguments), layer.out_proj(out.transpose(1, 2).flatten(2)), 1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_steps_continue_forward(device, name):
    layer = LinearAttention(32, 4, is_causal=True, device=device, **LAYERS[name])
    x = torch.randn(2, 20, 32, device=device, requires_grad=True)
    whole = layer(x)
    first, state = layer.step(x[:, :12])
    second, _ = layer.step(x[:, 12:], state)
    stepped = torch.cat([first, second], 1)
    assert_within(stepped, whole, 1e-5)
    assert_within(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (stepped, whole)), 1e-5)
    with torch.no_grad():
        decoded = [layer.step_(x[:, t : t + 1], state) for t in range(12, 20)]
    assert_within(torch.cat(decoded, 1), whole[:, 12:], 1e-5)


@pytest.mark.parametrize("shape", [(0, 5, 8), (2, 0, 8)])
def test_empty_input(shape):
    assert LinearAttention(8, 2, is_causal=True)(torch.zeros(shape)).shape == shape


def test_the_state_dict_holds_the_four_projections():
    names = {f"{p}_proj.{kind}" for p in ("q", "k", "v", "out") for kind in ("weight", "bias")}
    assert set(LinearAttention(8, 2, is_causal=True).state_dict()) == names


def test_misuse():
    layer = LinearAttention(8, 2, is_causal=False)
    with pytest.raises(RuntimeError, match="is_causal=True"):
        layer.step(torch.zeros(1, 1, 8))
    with pytest.raises(RuntimeError, match="is_causal=True"):
        layer.step_(torch.zeros(1, 1, 8), linattn.State.zeros(1, 2, 4, 4))
    with pytest.raises(ValueError, match=r"x must have shape \[B, T, 8\], got \[3, 8\]"):
        layer(torch.zeros(3, 8))
    with pytest.raises(ValueError, match="num_heads must divide embed_dim, 8, got 3"):
        LinearAttention(8, 3, is_causal=True)
    with pytest.raises(ValueError, match="num_kv_heads must divide num_heads, 4, got 3"):
        LinearAttention(8, 4, is_causal=True, num_kv_heads=3)
    with pytest.raises(TypeError, match="is_causal"):
        LinearAttention(8, 2)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (partial(LinearAttention, is_causal=True), ["scale", "eps"]),
        (linattn.nn.MultiheadLinearAttention, ["scale", "eps"]),
        (
            partial(linattn.nn.WindowedAttention, window=2),
            ["softmax_scale", "eps", "linear_log_weight"],
        ),
    ],
    ids=["linear", "multihead", "windowed"],
)
@pytest.mark.parametrize("grad_mode", [True, False])
def test_a_parameter_is_refused_where_a_float_is_kept(make, names, grad_mode):
    for name in names:
        message = f"{name} is a constant, but got a tensor"
        with torch.set_grad_enabled(grad_mode), pytest.raises(TypeError, match=message):
            make(8, 2, **{name: torch.nn.Parameter(torch.tensor(0.5))})
        assert torch.as_tensor(getattr(make(8, 2, **{name: torch.tensor(0.5)}), name)).eq(0.5).all()
