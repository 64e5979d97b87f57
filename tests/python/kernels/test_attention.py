"""Attention's outputs, states and gradients against the float64 reference, over the options."""

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    F16,
    F32,
    F64,
    assert_within,
    both_forms,
    every_dtype,
    random_mask,
    random_state,
    short,
    single_and_half,
    thread_counts,
    tokens,
)
from descriptions.attention import check, check_decode

import linattn

FEATURES = [
    {},
    {"feature_map": "relu"},
    {"feature_map": "elu", "normalize": False},
    {"feature_map": "relu", "normalize": False},
    {"feature_map": "identity", "normalize": False},
    {"feature_map": "l2norm", "normalize": False},
    {"eps": 30.0, "scale": 0.5},
]
HEADS = [(4, 4, 4), (4, 2, 2), (4, 1, 2), (2, 2, 4), (1, 2, 4), (3, 2, 6)]  # Hq, Hk, H


@every_dtype
@both_forms
@pytest.mark.parametrize("options", FEATURES, ids=short)
def test_feature_maps(device, dtype, is_causal, options):
    check(tokens((2, 2, 100, 32), device, dtype, value_dim=48), is_causal=is_causal, **options)


@every_dtype
@pytest.mark.parametrize("options", FEATURES, ids=short)
def test_states(device, dtype, options):
    inputs = tokens((2, 2, 70, 48), device, dtype, value_dim=32)
    state = random_state(*inputs[1:], normalize=options.get("normalize", True))
    before = state.clone()
    check(inputs, None, **options)
    check(inputs, state, **options)
    assert all(map(torch.equal, state, before))
    check_decode([x[:, :, :5] for x in inputs], state, **options)


@every_dtype
@both_forms
@pytest.mark.parametrize("mean", [0.0, 1.0])
@pytest.mark.parametrize("ones", [False, True], ids=["random", "ones"])
def test_long_sequences(device, dtype, is_causal, mean, ones):
    inputs = tokens((1, 1, 16384, 64), device, dtype, mean=mean)
    check(inputs, is_causal=is_causal, ones=ones)


@single_and_half
@pytest.mark.parametrize("heads", HEADS, ids=short)
def test_shared_heads(device, dtype, heads):
    inputs = tokens((2, heads[2], 40, 16), device, dtype, heads=heads[:2])
    state = random_state(*inputs[1:])
    check(inputs, is_causal=False)
    check(inputs, state)
    check_decode([x[:, :, :3] for x in inputs], state)


@pytest.mark.parametrize("dtype", [F32, F16], ids=short)
@pytest.mark.parametrize("lengths", [(1, 50), (50, 3), (0, 9), (9, 0), (700, 20), (20, 700)])
def test_cross_lengths(device, dtype, lengths, threads):
    threads(4)
    check(tokens((1, 1, lengths[1], 64), device, dtype, query_length=lengths[0]))


@pytest.mark.parametrize("dtype", [F32, F64, BF16], ids=short)
@thread_counts(1, 2, 3, 7)
@pytest.mark.parametrize("offsets", [None, [0, 3, 3, 700, 701, 1290]], ids=["dense", "packed"])
def test_a_long_head_split_over_threads(device, dtype, count, offsets, threads):
    threads(count)
    inputs = tokens((1, 1, 1300, 64), device, dtype, mean=1.0)
    options = {"key_padding_mask": random_mask((1, 1300), 0.2, device)}
    if offsets:
        options["cu_seqlens"] = torch.tensor(offsets, device=device)
    check(inputs, random_state(*inputs[1:], rows=5 if offsets else 1, mean=1.0), **options)
    check(inputs, is_causal=False, **options)


@pytest.mark.parametrize("dtype", [F32, F64, BF16], ids=short)
@pytest.mark.parametrize("sizes", [(128, 128), (64, 128), (112, 16), (1024, 8), (8, 1024)])
def test_head_sizes(device, dtype, sizes):
    inputs = tokens((1, 2, 70, sizes[0]), device, dtype, value_dim=sizes[1])
    state = random_state(*inputs[1:])
    check(inputs, state)
    check(inputs, is_causal=False, feature_map="l2norm", normalize=False)
    check_decode([x[:, :, :2] for x in inputs], state)


def test_the_largest_state(device):
    inputs = tokens((1, 1, 5, 1024), device)
    check(inputs, random_state(*inputs[1:]))


@pytest.mark.parametrize("normalize", [True, False])
def test_a_callable_that_changes_k(device, normalize):
    def two_sided(x):
        return torch.cat([x.exp(), (-x).exp()], -1)

    inputs = tokens((2, 2, 30, 6), device, heads=(2, 1))
    options = {"feature_map": two_sided, "normalize": normalize}
    check(inputs, **options)
    assert check(inputs, None, **options)["state.kv"].shape == (2, 2, 12, 6)
    check_decode(
        inputs, linattn.State.zeros(2, 2, 12, 6, normalize=normalize, device=device), **options
    )


@pytest.mark.parametrize("options", FEATURES, ids=short)
def test_gradcheck(device, options):
    inputs = tokens((1, 2, 19, 3), device, F64, heads=(2, 1), value_dim=2)
    state = random_state(*inputs[1:], rows=2, normalize=options.get("normalize", True))
    options = options | {
        "key_padding_mask": (torch.arange(19, device=device) % 5 == 3)[None],
        "cu_seqlens": torch.tensor([0, 1, 18], device=device),
    }

    def both_calls(q, k, v, kv, z):
        out, final = linattn.linear_attention_with_state(q, k, v, (kv, z), **options)
        return out, *final, linattn.linear_attention(q, k, v, **options)

    leaves = [x.requires_grad_() for x in (*inputs, *state)]
    assert torch.autograd.gradcheck(both_calls, leaves, fast_mode=True, atol=1e-8, rtol=1e-6)


def test_float16_keeps_subnormals(device):
    query, key, value = tokens((1, 1, 20, 16), device, F16)
    value = torch.full_like(value, 3 * 2.0**-24)
    assert torch.equal(linattn.linear_attention(query, key, value, is_causal=True), value)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
def test_values_whose_mean_drifts(device, dtype):
    query, key, value = tokens((1, 1, 8192, 64), device, dtype)
    drift = torch.linspace(-1, 1, 8192, device=device)[:, None]
    check([query, key, (value + drift).to(dtype)], is_causal=True)


@pytest.mark.extended
@pytest.mark.beyond_emulation
@pytest.mark.parametrize("mean", [0.0, 1.0])
def test_a_million_tokens(device, mean, threads):
    threads(1)  # more would split the sequence, which is more accurate
    inputs = tokens((1, 1, 1_000_000, 16), device, mean=mean)
    out = linattn.linear_attention(*inputs, is_causal=True)
    parts, state = [], None
    for part in zip(*(x.split(1 << 14, 2) for x in inputs), strict=True):  # which fit the cache
        exact, state = linattn.reference.linear_attention_with_state(
            *(x.double() for x in part), state
        )
        parts.append(exact)
    exact = torch.cat(parts, 2)
    assert_within(out, exact, BOUNDS[F32])
    assert_within(out[:, :, -256:], exact[:, :, -256:], BOUNDS[F32])
