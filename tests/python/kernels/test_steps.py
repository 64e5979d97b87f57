"""Steps on a pool of states, states stored with V before K, and calls of a few tokens."""

import math
import re

import pytest
import torch
from contract import (
    BF16,
    DTYPES,
    F32,
    F64,
    RULES,
    check,
    check_decode,
    gates,
    random_mask,
    random_state,
    short,
    tokens,
)
from conv_contract import operands

import linattn

every_rule = pytest.mark.parametrize("rule", ["plain", *RULES])


def values_first(state):
    return linattn.State(state.kv.mT.contiguous().mT, state.z)


def attention_step(device, dtype, rule="plain", layout=lambda state: state, **options):
    """A step on 4 sequences, their token tensors and a pool of 6 rows."""
    inputs = tokens((4, 2, 1, 20), device, dtype, heads=(4, 1), value_dim=70)
    options |= gates(rule, inputs)
    pool = layout(random_state(*inputs[1:], rows=6, normalize="beta" not in options))
    return (
        lambda state, **more: linattn.decode_step(*inputs, state, **options, **more),
        inputs,
        pool,
    )


def conv_step(device, dtype):
    x, weight, bias, pool = operands((4, 1, 12), 4, device, dtype, rows=6)

    def step(state, **more):
        return linattn.causal_conv1d_step(x, weight, bias, *state, activation="silu", **more)

    return step, [x], [pool]


STEPS = {
    "attention": attention_step,
    "kda": lambda *given: attention_step(*given, "delta+channel"),
    "v-first": lambda *given: attention_step(*given, "token", values_first),
    "conv": conv_step,
}
every_step = pytest.mark.parametrize("make", STEPS.values(), ids=STEPS)


@every_step
@pytest.mark.parametrize(
    ("dtype", "integers"), [(F32, torch.int64), (BF16, torch.int32)], ids=short
)
def test_each_sequence_takes_its_slot(device, make, dtype, integers):
    step, inputs, pool = make(device, dtype)
    for x in inputs:
        x[1] = math.nan
    slots = torch.tensor([5, -1, 0, 2], device=device, dtype=integers).repeat_interleave(2)[::2]
    mask = torch.tensor([[False], [False], [True], [False]], device=device)
    before = [x.clone() for x in pool]
    alone = [x.clone()[[5, 1, 0, 2]] for x in pool]
    alone = values_first(linattn.State(*alone)) if pool[0].stride(-1) != 1 else alone
    expected = step(alone, key_padding_mask=mask)
    out = step(pool, key_padding_mask=mask, slots=slots)
    assert torch.equal(out[[0, 2, 3]], expected[[0, 2, 3]])
    assert not out[1].any()
    for now, old, own in zip(pool, before, alone, strict=True):
        assert torch.equal(now[[5, 2]], own[[0, 3]])
        assert torch.equal(now[[0, 1, 3, 4]], old[[0, 1, 3, 4]])


@every_step
def test_all_may_be_skipped_even_in_an_empty_pool(device, make):
    step, _, pool = make(device, F32)
    slots = torch.tensor([-1, -1, -5, -(2**40)], device=device)
    assert not step([x[:0] for x in pool], slots=slots).any()


@every_step
@pytest.mark.parametrize(
    ("slots", "error", "message"),
    [
        ([0, 3, 1, 3], ValueError, "slots must not repeat, got 3 twice"),
        ([0, 1, 2, 6], ValueError, "slots must be below the state's 6 rows, got 6"),
        ([0, 1, 2], ValueError, "slots must have shape [B] = [4], got [3]"),
        ([0.0, 1, 2, 3], TypeError, "slots must be int32 or int64, got float32"),
        ([True] * 4, TypeError, "slots must be int32 or int64, got bool"),
        (None, ValueError, "must have shape [N, "),
    ],
)
def test_bad_slots_are_refused_and_change_nothing(make, slots, error, message):
    step, _, pool = make("cpu", F32)
    before = [x.clone() for x in pool]
    with pytest.raises(error, match=re.escape(message)):
        step(pool, slots=None if slots is None else torch.tensor(slots))
    assert all(map(torch.equal, pool, before))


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


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_values_first_in_every_dtype(device, dtype):
    inputs = tokens((1, 2, 2, 24), device, dtype)
    check_decode(inputs, values_first(random_state(*inputs[1:])))


@every_step
def test_a_step_allocates_only_its_output(make):
    step, _, pool = make("cpu", F32)
    slots = torch.tensor([5, -1, 0, 2])
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        out = step(pool, slots=slots)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == out.nbytes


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
