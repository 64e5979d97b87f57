"""What the window's kernels have beyond the shared tests."""

import math

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    F16,
    F32,
    F64,
    assert_within,
    every_dtype,
    random_mask,
    short,
    single_and_half,
    tokens,
)
from descriptions import WINDOW
from descriptions.arguments import attention_call
from descriptions.window import check, check_decode, squares, used_state, weights

import linattn
from linattn import WindowState, windowed_attention, windowed_attention_with_state

pytestmark = pytest.mark.usefixtures("fresh_memory_holds_nan")


def evaluate(inputs, state=False, library=None, **options):
    return WINDOW.evaluate(attention_call(inputs, state, **options), library=library)


@every_dtype
@pytest.mark.parametrize(
    ("key_dim", "value_dim"), [(64, 64), (128, 128), (24, 72), (3, 1), (100, 60)], ids=str
)
def test_widths(device, dtype, key_dim, value_dim):
    inputs = tokens((1, 2, 150, key_dim), device, dtype, value_dim=value_dim)
    check(inputs, None, window=40, sinks=3, linear_log_weight=weights(2, device))


@pytest.mark.parametrize("dtype", [F64, F16], ids=short)
@pytest.mark.parametrize(("key_dim", "value_dim"), [(1024, 8), (8, 1024), (136, 264)], ids=str)
def test_wide_heads(device, dtype, key_dim, value_dim):
    inputs = tokens((1, 1, 20, key_dim), device, dtype, value_dim=value_dim)
    options = {"window": 9, "sinks": 1, "linear_log_weight": -6.0}
    state = used_state(inputs, [14], **options)
    check(inputs, state, **options)
    check_decode([x[:, :, :2] for x in inputs], state, **options)


@single_and_half
@pytest.mark.parametrize("sinks", [0, 1, 70, 135])
@pytest.mark.parametrize("window", [0, 1, 16, 63, 200, 400])
def test_windows_and_sinks(device, dtype, window, sinks):
    inputs = tokens((1, 1, 300, 16), device, dtype)
    check(inputs, window=window, sinks=sinks, linear_log_weight=-4.0, floor=window + sinks == 1)


@single_and_half
@pytest.mark.parametrize("feature_map", ["elu", "relu", squares, None], ids=short)
@pytest.mark.parametrize("heads", [(8, 2), (4, 1), (1, 4), (2, 2)], ids=str)
def test_shared_heads_masks_and_states(device, dtype, heads, feature_map):
    inputs = tokens((2, 4, 70, 8), device, dtype, heads=heads, value_dim=16)
    mask = random_mask((2, 70), 0.3, device)
    mask[1, :30] = True
    inputs[1:] = [x.masked_fill(mask[:, None, :, None], math.nan) for x in inputs[1:]]
    options = {"window": 9, "sinks": 3, "feature_map": feature_map}
    options |= {"linear_log_weight": weights(4, device) + 2}
    state = used_state(inputs, [20, 2], **options)
    results = check(inputs, state, key_padding_mask=mask, **options)
    assert not results["dkey"].transpose(1, 2)[mask].any()
    assert not results["dvalue"].transpose(1, 2)[mask].any()
    if feature_map is not squares or dtype == F32:  # a step's state is exact only before rounding
        some = [x[:, :, 26:36] for x in inputs]
        check_decode(some, state, key_padding_mask=mask[:, 26:36], **options)


@single_and_half
def test_a_state_larger_than_a_block(device, dtype):
    inputs = tokens((3, 1, 40, 8), device, dtype)
    options = {"window": 210, "sinks": 140, "linear_log_weight": -1.0}
    state = used_state(inputs, [130, 330, 400], **options)
    check(inputs, state, **options)
    check_decode([x[:, :, :22] for x in inputs], state, **options)


@single_and_half
def test_the_sinks_gradient_is_summed_from_parts(device, dtype):
    inputs = tokens((1, 2, 1600, 8), device, dtype, heads=(2, 1))
    options = {"window": 8, "sinks": 3, "feature_map": None}
    check(inputs, **options)
    check(inputs, cu_seqlens=torch.tensor([0, 2, 1500], device=device), **options)


@pytest.mark.beyond_emulation
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=short)
@pytest.mark.parametrize("log_weight", [0.0, -9.0])
def test_values_with_a_mean_do_not_cancel(device, dtype, log_weight):
    inputs = tokens((1, 1, 2560, 64), device, dtype, mean=1.0)
    check(inputs, window=64, sinks=4, linear_log_weight=log_weight)


@single_and_half
def test_any_strides(device, dtype):
    fused = torch.full((2, 71, 3, 2, 19), math.nan, device=device, dtype=dtype)
    inputs = [x.transpose(1, 2) for x in fused[:, 1:, :, :, 3:].normal_().unbind(2)]
    inputs[1] = inputs[1][:1].mT.contiguous().mT.expand(2, -1, -1, -1)
    options = {"window": 7, "sinks": 2, "linear_log_weight": weights(4, device)[::2]}
    options["key_padding_mask"] = random_mask((70, 2), 0.2, device).T
    state = used_state(inputs, [20, 3], **options)
    spread = WindowState(*(torch.stack([x, x + 1], -1)[..., 0] for x in state))
    spread = spread._replace(value=torch.cat([state.value] * 2, -1)[..., :16])
    expected = evaluate([x.contiguous() for x in inputs], state, **options)
    for name, x in evaluate(inputs, spread, **options).items():
        assert torch.equal(x, expected[name]), name
    del options["key_padding_mask"]
    check_decode([x[:, :, :9] for x in inputs], spread, **options)

    leaves = [x.detach().requires_grad_() for x in inputs]
    windowed_attention(*leaves, **options).sum().backward()  # whose gradient has no strides
    expected = evaluate(inputs, **options)
    assert torch.equal(leaves[0].grad, expected["dquery"])


