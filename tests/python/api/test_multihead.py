"""MultiheadLinearAttention and convert, in torch's own layers."""

import copy

import pytest
import torch
from contract import assert_within, script
from torch import nn

import linattn
from linattn.feature_maps import RandomFeatures
from linattn.nn import MultiheadLinearAttention, convert

CAUSAL = nn.Transformer.generate_square_subsequent_mask


def by_definition(layer, query, key, value, **options):
    """On batch-first input."""
    packed = layer.in_proj_weight
    weights = (
        [getattr(layer, f"{x}_proj_weight") for x in "qkv"] if packed is None else packed.chunk(3)
    )
    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    heads = [
        nn.functional.linear(*given).unflatten(2, (layer.num_heads, -1)).transpose(1, 2)
        for given in zip((query, key, value), weights, biases, strict=True)
    ]
    return layer.out_proj(
        linattn.reference.linear_attention(*heads, **options).transpose(1, 2).flatten(2)
    )


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 5, "vdim": 7}])
def test_it_loads_the_state_dict_and_attends_across(device, batch_first, options):
    original = nn.MultiheadAttention(8, 2, batch_first=batch_first, device=device, **options)
    for parameter in original.parameters():
        nn.init.normal_(parameter, std=0.4)
    layer = MultiheadLinearAttention(8, 2, batch_first=batch_first, device=device, **options)
    layer.load_state_dict(original.state_dict())
    inputs = [
        torch.randn(3, *size, device=device) for size in ((4, 8), (6, layer.kdim), (6, layer.vdim))
    ]
    mask = torch.rand(3, 6, device=device) < 0.3
    expected = by_definition(original, *inputs, key_padding_mask=mask)
    additive = torch.zeros(3, 6, device=device).masked_fill(mask, -torch.inf)
    assert_within(layer(*(x[0] for x in inputs), mask[0])[0], expected[0], 1e-5)
    for prepare in (copy.copy, script):
        candidate = prepare(layer)
        out, weights = candidate(
            *(x if batch_first else x.transpose(0, 1) for x in inputs), additive
        )
        assert weights is None
        assert out.is_contiguous()
        assert_within(out if batch_first else out.transpose(0, 1), expected, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"is_causal": True, "attn_mask": torch.zeros(6, 6)},  # trusted
        {"attn_mask": CAUSAL(6)},
        {"attn_mask": CAUSAL(6).isinf()},
        {"attn_mask": CAUSAL(6).clamp(min=-1e4).expand(6, 6, 6)},
    ],
)
def test_causal_masks(options):
    layer, x = MultiheadLinearAttention(8, 2, batch_first=True), torch.randn(3, 6, 8)
    assert_within(layer(x, x, x, **options)[0], by_definition(layer, x, x, x, is_causal=True), 1e-5)


def test_what_it_cannot_do_is_named():
    for option in ("add_bias_kv", "add_zero_attn"):
        with pytest.raises(ValueError, match=f"{option} is not supported"):
            MultiheadLinearAttention(8, 2, **{option: True})
    layer = MultiheadLinearAttention(8, 2, batch_first=True)
    nested = torch.nested.nested_tensor([torch.zeros(2, 8), torch.zeros(3, 8)], layout=torch.jagged)
    with pytest.raises(TypeError, match="nested tensors are not supported"):
        layer(nested, nested, nested)


@pytest.mark.parametrize("how", [lambda layer: layer, script], ids=["eager", "script"])
@torch.no_grad()
def test_dropout_has_the_mean_and_variance_of_torchs(how):
    """Zero queries and keys weigh all values equally under both attentions."""
    theirs = nn.MultiheadAttention(8, 2, 0.3, batch_first=True)
    ours = how(convert(copy.deepcopy(theirs)))
    value = (1 + torch.randn(1, 5, 8)).expand(8000, 5, 8)
    zeros = torch.zeros_like(value)
    actual, expected = (torch.std_mean(x(zeros, zeros, value)[0], 0) for x in (ours, theirs))
    for x, wanted in zip(actual, expected, strict=True):
        assert_within(x, wanted, 0.03)
    assert_within(*(x.eval()(zeros, zeros, value)[0] for x in (ours, theirs)), 1e-5)


