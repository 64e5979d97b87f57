"""Windowed attention against its definition, softmax attention and linear attention."""

import math

import pytest
import torch
from contract import F16, F64, assert_within, every_dtype, short, tokens
from torch.nn.functional import scaled_dot_product_attention
from window_definition import assert_same, by_definition, masked_inputs

import linattn
from linattn import windowed_attention
from linattn.feature_maps import Taylor

pytestmark = pytest.mark.beyond_emulation


@every_dtype
@pytest.mark.parametrize("window", [150, 151, 10**9, 10**30, math.inf])
def test_a_whole_window_is_softmax_attention(device, dtype, window):
    assert_same(
        lambda *qkv: windowed_attention(*qkv, window=window),
        lambda *qkv: scaled_dot_product_attention(*qkv, is_causal=True),
        tokens((2, 2, 150, 16), device, dtype),
    )


@every_dtype
@pytest.mark.parametrize(
    "options", [{}, {"eps": 30.0}, {"feature_map": "relu", "eps": 0.0}], ids=short
)
def test_no_window_is_linear_attention(device, dtype, options):
    assert_same(
        lambda *qkv: windowed_attention(*qkv, window=0, **options),
        lambda *qkv: linattn.reference.linear_attention(*qkv, is_causal=True, **options),
        tokens((2, 2, 150, 16), device, dtype),
    )


@pytest.mark.parametrize("window", [0, 1, 5, 64, 70])
@pytest.mark.parametrize(
    ("heads", "options"),
    [((2, 2), {}), ((4, 1), {"softmax_scale": 0.7}), ((1, 2), {"feature_map": Taylor(8, None)})],
    ids=["plain", "shared-keys", "shared-queries"],
)
def test_the_definition(device, window, heads, options):
    inputs, mask = masked_inputs(200, device, heads=heads)
    options = options | {"window": window, "key_padding_mask": mask, "eps": 3.0}
    assert_same(
        lambda q, k, v, w: windowed_attention(q, k, v, linear_log_weight=w, **options),
        lambda *given: by_definition(*given, **options),
        [*inputs, torch.tensor([-3.0, 0.5], dtype=F64, device=device)],
    )


def test_extreme_scores_and_weights_stay_finite_and_right(device):
    query, key, value = tokens((1, 2, 90, 16), device)
    band = torch.ones(90, 90, dtype=torch.bool, device=device).tril().triu(-7)
    assert_same(
        lambda *qkv: windowed_attention(*qkv, window=8, linear_log_weight=-math.inf),
        lambda *qkv: scaled_dot_product_attention(*qkv, attn_mask=band),
        [query * 10 - 30, key + 3, value],  # scores far below what exp can hold
        1e-3,
    )
    far_only = linattn.linear_attention(
        query[:, :, 8:], key[:, :, :-8], value[:, :, :-8], is_causal=True
    )
    out = windowed_attention(query, key, value, window=8, linear_log_weight=200.0)
    assert_within(out[:, :, 8:], far_only, 1e-5)
    assert_within(
        out[:, :, :8],
        scaled_dot_product_attention(query, key, value, is_causal=True)[:, :, :8],
        1e-5,
    )


def test_a_tensor_as_softmax_scale_gets_its_gradient(device):
    inputs, mask = masked_inputs(20, device)
    options = {"window": 5, "key_padding_mask": mask, "linear_log_weight": 0.0}
    weight = torch.zeros(2, dtype=F64, device=device)
    assert_same(
        lambda scale: windowed_attention(*inputs, softmax_scale=scale, **options),
        lambda scale: by_definition(
            *inputs, weight, softmax_scale=scale, window=5, key_padding_mask=mask
        ),
        [torch.tensor(0.3, dtype=F64, device=device)],
    )


def test_float16_does_not_overflow(device):
    x = torch.full((1, 1, 4096, 64), 2, dtype=F16, device=device)
    assert torch.equal(windowed_attention(x, x, x, window=64), x)