@single_and_half
@pytest.mark.parametrize("scale", [0.0, -0.3, 1.0])
def test_any_softmax_scale(device, dtype, scale):
    inputs = tokens((1, 1, 70, 8), device, dtype)
    check(inputs, window=20, sinks=1, softmax_scale=scale, linear_log_weight=-3.0)


@single_and_half
def test_huge_scores_pick_one_value(device, dtype):
    query, key, value = tokens((1, 1, 90, 16), device, dtype)
    options = {"window": 30, "sinks": 1, "feature_map": None}
    inputs = [query * 2**20, key * 2**20, value]
    results = evaluate(inputs, **options)
    expected = evaluate(inputs, library=linattn.reference, **options)
    assert torch.equal(results["out"], expected["out"])
    assert torch.equal(results["dvalue"], expected["dvalue"])
    assert results["dquery"].isfinite().all()


@single_and_half
def test_tiny_features_count_under_a_large_weight(device, dtype):
    query, key, value = tokens((1, 1, 40, 8), device, dtype)
    options = {"window": 5, "softmax_scale": 0.0, "linear_log_weight": 55.0}
    check([query - 30, key - 30, value], **options)
    out = windowed_attention(query - 50, key - 50, value, **options)  # φ(q)·φ(k) is subnormal
    assert_within(out, windowed_attention(query, key, value, **options, feature_map=None), 1e-6)


def test_huge_features_count_under_a_weight_that_underflows(device):
    query, key, value = tokens((1, 1, 40, 8), device)
    inputs = [query * 3e17, key * 3e17, value]
    options = {"window": 5, "softmax_scale": 0.0, "linear_log_weight": -88.0}
    expected = linattn.reference.windowed_attention(*(x.double() for x in inputs), **options)
    assert_within(windowed_attention(*inputs, **options), expected, BOUNDS[F32])


@every_dtype
@pytest.mark.parametrize(("window", "sinks"), [(5, 2), (1, 0), (0, 2), (0, 0), (20, 0)])
def test_steps_from_an_empty_state(device, dtype, window, sinks):
    inputs = tokens((2, 2, 24, 8), device, dtype, value_dim=20)
    options = {"window": window, "sinks": sinks}
    state = WindowState.zeros(2, 2, 8, 20, dtype=dtype, device=device, **options)
    mask = random_mask((2, 24), 0.2, device)
    check_decode(inputs, state, key_padding_mask=mask, linear_log_weight=-2.0, **options)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=short)
def test_ignored_tokens_leave_a_float32_state_exactly(device, dtype):
    inputs = tokens((1, 1, 3, 8), device)
    state = used_state(inputs, [9], window=4, sinks=1)
    mask = torch.ones(1, 3, dtype=torch.bool, device=device)
    _, final = windowed_attention_with_state(
        *(x.to(dtype) for x in inputs), state, window=4, sinks=1, key_padding_mask=mask
    )
    assert all(map(torch.equal, final, state))


def test_a_float32_states_gradient_keeps_its_range(device):
    inputs = tokens((1, 1, 2, 8), device, F16)
    state = used_state(inputs, [9], window=4, sinks=1)
    _, final = windowed_attention_with_state(
        *inputs, state._replace(key=state.key.requires_grad_()), window=4, sinks=1
    )
    (1e5 * final.key[:, :, :3].sum()).backward()
    assert state.key.grad[0, 0, :, 0].tolist() == [1e5, 0, 0, 1e5, 1e5]


@single_and_half
@pytest.mark.parametrize(
    ("window", "sinks"),
    [(0, 0), (0, 3), (1, 0), (37, 70), pytest.param(230, 5, marks=pytest.mark.beyond_emulation)],
)
def test_invariant_cuts_keep_the_bits_beside_any_window(device, dtype, window, sinks):
    """The linear part lags the tokens by the window, and a long window has several tiles."""
    length = 321 if window > 100 else 129
    inputs = tokens((1, 1, length, 16), device, dtype)
    options = {"window": window, "sinks": sinks, "linear_log_weight": -4.0}
    pool = WindowState.zeros(1, 1, 16, 16, window=window, sinks=sinks, device=device)
    with linattn.batch_invariant():
        whole = windowed_attention(*inputs, **options)
        same, state = windowed_attention_with_state(*inputs, **options)
        pieces = zip(*(x.split([64, length - 65, 1], 2) for x in inputs), strict=True)
        steps = [linattn.windowed_decode_step(*x, pool, **options) for x in pieces]
    assert torch.equal(same, whole)
    assert torch.equal(torch.cat(steps, 2), whole)
    assert all(map(torch.equal, pool.in_order(), state))


def test_the_output_may_be_changed_in_place(device):
    inputs = [x.requires_grad_() for x in tokens((1, 1, 20, 8), device)]
    windowed_attention(*inputs, window=4).mul_(2).sum().backward()
    expected = evaluate(inputs, window=4)
    assert_within(inputs[0].grad, 2 * expected["dquery"], BOUNDS[F32])
