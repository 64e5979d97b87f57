"""Inputs that are known to break linear-attention libraries."""

from functools import partial

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    F16,
    assert_equal,
    assert_within,
    both_forms,
    every_dtype,
    random_mask,
    random_state,
    short,
    single_and_half,
    tokens,
)
from descriptions import ATTENTION
from descriptions.arguments import attention_call
from descriptions.attention import check, check_decode
from descriptions.base import upstream_of_sum
from layouts import LAYOUTS, in_odd_rows

import linattn

NAN = float("nan")


def out_and_grads(inputs):
    return ATTENTION.evaluate(attention_call(inputs, is_causal=True), upstream_of_sum)


@pytest.mark.parametrize(
    ("shape", "fill", "options"),
    [((1, 1, 2048, 64), 1, {"is_causal": True}), ((1, 1, 4096, 32), 8, {"feature_map": "relu"})],
)
def test_float16_does_not_overflow(device, shape, fill, options):
    x = torch.full(shape, fill, dtype=F16, device=device)
    assert torch.equal(check([x, x, x], ones=True, cancels=True, **options)["out"], x)


def test_float16_continues_from_a_state_beyond_its_range(device):
    inputs = tokens((1, 1, 70, 64), device, F16, mean=1.0)
    state = random_state(*inputs[1:], mean=1.0)
    out, _ = linattn.linear_attention_with_state(*inputs, [x * 1e6 for x in state])
    expected, _ = linattn.reference.linear_attention_with_state(
        *(x.double() for x in inputs), [x.double() * 1e6 for x in state]
    )
    assert_within(out, expected, BOUNDS[F16])


def test_z_survives_a_thousand_bfloat16_steps(device):
    inputs = tokens((1, 1, 1000, 16), device, BF16, mean=1.0)
    check_decode(inputs, linattn.State.zeros(1, 1, 16, 16, dtype=BF16, device=device))


@single_and_half
@both_forms
def test_very_negative_queries_keep_their_features(device, dtype, is_causal):
    query, key, value = tokens((1, 2, 40, 16), device, dtype)
    check([torch.full_like(query, -20), key, value], is_causal=is_causal, eps=0.0)


def with_small_features(which, size, device):
    """float16 inputs whose elu features, or all that matter, are far below float16's range."""
    query, key, value = tokens((1, 1, 150, size), device, F16)
    odd = torch.arange(size, device=device) % 2
    query_shift, key_shift = {
        "queries": (-20, 0),
        "keys": (0, -45),
        "both": (-25, -25),
        "around the limit": (-10, -10),
        "crossed": (-30 * odd, -30 * (1 - odd)),  # a large feature only ever meets a small one
    }[which]
    return [query + query_shift, key + key_shift, value]


@pytest.mark.parametrize("which", ["queries", "keys", "both", "around the limit", "crossed"])
@pytest.mark.parametrize("size", [16, 72, 20])  # both widths of the fused kernels, and the gated
@both_forms
def test_float16_keeps_small_elu_features(device, which, size, is_causal):
    mask = random_mask((1, 150), 0.2, device)
    inputs = with_small_features(which, size, device)
    check(inputs, is_causal=is_causal, eps=0.0, key_padding_mask=mask)


@pytest.mark.parametrize("size", [16, 72])
def test_a_small_elu_feature_changes_no_bit_before_it_or_under_a_mask(device, size):
    query, key, value = tokens((1, 1, 100, size), device, F16)
    attend = partial(linattn.linear_attention, is_causal=True)
    mask = (torch.arange(100, device=device) == 7)[None]
    expected = attend(query, key, value, key_padding_mask=mask)
    key[:, :, 7], query[:, :, 90], key[:, :, 90, ::2] = -30, -20, -torch.inf
    out = attend(query, key, value, key_padding_mask=mask)
    assert torch.equal(out[:, :, :90], expected[:, :, :90])
    check([query, key, value], is_causal=True, eps=0.0)


@every_dtype
@both_forms
@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_a_zero_denominator_gives_zero(device, dtype, is_causal, eps):
    inputs = tokens((2, 1, 20, 32), device, dtype)
    inputs[0][0, :, 7] = -1
    mask = torch.tensor([[False], [True]], device=device).expand(2, 20)
    results = check(inputs, is_causal=is_causal, feature_map="relu", eps=eps, key_padding_mask=mask)
    assert not results["out"][0, :, 7].any()
    assert not results["out"][1].any()


@both_forms
def test_constant_values_come_back(device, is_causal):
    query, key, value = tokens((1, 3, 5, 4), device)
    out = linattn.linear_attention(query, key, torch.ones_like(value), is_causal=is_causal)
    assert_within(out, torch.ones_like(out), 1e-5)


@every_dtype
@both_forms
def test_constant_values_give_no_query_or_key_gradient(device, dtype, is_causal):
    query, key, value = tokens((1, 2, 300, 32), device, dtype)
    check([query, key, torch.full_like(value, 1.5)], is_causal=is_causal, cancels=True)