def test_initialisation_is_torchs():
    layer, original = MultiheadLinearAttention(8, 2), nn.MultiheadAttention(8, 2)
    for each in (layer, original):
        torch.manual_seed(1)
        each._reset_parameters()
    assert torch.equal(layer.in_proj_weight, original.in_proj_weight)
    assert not layer._qkv_same_embed_dim


def transformer(dropout=0.0):
    return nn.Transformer(16, 2, 2, 1, 32, dropout, batch_first=True)


def test_convert_keeps_parameters_and_hooks():
    model, calls = transformer(dropout=0.1), []
    parameters, names = list(model.parameters()), list(model.state_dict())
    model.encoder.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    assert convert(model) is model
    model(torch.randn(1, 5, 16), torch.randn(1, 3, 16))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (list(model.state_dict()), calls) == (names, [1])
    assert sum(isinstance(x, MultiheadLinearAttention) for x in model.modules()) == 4


def test_convert_gives_each_layer_its_own_feature_map():
    model = convert(
        transformer().double(), feature_map=nn.Sequential(nn.Linear(8, 4), nn.Softplus())
    )
    first, second = (layer.self_attn.feature_map[0].weight for layer in model.encoder.layers)
    model.encoder(torch.randn(1, 5, 16).double())[..., 0].sum().backward()
    assert not torch.equal(first.grad, second.grad)


class Custom(nn.MultiheadAttention):
    pass


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (
            nn.MultiheadAttention(8, 2, add_zero_attn=True),
            {},
            "add_zero_attn is not supported, but 1 has",
        ),
        (Custom(8, 2), {}, "cannot convert 1, since Custom is a subclass"),
        (nn.Identity(), {"feature_map": 3}, "feature_map must be a name or a callable"),
        (nn.Identity(), {"feature_map": "gelu"}, "feature_map must be 'elu', .* got 'gelu'"),
        (nn.Identity(), {"feature_map": "l2norm"}, "needs non-negative features"),
        (nn.Identity(), {"eps": -1.0}, "eps must be finite and not negative"),
        (nn.Identity(), {"scale": float("inf")}, "scale must be finite"),
        (
            nn.Identity(),
            {"scale": nn.Parameter(torch.ones(()))},
            "scale is a constant, but got a tensor",
        ),
        (nn.MultiheadAttention(1025, 1), {}, "last size must be from 1 to 1024, got 1025"),
        (nn.Identity(), {"feature_map": nn.Linear(4, 1025)}, "last size must be from 1 to 1024"),
        (
            nn.MultiheadAttention(8, 1),
            {"feature_map": RandomFeatures(4, 6)},
            "take 1's 1 heads of size 8",
        ),
        (
            nn.MultiheadAttention(8, 1),
            {"feature_map": nn.Linear(4, 4)},
            "take 1's 1 heads of size 8",
        ),
    ],
)
def test_a_refused_conversion_changes_nothing(second, options, message):
    model = nn.ModuleList([nn.MultiheadAttention(8, 2), second])
    with pytest.raises((TypeError, ValueError), match=message):
        convert(model, **options)
    assert type(model[0]) is nn.MultiheadAttention
    assert vars(model[0]).keys() == vars(nn.MultiheadAttention(8, 2)).keys()
    assert convert(model[0], feature_map="relu").feature_map == "relu"


def test_convert_needs_something_to_convert():
    assert isinstance(convert(nn.MultiheadAttention(8, 2)), MultiheadLinearAttention)
    with pytest.raises(ValueError, match=r"found no nn\.MultiheadAttention in Linear"):
        convert(nn.Linear(2, 2))
