"""The reference against the definition, and linear attention against softmax attention."""

import batched_reference
import pytest
import torch
from contract import F64, RULES, assert_within, evaluate, gates, random_mask, random_state, tokens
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
        actual, expected = (
            evaluate(library, inputs, state, lambda _, x: x.detach().cos(), options)
            for library in (batched_reference, linattn.reference)
        )
        for name, x in expected.items():
            assert_within(actual[name], x, 1e-13, name)


@pytest.mark.parametrize(("size", "low", "high"), [(0.1, 0.0005, 0.0008), (1.0, 0.21, 0.235)])
def test_the_gap_to_softmax_attention(device, size, low, high):
    inputs = [x * size for x in tokens((256, 1, 8, 16), device)]
    gap = linattn.linear_attention(*inputs) - scaled_dot_product_attention(*inputs)
    assert low < gap.abs().mean() < high
