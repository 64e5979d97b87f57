"""The window's kernels against the reference, on every back end."""

import math
import random

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    CASES,
    DTYPES,
    F16,
    F32,
    F64,
    SEED,
    assert_within,
    random_mask,
    short,
    tokens,
)
from window_contract import check, check_decode, decode, evaluate, used_state

import linattn
from linattn import WindowState, windowed_attention, windowed_attention_with_state

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
each_kernel = pytest.mark.parametrize("dtype", [F32, BF16], ids=short)


@pytest.fixture(autouse=True)
def fresh_memory_holds_nan(device):
    torch.use_deterministic_algorithms(device == "cpu")
    yield
    torch.use_deterministic_algorithms(False)


def weights(heads, device):
    """With these, both parts matter beside elu features."""
    return torch.linspace(-6, -3, heads, device=device)


def ones(_, like):
    return torch.ones_like(like)


def squares(x):
    return torch.cat([x * x, x[..., :3].abs()], -1)


@each_dtype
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


@each_kernel
@pytest.mark.parametrize("sinks", [0, 1, 70, 135])
@pytest.mark.parametrize("window", [0, 1, 16, 63, 200, 400])
def test_windows_and_sinks(device, dtype, window, sinks):
    inputs = tokens((1, 1, 300, 16), device, dtype)
    check(inputs, window=window, sinks=sinks, linear_log_weight=-4.0, floor=window + sinks == 1)


@each_kernel
@pytest.mark.parametrize("length", [0, 1, 2, 5, 6, 7, 15, 16, 17, 63, 64, 65, 129])
def test_block_edges(device, dtype, length):
    inputs = tokens((4, 1, length, 8), device, dtype)
    options = {"window": 4, "sinks": 2, "linear_log_weight": -2.0, "floor": 1}
    for state in (False, None, used_state(inputs, [0, 1, 4, 9], **options)):
        check(inputs, state, **options)


@each_kernel
@pytest.mark.parametrize("feature_map", ["elu", "relu", squares, None], ids=lambda x: str(x)[:14])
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


@each_kernel
def test_a_state_larger_than_a_block(device, dtype):
    inputs = tokens((3, 1, 40, 8), device, dtype)
    options = {"window": 210, "sinks": 140, "linear_log_weight": -1.0}
    state = used_state(inputs, [130, 330, 400], **options)
    check(inputs, state, **options)
    check_decode([x[:, :, :22] for x in inputs], state, **options)


@each_kernel
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("offsets", [[0, 5, 5, 9], [0, 150, 151, 290], [0], [0, 300]], ids=str)
def test_packed_sequences(device, dtype, offsets, masked):
    inputs = tokens((1, 2, 300, 8), device, dtype, heads=(4, 2))
    for x in inputs:
        x[:, :, offsets[-1] :] = math.nan
    options = {"window": 20, "sinks": 2, "linear_log_weight": weights(4, device), "floor": 1}
    options["cu_seqlens"] = torch.tensor(offsets, device=device, dtype=torch.int32)
    options["key_padding_mask"] = random_mask((1, 300), 0.4, device) if masked else None
    for state in (False, used_state(inputs, [30, 1, 10][: len(offsets) - 1], **options)):
        results = check(inputs, state, **options)
        for name in ("out", "dquery", "dkey", "dvalue"):
            assert not results[name][:, :, offsets[-1] :].any()


@each_kernel
def test_a_nan_stays_in_its_sequence(device, dtype):
    inputs = tokens((1, 1, 200, 8), device, dtype)
    options = {
        "window": 20,
        "sinks": 2,
        "cu_seqlens": torch.tensor([0, 70, 90, 200], device=device),
    }
    clean = evaluate(linattn, inputs, False, ones, options)
    for x in inputs:
        x[:, :, 70:90] = math.nan
    for name, x in evaluate(linattn, inputs, False, ones, options).items():
        assert x[:, :, 70:90].isnan().all()
        for others in (slice(70), slice(90, None)):
            assert torch.equal(x[:, :, others], clean[name][:, :, others]), name


@each_kernel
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


@each_kernel
def test_any_strides(device, dtype):
    fused = torch.full((2, 71, 3, 2, 19), math.nan, device=device, dtype=dtype)
    inputs = [x.transpose(1, 2) for x in fused[:, 1:, :, :, 3:].normal_().unbind(2)]
    inputs[1] = inputs[1][:1].mT.contiguous().mT.expand(2, -1, -1, -1)
    options = {"window": 7, "sinks": 2, "linear_log_weight": weights(4, device)[::2]}
    options["key_padding_mask"] = random_mask((70, 2), 0.2, device).T
    state = used_state(inputs, [20, 3], **options)
    spread = WindowState(*(torch.stack([x, x + 1], -1)[..., 0] for x in state))
    spread = spread._replace(value=torch.cat([state.value] * 2, -1)[..., :16])
    expected = evaluate(linattn, [x.contiguous() for x in inputs], state, ones, options)
    for name, x in evaluate(linattn, inputs, spread, ones, options).items():
        assert torch.equal(x, expected[name]), name
    del options["key_padding_mask"]
    check_decode([x[:, :, :9] for x in inputs], spread, **options)

    leaves = [x.detach().requires_grad_() for x in inputs]
    windowed_attention(*leaves, **options).sum().backward()  # whose gradient has no strides
    expected = evaluate(linattn, inputs, False, ones, options)
    assert torch.equal(leaves[0].grad, expected["dquery"])


