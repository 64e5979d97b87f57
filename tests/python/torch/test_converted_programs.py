"""Layers with tiny features, and converted models, scripted, compiled and exported."""

import copy
from functools import partial

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, assert_within, script, short
from torch import nn

import linattn
from linattn.feature_maps import RandomFeatures
from linattn.nn import MultiheadLinearAttention, convert

CAUSAL = nn.Transformer.generate_square_subsequent_mask


@pytest.mark.parametrize("kind", ["linear", "multihead", "windowed"])
@pytest.mark.parametrize("how", ["eager", "script", "compile", "export"])
@pytest.mark.parametrize("dtype", [F32, F16], ids=short)
@torch.no_grad()
def test_layers_average_the_values_with_tiny_features(kind, how, dtype):
    options = {"feature_map": RandomFeatures(64, 256), "dtype": dtype}
    layer = {
        "linear": partial(linattn.nn.LinearAttention, is_causal=True),
        "multihead": partial(linattn.nn.MultiheadLinearAttention, batch_first=True),
        "windowed": partial(linattn.nn.WindowedAttention, window=0),
    }[kind](64, 1, **options)
    x = 6 * torch.randn(1, 9, 64, dtype=dtype)
    if kind == "multihead":
        inputs, value = (x, x, torch.ones_like(x)), layer.in_proj_weight[128:].sum(1)
    else:
        inputs, value = (x,), layer.v_proj.bias
        layer.v_proj.weight.zero_()
    expected = layer.out_proj(value).expand_as(x)
    if how == "script":
        layer = script(layer)
    elif how == "compile":
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="eager")
    elif how == "export":
        layer = torch.export.export(layer, inputs).module()
    assert_within(
        layer(*inputs)[0] if kind == "multihead" else layer(*inputs), expected, BOUNDS[dtype]
    )
    if kind == "linear" and how in ("eager", "script"):
        out, state = layer.step(x[:, :8])
        assert_within(torch.cat([out, layer.step_(x[:, 8:], state)], 1), expected, BOUNDS[dtype])


@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
def test_a_scripted_layer_under_autocast_keeps_its_features_above_zero(dtype):
    layer = linattn.nn.LinearAttention(64, 1, is_causal=True, feature_map=RandomFeatures(64, 256))
    torch.nn.init.zeros_(layer.v_proj.weight)
    with torch.autocast("cpu", dtype):
        out = script(layer)(6 * torch.randn(1, 9, 64))
    assert_within(out, layer.out_proj(layer.v_proj.bias).expand_as(out), BOUNDS[dtype])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": CAUSAL(6).T}, "must be the causal mask"),
        ({"attn_mask": torch.zeros(6, 6).bool()}, "must be the causal mask"),
        ({"attn_mask": CAUSAL(6) + torch.eye(6)}, "must be the causal mask"),
        ({"attn_mask": CAUSAL(5)}, r"must have shape \[6, 6\], got \[5, 5\]"),
        ({"key_padding_mask": torch.ones(3, 6)}, "must hold only 0 and -inf"),
    ],
)
@pytest.mark.parametrize("how", ["eager", "script", "compile"])
def test_other_masks_are_refused(options, message, how):
    layer, x = MultiheadLinearAttention(8, 2, batch_first=True), torch.randn(3, 6, 8)
    torch.compiler.reset()
    if how == "script":
        layer = script(layer)
    elif how == "compile":
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with pytest.raises((ValueError, RuntimeError), match=message):
        layer(x, x, x, **options)


@pytest.mark.parametrize("how", ["eager", "script", "compile"])
def test_a_converted_model_is_the_same_in_train_and_eval_mode(how):
    softmax = nn.Transformer(16, 2, 2, 1, 32, 0.0, batch_first=True)
    model = convert(copy.deepcopy(softmax))
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    given = (torch.randn(2, 7, 16), torch.randn(2, 5, 16))
    masks = {
        "tgt_mask": CAUSAL(5),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    trained = model(*given, **masks)
    assert (trained - softmax(*given, **masks)).abs().max() > 0.01
    given[0][1, 4:] += 5  # under the mask
    model.eval()
    if how == "script":
        model = script(model)
    elif how == "compile":  # torch's own decoder compares the mask in Python unless told
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
        masks["tgt_is_causal"] = True
    with torch.no_grad():
        assert_within(model(*given, **masks), trained, 1e-5)