@every_dtype
def test_a_state_carries_z(device, dtype):
    inputs = tokens((2, 2, 65, 16), device, dtype, mean=1.0)
    whole, final = linattn.linear_attention_with_state(*inputs)
    _, state = linattn.linear_attention_with_state(*(x[:, :, :64] for x in inputs))
    last = [x[:, :, 64:] for x in inputs]
    out, continued = linattn.linear_attention_with_state(*last, state)
    assert_within(out, whole[:, :, 64:], BOUNDS[dtype])
    assert_within(continued.z, final.z, BOUNDS[final.z.dtype])
    assert_within(linattn.decode_step(*last, state), whole[:, :, 64:], BOUNDS[dtype])


@every_dtype
@both_forms
@pytest.mark.parametrize("feature_map", ["elu", torch.sigmoid], ids=["fused", "callable"])
def test_padding_stays_out_of_the_state(device, dtype, is_causal, feature_map):
    inputs = tokens((1, 2, 64, 16), device, dtype)
    options = {"is_causal": is_causal, "feature_map": feature_map}
    unpadded = linattn.linear_attention(*(x[:, :, 32:] for x in inputs), **options)
    inputs[1][:, :, :32] = inputs[2][:, :, :32] = NAN
    mask = (torch.arange(64, device=device) < 32)[None]
    results = check(inputs, key_padding_mask=mask, **options)
    assert_within(results["out"][:, :, 32:], unpadded, BOUNDS[dtype])
    assert not results["dkey"][:, :, :32].any()
    assert not results["dvalue"][:, :, :32].any()


def test_an_ignored_decode_step_reads_but_does_not_write(device):
    inputs = tokens((2, 2, 4, 16), device)
    mask = torch.tensor([[True, False, True, False], [True] * 4], device=device)
    inputs[1:] = [x.masked_fill(mask[:, None, :, None], NAN) for x in inputs[1:]]
    state = random_state(*inputs[1:])
    before = state.clone()
    check_decode(inputs, state, key_padding_mask=mask)
    assert torch.equal(state.kv[1], before.kv[1])


@single_and_half
@both_forms
def test_chunk_edges_without_a_state(device, dtype, is_causal):
    for length in (*range(10), 15, 16, 17, 63, 64, 65, 129):
        check(tokens((2, 2, length, 16), device, dtype), is_causal=is_causal, cancels=length == 1)


@every_dtype
@pytest.mark.parametrize("sizes", [(1, 5), (3, 1), (60, 17), (100, 33), (32, 64)], ids=short)
def test_odd_sizes_without_causality(device, dtype, sizes):
    inputs = tokens((2, 2, 37, sizes[0]), device, dtype, value_dim=sizes[1])
    check([*map(in_odd_rows, inputs)], is_causal=False, cancels=sizes[0] == 1)


@every_dtype
def test_a_state_of_one_row_amid_nans(device, dtype):
    inputs = [in_odd_rows(x) for x in tokens((2, 2, 37, 1), device, dtype, value_dim=5)]
    state = [in_odd_rows(x) for x in random_state(*inputs[1:])]
    check(inputs, state, cancels=True)
    check_decode([x[:, :, :3] for x in inputs], state)
    assert state[0]._base.isnan().sum() == state[0]._base.numel() - state[0].numel()


@single_and_half
@pytest.mark.parametrize("layout", ["token-major", "time-first"])
def test_results_keep_the_order_of_the_tokens(device, dtype, layout):
    inputs = [LAYOUTS[layout](x) for x in tokens((2, 3, 37, 16), device, dtype)]
    assert all(x.stride() == inputs[0].stride() for x in out_and_grads(inputs).values())


@single_and_half
def test_slices_of_one_fused_projection(device, dtype):
    qkv = torch.randn(2, 37, 3, 2, 16, device=device).to(dtype)
    inputs = qkv.permute(2, 0, 3, 1, 4).unbind()
    results = check(inputs, is_causal=True, ones=True)
    assert_equal(out_and_grads(inputs), results)


def test_strided_masks_offsets_and_states(device):
    inputs = tokens((1, 2, 30, 8), device)
    kv, z = random_state(*inputs[1:], rows=2)
    state = (LAYOUTS["channel-major"](kv), LAYOUTS["every-other"](z))
    mask = random_mask((1, 90), 0.3, device)[:, ::3]
    offsets = torch.tensor([0, -1, 11, -1, 30], device=device)[::2]
    check(inputs, state, key_padding_mask=mask, cu_seqlens=offsets)
    check_decode(inputs, [x[:1] for x in state], key_padding_mask=mask)


@single_and_half
@pytest.mark.beyond_emulation
@pytest.mark.extended
def test_more_heads_than_a_grid_axis_holds(device, dtype):
    check(tokens((10923, 6, 2, 16), device, dtype), is_causal=True)


@pytest.mark.parametrize("scale", [1.0, 0.25, None])
@pytest.mark.parametrize("options", [{"normalize": False}, {"eps": 50.0}], ids=short)
def test_scale_reaches_every_form(device, scale, options):
    inputs = tokens((1, 2, 20, 16), device)
    state = random_state(*inputs[1:], normalize=options.get("normalize", True))
    check(inputs, scale=scale, **options)
    check(inputs, state, scale=scale, **options)
    check_decode(inputs, state, scale=scale, **options)
