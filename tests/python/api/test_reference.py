"""The references against their definitions, and linear attention against softmax attention."""

import math

import batched_reference
import pytest
import torch
from contract import F64, RULES, assert_within, gates, random_mask, random_state, tokens
from descriptions import ATTENTION, CONV, RWKV4, SELECTIVE_SCAN
from descriptions.arguments import attention_call, without
from torch.nn.functional import elu, scaled_dot_product_attention

import linattn


@pytest.mark.parametrize("is_causal", [True, False])
def test_the_reference_is_the_weighted_mean_of_the_definition(is_causal):
    query, key, value = tokens((2, 4, 150, 8), "cpu", F64, heads=(2, 1), value_dim=5)
    mask = torch.rand(2, 150) < 0.3
    weights = 0.5 * (elu(query) + 1).repeat_interleave(2, 1) @ (elu(key) + 1).mT
    weights = (weights.tril() if is_causal else weights) * ~mask[:, None, None]
    expected = weights @ value / (weights.sum(-1, keepdim=True) + 2)
    out = linattn.reference.linear_attention(
        query, key, value, is_causal=is_causal, scale=0.5, eps=2.0, key_padding_mask=mask
    )
    assert_within(out, expected, 1e-13)


def test_the_reference_is_the_recurrence():
    query, key, value = tokens((1, 1, 70, 4), "cpu", F64)
    out, state = linattn.reference.linear_attention_with_state(
        query, key, value, feature_map="identity", normalize=False
    )
    s = torch.zeros(4, 4, dtype=F64)
    for t in range(70):
        s += torch.outer(key[0, 0, t], value[0, 0, t])
        assert_within(out[0, 0, t], query[0, 0, t] @ s / 2, 1e-12)
    assert_within(state.kv[0, 0], s, 1e-13)
    assert state.z.shape == (1, 1, 0)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("offsets", [None, [0, 2, 2, 47]], ids=["dense", "packed"])
def test_the_batched_reference_is_the_reference(rule, offsets, monkeypatch):
    monkeypatch.setattr(batched_reference, "MOST_STEPS", 4)
    batch = 1 if offsets else 3
    inputs = tokens((batch, 2, 50, 6), "cpu", F64, heads=(4, 1), value_dim=5)
    options = gates(rule, inputs) | {"key_padding_mask": random_mask((batch, 50), 0.2, "cpu")}
    if offsets:
        options["cu_seqlens"] = torch.tensor(offsets)
    for state in (None, random_state(*inputs[1:], rows=3, normalize="beta" not in options)):
        given = attention_call(inputs, state, **options)
        actual, expected = (
            ATTENTION.evaluate(given, lambda _, x: x.detach().cos(), library)
            for library in (batched_reference, linattn.reference)
        )
        for name, x in expected.items():
            assert_within(actual[name], x, 1e-13, name)


@pytest.mark.parametrize(("size", "low", "high"), [(0.1, 0.0005, 0.0008), (1.0, 0.21, 0.235)])
def test_the_gap_to_softmax_attention(device, size, low, high):
    inputs = [x * size for x in tokens((256, 1, 8, 16), device)]
    gap = linattn.linear_attention(*inputs) - scaled_dot_product_attention(*inputs)
    assert low < gap.abs().mean() < high


def test_the_reference_is_torchs_convolution():
    inputs = without(CONV.draw("cpu", (2, 9), F64, channels=5, taps=3), "state")
    theirs = torch.conv1d(
        inputs["x"].mT, inputs["weight"][:, None], inputs["bias"], padding=2, groups=5
    )
    ours = linattn.reference.causal_conv1d(**inputs)
    assert_within(ours, torch.nn.functional.silu(theirs[..., :9].mT), 1e-14)


def test_the_selective_reference_is_ssd_with_heads_of_one_channel():
    inputs = SELECTIVE_SCAN.draw("cpu", (2, 9), F64, channels=6, groups=2)
    inputs |= {"A": inputs["A"][:, :1].expand(6, 4), "dt_limit": (0.2, 0.6)}
    out, state = SELECTIVE_SCAN.call(inputs, linattn.reference)
    heads = {key: inputs[key][..., None] for key in ("x", "z")} | {"A": inputs["A"][:, 0]}
    expected = linattn.models.ssd(
        **without(inputs, "state") | heads,
        initial_states=inputs["state"][:, :, None],
        return_final_states=True,
    )
    assert_within(out, expected[0][..., 0], 1e-13)
    assert_within(state, expected[1][:, :, 0], 1e-13)


def test_the_rwkv4_reference_is_a_softmax_over_the_past():
    k, v, w, u = without(RWKV4.draw("cpu", (2, 9), F64, channels=5), "state").values()
    age = (torch.arange(9)[:, None] - 1 - torch.arange(9))[..., None]
    scores = k[:, None] + torch.where(age == -1, u, age * w).masked_fill(age < -1, -math.inf)
    expected = (scores.softmax(2) * v[:, None]).sum(2)
    assert_within(linattn.reference.rwkv4(k, v, w, u)[0], expected, 1e-14)