@each_kernel
@pytest.mark.parametrize("scale", [0.0, -0.3, 1.0])
def test_any_softmax_scale(device, dtype, scale):
    inputs = tokens((1, 1, 70, 8), device, dtype)
    check(inputs, window=20, sinks=1, softmax_scale=scale, linear_log_weight=-3.0)


@each_kernel
def test_huge_scores_pick_one_value(device, dtype):
    query, key, value = tokens((1, 1, 90, 16), device, dtype)
    options = {"window": 30, "sinks": 1, "feature_map": None}
    results = evaluate(linattn, [query * 2**20, key * 2**20, value], False, ones, options)
    expected = evaluate(
        linattn.reference, [query * 2**20, key * 2**20, value], False, ones, options
    )
    assert torch.equal(results["out"], expected["out"])
    assert torch.equal(results["dvalue"], expected["dvalue"])
    assert results["dquery"].isfinite().all()


@each_kernel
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


@each_kernel
def test_every_run_gives_the_same_bits(device, dtype):
    inputs = tokens((1, 2, 300, 16), device, dtype, heads=(4, 1))
    options = {"window": 70, "sinks": 4, "linear_log_weight": weights(4, device)}
    first, second = (evaluate(linattn, inputs, None, ones, options) for _ in range(2))
    assert all(map(torch.equal, first.values(), second.values()))


@each_dtype
@pytest.mark.parametrize(("window", "sinks"), [(5, 2), (1, 0), (0, 2), (0, 0), (20, 0)])
def test_steps_from_an_empty_state(device, dtype, window, sinks):
    inputs = tokens((2, 2, 24, 8), device, dtype, value_dim=20)
    options = {"window": window, "sinks": sinks}
    state = WindowState.zeros(2, 2, 8, 20, dtype=dtype, device=device, **options)
    mask = random_mask((2, 24), 0.2, device)
    check_decode(inputs, state, key_padding_mask=mask, linear_log_weight=-2.0, **options)


@each_kernel
@pytest.mark.parametrize("feature_map", ["elu", squares, None], ids=lambda x: str(x)[:14])
def test_steps_on_a_pool(device, dtype, feature_map):
    inputs = tokens((3, 2, 4, 8), device, dtype)
    options = {"window": 3, "sinks": 1, "feature_map": feature_map}
    pool = used_state(inputs, [9, 0, 2, 9, 5], **options)
    expected, used = pool.clone(), pool.select([3, 1])
    alone = decode([x[[0, 2]] for x in inputs], used, **options)
    out = decode(inputs, pool, slots=torch.tensor([3, -1, 1], device=device), **options)
    assert torch.equal(out[[0, 2]], alone)
    assert not out[1].any()
    assert all(map(torch.equal, pool, expected.assign_([3, 1], used)))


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


def test_the_output_may_be_changed_in_place(device):
    inputs = [x.requires_grad_() for x in tokens((1, 1, 20, 8), device)]
    windowed_attention(*inputs, window=4).mul_(2).sum().backward()
    expected = evaluate(linattn, inputs, False, ones, {"window": 4})
    assert_within(inputs[0].grad, 2 * expected["dquery"], BOUNDS[F32])


@pytest.mark.parametrize("case", range(CASES // 2))
def test_random_cases(device, case):
    draw = random.Random(f"{SEED} {case}")
    torch.manual_seed(draw.getrandbits(32))
    dtype, heads, length = draw.choice(DTYPES), draw.choice([1, 2]), draw.choice([1, 9, 70, 140])
    widths = [draw.choice([2, 8, 17, 40, 80]) for _ in range(2)]
    is_packed = draw.random() < 0.3
    batch = 1 if is_packed else draw.choice([0, 1, 2, 2])
    shared = (draw.choice([1, heads, 2 * heads]), draw.choice([1, heads]))
    inputs = tokens(
        (batch, heads, length, widths[0]), device, dtype, heads=shared, value_dim=widths[1]
    )
    options = {
        "window": draw.choice([0, 1, 3, 17, 66]),
        "sinks": draw.choice([0, 0, 1, 4, 20]),
        "feature_map": draw.choice(["elu", "elu", None]),
        "linear_log_weight": draw.choice([-5.0, weights(heads, device)]),
    }
    state_rows = batch
    if is_packed:
        state_rows = draw.randint(1, 3)
        offsets = sorted(draw.randint(0, length) for _ in range(state_rows))
        options["cu_seqlens"] = torch.tensor([0, *offsets], device=device)
    if draw.random() < 0.5:
        options["key_padding_mask"] = random_mask((batch, length), draw.random(), device)
    state = used_state(inputs, [draw.randint(0, 100) for _ in range(state_rows)], **options)
    check(inputs, draw.choice([False, None, state]), floor=1, **options)
    if batch > 0 and not is_packed:
        options.pop("key_padding_mask", None)
        check_decode([x[:, :, :3] for x in inputs], state, floor=1, **options)
