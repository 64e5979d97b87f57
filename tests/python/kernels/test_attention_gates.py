"""Decay and the delta rule against the float64 reference."""

import math

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    F16,
    F32,
    F64,
    RULES,
    assert_within,
    gates,
    random_mask,
    random_state,
    short,
    single_and_half,
    thread_counts,
    tokens,
)
from descriptions import ATTENTION
from descriptions.arguments import attention_call
from descriptions.attention import check, check_decode

import linattn

DECAYS = ["constant", "token", "channel"]
every_rule = pytest.mark.parametrize("rule", RULES)
every_decay = pytest.mark.parametrize("rule", DECAYS)


def state_for(inputs, options, **more):
    return random_state(*inputs[1:], normalize=options.get("normalize", True), **more)


@pytest.mark.parametrize("rule", ["constant", "token", "delta+channel"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
def test_gates_in_half_precision(device, dtype, rule):
    inputs = tokens((1, 2, 40, 16), device, dtype)
    options = gates(rule, inputs, dtype)
    options["log_decay"].view(-1)[1] = -(2.0**-20)  # subnormal in float16
    check(inputs, is_causal=True, **options)
    few = [x[:, :, :2] for x in inputs]
    check_decode(few, state_for(inputs, options), **gates(rule, few, dtype))


@every_rule
@single_and_half
@pytest.mark.parametrize("heads", [(4, 1, 2), (1, 2, 4)], ids=short)
def test_shared_heads(device, dtype, heads, rule):
    inputs = tokens((1, heads[2], 20, 16), device, dtype, heads=heads[:2])
    options = gates(rule, inputs)
    check(inputs, state_for(inputs, options), **options)
    few = [x[:, :, :2] for x in inputs]
    check_decode(few, state_for(inputs, options), **gates(rule, few))


@pytest.mark.parametrize("key_heads", [1, 4], ids=["in-parts", "whole"])
def test_shared_heads_in_a_batch_that_fills_a_gpu(device, key_heads):
    """An H100's blocks then sum the gradients of two heads: a part of a key's sum, or all of it."""
    inputs = tokens((33, 8, 3, 8), device, BF16, heads=(key_heads, key_heads))
    check(inputs, is_causal=True, feature_map="identity", normalize=False, **gates("token", inputs))


@pytest.mark.parametrize("rule", ["plain", "channel", "delta+channel"])
@pytest.mark.parametrize("sizes", [(128, 130), (129, 64), (300, 200)], ids=short)
def test_steps_on_a_state_of_several_tiles(device, rule, sizes):
    inputs = tokens((2, 1, 3, sizes[0]), device, heads=(2, 1), value_dim=sizes[1])
    options = gates(rule, inputs)
    mask = torch.tensor([[False, True, False], [False] * 3], device=device)
    check_decode(inputs, state_for(inputs, options), key_padding_mask=mask, **options)


@single_and_half
def test_an_ignored_beta_has_no_gradient_beside_a_nan(device, dtype):
    inputs = tokens((1, 1, 40, 16), device, dtype)
    options = gates("delta+token", inputs)
    inputs[2][:, :, 3] = math.nan
    mask = torch.arange(40, device=device)[None] == 9
    beta = options["beta"].requires_grad_()
    out = linattn.linear_attention(*inputs, is_causal=True, key_padding_mask=mask, **options)
    assert torch.autograd.grad(out.sum(), beta)[0][0, 0, 9] == 0


@pytest.mark.parametrize("rule", ["plain", *RULES])
@pytest.mark.parametrize("dtype", [F32, F64, BF16], ids=short)
def test_nan_stays_in_its_sequence_at_padded_sizes(device, dtype, rule, threads):
    threads(1)
    inputs = tokens((2, 1, 32, 8), device, dtype, value_dim=24)
    options = gates(rule, inputs) | {"is_causal": True}

    def second_sample():
        results = ATTENTION.evaluate(
            attention_call(inputs, **options), lambda _, x: x.detach().sign()
        )
        return [x[1] for x in results.values() if x.dim() > 1]

    clean = second_sample()
    for x in (*inputs, *options.values()):
        if getattr(x, "ndim", 0) > 1:
            x[0] = math.nan
    assert all(map(torch.equal, clean, second_sample()))


@pytest.mark.parametrize("rule", ["token", "channel", "delta+channel"])
def test_gates_of_any_strides(device, rule):
    inputs = tokens((2, 3, 20, 8), device)
    options = gates(rule, inputs)
    gate_names = [name for name in ("log_decay", "beta") if name in options]
    flipped = {n: options[n].transpose(1, -1).contiguous().transpose(1, -1) for n in gate_names}
    check(inputs, is_causal=True, **options | flipped)
    expanded = {n: options[n][:1, :1].expand_as(options[n]) for n in gate_names}
    check(inputs, is_causal=True, **options | expanded)


@every_decay
@pytest.mark.parametrize("dtype", [F64, BF16], ids=short)
@thread_counts(2, 4)
@pytest.mark.parametrize("offsets", [None, [0, 3, 3, 1190]], ids=["dense", "packed"])
def test_a_long_head_split_over_threads(device, dtype, count, offsets, rule, threads):
    heads = 2  # the final state gives a head's gates one number, which may vanish by chance
    threads(count * heads)
    inputs = tokens((1, heads, 1200, 32), device, dtype, mean=1.0)
    options = gates(rule, inputs, strength=0.005)
    options["key_padding_mask"] = random_mask((1, 1200), 0.2, device)
    if offsets:
        options["cu_seqlens"] = torch.tensor(offsets, device=device)
    check(inputs, state_for(inputs, options, rows=3 if offsets else 1), **options)


@pytest.mark.cpu_kernels_only
@pytest.mark.parametrize("rule", ["delta", "delta+token", "delta+channel"])
@single_and_half
@pytest.mark.parametrize(("count", "offsets"), [(2, None), (5, None), (4, [0, 3, 3, 1190])])
@pytest.mark.parametrize("value_dim", [1, 40])
def test_the_delta_rule_split_over_threads(device, dtype, count, offsets, rule, value_dim, threads):
    inputs = tokens(
        (1, 1, 1200, 64 if value_dim == 1 else 24), device, dtype, heads=(2, 1), value_dim=value_dim
    )
    options = gates(rule, inputs, strength=0.002)
    options["beta"] *= 0.05  # so that the first segment still matters in the last
    options["key_padding_mask"] = random_mask((1, 1200), 0.2, device)
    if offsets:
        options["cu_seqlens"] = torch.tensor(offsets)
    state = state_for(inputs, options, rows=3 if offsets else 1)
    threads(2 * count)
    split = check(inputs, state, **options)["state.kv"]
    threads(1)
    whole = linattn.linear_attention_with_state(*inputs, state, **options)[1].kv
    # Two segments need no transition, and so repeat the arithmetic of one.
    assert count == 2 or value_dim == 1 or not torch.equal(split, whole), "nothing was split"


@pytest.mark.parametrize(
    ("rule", "dtype", "strength", "mean"),
    [
        ("constant", F32, 2e-4, 0.0),
        ("constant", BF16, 2.0, 1.0),
        ("token", BF16, 0.02, 1.0),
        ("token", F16, 1.0, 0.0),
        ("channel", F32, 2.0, 1.0),
        ("delta+token", F32, 0.002, 0.0),
    ],
    ids=short,
)
def test_long_sequences(device, rule, dtype, strength, mean):
    heads = 3 if rule == "constant" else 1  # a gradient of one number may vanish by chance
    inputs = tokens((1, heads, 16384, 16), device, dtype, mean=mean)
    check(inputs, is_causal=True, ones=bool(mean), **gates(rule, inputs, strength=strength))


@pytest.mark.parametrize("rule", ["delta", "delta+token", "delta+channel"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
@pytest.mark.parametrize("beta", [1.0, 2.0])
@pytest.mark.parametrize("spread", [0.003, 0.1])
def test_nearly_identical_keys(device, rule, dtype, beta, spread):
    """Each write all but undoes the one before, and at beta = 2 no error ever fades."""
    inputs = tokens((1, 1, 1024, 32), device, dtype, value_dim=16)
    inputs[1] = inputs[1][:, :, :1] + spread * inputs[1]
    options = gates(rule, inputs, strength=1e-3)
    options["beta"] = beta - 0.01 * options["beta"]
    check(inputs, state_for(inputs, options), **options)


@pytest.mark.parametrize("rule", ["delta+token", "delta+channel"])
@pytest.mark.parametrize("beta", [1.0, 2.0])
@pytest.mark.parametrize(("keys", "count"), [("in turns", 2), ("in turns", 8), ("of a rank", 6)])
def test_keys_with_few_directions(device, rule, beta, keys, count):
    """Most writes are erased again, so dq and the decay's gradient are small differences."""
    inputs = tokens((1, 1, 256, 64), device, BF16, value_dim=32)
    mixes = (
        torch.eye(count).repeat(256 // count, 1) if keys == "in turns" else torch.randn(256, count)
    )
    inputs[1] = (mixes @ torch.randn(count, 64)).to(inputs[1]) + 0.003 * inputs[1]
    options = gates(rule, inputs, strength=1e-2)
    options["beta"] = beta - 0.01 * options["beta"]
    check(inputs, state_for(inputs, options), **options)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
def test_one_key_reflects_the_state_without_growing_it(device, dtype):
    query, key, value = tokens((1, 4, 4096, 32), device, dtype, value_dim=16)
    state = random_state(key, value, normalize=False)
    options = gates("delta", (query, key, value))
    options["beta"].fill_(2)
    _, final = linattn.linear_attention_with_state(
        query, key[:, :, :1].expand_as(key), 0 * value, state, **options
    )
    assert_within(final.kv, state.kv, BOUNDS[dtype])  # an even number of reflections


@pytest.mark.parametrize("rule", ["token", "channel"])
@single_and_half
def test_weak_decay_stays_accurate_chunk_by_chunk(device, dtype, rule):
    """The state is float32, and only decays, so its roundings all fall the same way."""
    query, key, value = inputs = tokens((1, 1, 16384, 16), device, dtype)
    options = gates(rule, inputs) | {"normalize": False}
    state = state_for(inputs, options)
    log_decay = options["log_decay"].fill_(-1e-6)
    final = linattn.linear_attention_with_state(query, key, 0 * value, state, **options)[1]
    expected = state.kv.double() * (16384 * log_decay.double().mean()).exp()
    assert_within(final.kv, expected, BOUNDS[F32])


def test_weak_decay_stays_accurate_step_by_step(device):
    inputs = tokens((1, 1, 1, 4), device)
    state = linattn.State(torch.ones(1, 1, 4, 4, device=device), inputs[1].new_zeros(1, 1, 0))
    state.kv.uniform_(1, 2)
    log_decay = torch.tensor([-1.0003e-4], device=device)
    expected = state.kv.double() * (3000 * log_decay.double()).exp()
    for _ in range(3000):
        linattn.decode_step(*inputs[:2], 0 * inputs[2], state, normalize=False, log_decay=log_decay)
    assert_within(state.kv, expected, BOUNDS[F32])


@pytest.mark.parametrize("rule", ["token", "channel", "delta+token"])
@single_and_half
@pytest.mark.parametrize("reset", [-math.inf, -1e30, -1e4])
def test_a_hard_reset_equals_two_calls(device, dtype, rule, reset):
    inputs = tokens((1, 2, 40, 16), device, dtype)
    options = gates(rule, inputs)
    options["log_decay"][:, :, 4] = reset
    results = check(inputs, is_causal=True, **options)
    assert not results["dlog_decay"][:, :, 4].any()
    rest = {n: x[:, :, 4:] if isinstance(x, torch.Tensor) else x for n, x in options.items()}
    alone = linattn.linear_attention(*(x[:, :, 4:] for x in inputs), is_causal=True, **rest)
    assert_within(results["out"][:, :, 4:], alone, BOUNDS[dtype])


@every_decay
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("log_decay", [0.0, -5.0, -20.0, -100.0])
def test_strong_and_weak_decay(device, rule, normalize, log_decay):
    inputs = tokens((1, 2, 70, 16), device)
    options = gates(rule, inputs) | {"normalize": normalize}
    options["log_decay"].fill_(log_decay)
    for state in (None, state_for(inputs, options)):
        results = check(inputs, state, cancels=normalize and log_decay < 0, **options)
        if log_decay == -100:
            assert results["dlog_decay"].abs().max() < 1e-30
    if log_decay == 0:
        plain = linattn.linear_attention_with_state(*inputs, state, normalize=normalize)[0]
        assert_within(results["out"], plain, 1e-6)


@every_rule
def test_gradcheck(device, rule):
    inputs = tokens((1, 2, 19, 3), device, F64, heads=(4, 1), value_dim=2)
    options = gates(rule, inputs, strength=1.0)
    state = state_for(inputs, options, rows=2)
    names = [name for name in ("log_decay", "beta") if name in options]
    options["cu_seqlens"] = torch.tensor([0, 1, 18], device=device)

    def attend(q, k, v, kv, z, *drawn):
        given = options | dict(zip(names, drawn, strict=True))
        out, final = linattn.linear_attention_with_state(q, k, v, (kv, z), **given)
        return out, *final

    leaves = [x.requires_grad_() for x in (*inputs, *state, *map(options.get, names))]
    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True, atol=1e-8, rtol=1e-6)


@every_rule
@single_and_half
def test_gates_that_need_no_gradient_change_no_other(device, dtype, rule):
    inputs = [x.requires_grad_() for x in tokens((1, 1, 40, 16), device, dtype)]
    options = gates(rule, inputs)
    expected = check(inputs, is_causal=True, ones=True, **options)
    out = linattn.linear_attention(*inputs, is_causal=True, **options)
    for name, grad in zip(
        ("dquery", "dkey", "dvalue"), torch.autograd.grad(out.sum(), inputs), strict=True
    ):
        assert torch.equal(grad, expected[name])
