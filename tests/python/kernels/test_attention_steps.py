"""Attention's steps, states stored with V before K, and calls of a few tokens."""

import math

import pytest
import torch
from contract import (
    F64,
    RULES,
    assert_within,
    every_dtype,
    gates,
    random_mask,
    random_state,
    short,
    tokens,
)
from descriptions.attention import check, check_decode

import linattn

every_rule = pytest.mark.parametrize("rule", ["plain", *RULES])


def values_first(state):
    return linattn.State(state.kv.mT.contiguous().mT, state.z)


def test_slots_with_a_feature_map_of_ones_own(device):
    inputs = tokens((2, 1, 1, 8), device)
    for feature_map in (torch.exp, linattn.feature_maps.RandomFeatures(8, 8).to(device)):
        state = random_state(*inputs[1:])
        pool = state.select([1, 1, 0])
        expected = linattn.decode_step(*inputs, state, feature_map=feature_map)
        slots = torch.tensor([2, 0], device=device)
        out = linattn.decode_step(*inputs, pool, feature_map=feature_map, slots=slots)
        assert torch.equal(out, expected)


@every_rule
@pytest.mark.parametrize("sizes", [(1, 5), (5, 1), (60, 100), (128, 64), (150, 9)], ids=short)
def test_a_state_with_values_first(device, rule, sizes):
    inputs = tokens((2, 2, 3, sizes[0]), device, heads=(4, 1), value_dim=sizes[1])
    options = gates(rule, inputs) | {"key_padding_mask": random_mask((2, 3), 0.3, device)}
    state = random_state(*inputs[1:], normalize="beta" not in options)
    memory = state.kv.new_full((2, 2, sizes[1] + 2, sizes[0] + 3), math.nan)
    kv = memory[:, :, 1:-1, 1:-2].mT.copy_(state.kv)
    check_decode(inputs, (kv, state.z), **options)
    assert memory.isnan().sum() == memory.numel() - kv.numel()


@every_rule
@pytest.mark.parametrize("stored", [linattn.State.clone, values_first], ids=["K first", "V first"])
def test_a_state_with_panels_of_every_width(device, rule, stored):
    """On the CPU, 215 columns are 8, 4 and 1 vectors of AVX-512, and part of one."""
    inputs = tokens((1, 1, 2, 215), device, heads=(2, 1))
    options = gates(rule, inputs)
    state = random_state(*inputs[1:], normalize="beta" not in options)
    check_decode(inputs, stored(state), **options)


@every_dtype
def test_values_first_in_every_dtype(device, dtype):
    inputs = tokens((1, 2, 2, 24), device, dtype)
    check_decode(inputs, values_first(random_state(*inputs[1:])))


@every_rule
@pytest.mark.parametrize("length", [1, 4, 6, 7])
def test_a_few_tokens(device, rule, length):
    inputs = tokens((2, 2, length, 20), device, F64, heads=(4, 1), value_dim=9)
    options = gates(rule, inputs) | {"key_padding_mask": random_mask((2, length), 0.3, device)}
    state = random_state(*inputs[1:], normalize="beta" not in options)
    wide = torch.cat([state.kv, state.kv], 3)[..., :9]
    for start in (None, state, (wide, state.z), values_first(state)):
        check(inputs, start, floor=1, **options)
    assert torch.equal(state.kv, wide)


@every_rule
def test_a_few_tokens_in_each_packed_sequence(device, rule):
    inputs = tokens((1, 2, 14, 8), device)
    options = gates(rule, inputs) | {"cu_seqlens": torch.tensor([0, 1, 1, 7, 11], device=device)}
    check(inputs, random_state(*inputs[1:], rows=4, normalize="beta" not in options), **options)


def test_a_gradient_through_the_state_alone(device):
    def key_grad(library):
        torch.manual_seed(0)
        inputs = [x.requires_grad_() for x in tokens((1, 2, 9, 4), device)]
        state = library.linear_attention_with_state(*inputs)[1]
        return torch.autograd.grad(state.z.square().sum(), inputs[1])[0]

    assert_within(key_grad(linattn), key_grad(linattn.reference), 1e-5)
