"""The in-place steps of the named recurrences, against their calls on whole sequences."""

from functools import partial

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, short
from descriptions import ATTENTION, SSD
from named_models import NAMES, STEPS, B, H, K, V, draw, on, one_token
from serving import Request, keywords, with_pool

from linattn import models
from linattn.feature_maps import RandomFeatures


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [F64, F32, BF16, F16, "mixed", "autocast"], ids=short)
def test_steps_are_the_sequence(device, name, dtype):
    call, _, per_token, parameters, shape = draw(name, B)
    tokens = on(device, F32 if isinstance(dtype, str) else dtype, [x[:, :5] for x in per_token])
    if dtype == "mixed":
        tokens[::2] = on(device, BF16, tokens[::2])
    parameters = on(device, tokens[1].dtype, parameters)
    state = torch.randn(B, *shape).to(device, F64 if dtype == F64 else F32)
    with torch.autocast(device, BF16, enabled=dtype == "autocast"):
        whole, final = call(*tokens, *parameters, initial_state=state, output_final_state=True)
        outs = [
            STEPS[name](*(x[:, t : t + 1] for x in tokens), *parameters, state) for t in range(5)
        ]
    bound = BOUNDS.get(dtype, BOUNDS[BF16])
    assert outs[0].dtype == whole.dtype
    assert_within(torch.cat(outs, 1), whole, 2 * bound)
    assert_within(state, final, bound)


@pytest.mark.parametrize("name", NAMES)
def test_a_masked_step_changes_nothing_and_gives_zero(device, name):
    call, tokens, parameters, state = one_token(name, 2, 2, device)
    expected, final = call(*tokens, *parameters, initial_state=state, output_final_state=True)
    before = state.clone()
    for x in tokens:
        x[0] = torch.nan
    mask = torch.tensor([[True], [False]], device=device)
    out = STEPS[name](*tokens, *parameters, state, key_padding_mask=mask)
    assert torch.equal(state[0], before[0])
    assert not out[0].any()
    assert_within(out[1], expected[1], 1e-5)
    assert_within(state[1], final[1], 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_slots_choose_rows_of_a_pool(device, name):
    call, tokens, parameters, pool = one_token(name, 4, 6, device)
    expected, final = call(
        *(x[:2] for x in tokens), *parameters, initial_state=pool[[5, 0]], output_final_state=True
    )
    before = pool.clone()
    for x in tokens:
        x[2:] = torch.nan
    slots = torch.tensor([5, 0, -1, 2], device=device)
    out = STEPS[name](*tokens, *parameters, pool, slots=slots, key_padding_mask=slots[:, None] == 2)
    assert_within(out[:2], expected, 1e-5)
    assert not out[2:].any()
    assert_within(pool[[5, 0]], final, 1e-5)
    assert torch.equal(pool[1:5], before[1:5])


@pytest.mark.parametrize("name", NAMES)
def test_a_step_allocates_nothing_of_the_states_size(name):
    _, tokens, parameters, state = one_token(name, 2, 2)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        STEPS[name](*tokens, *parameters, state)
    assert 0 < max(x.self_cpu_memory_usage for x in profile.events()) < state.nbytes / 2


@pytest.mark.parametrize("name", NAMES)
def test_a_step_of_no_sequences(device, name):
    _, tokens, parameters, state = one_token(name, 0, 0, device)
    assert STEPS[name](*tokens, *parameters, state).shape == (0, 1, H, V)


@pytest.mark.parametrize("name", NAMES)
def test_a_refused_step_changes_nothing(name):
    _, tokens, parameters, state = one_token(name, 2, 2)
    inputs, before = tokens + parameters, state.clone()
    faults = [
        lambda x: x.clone().requires_grad_(),
        lambda x: x.to("meta"),
        lambda x: torch.cat([x, x, x]),
    ]
    calls = [
        partial(STEPS[name], *inputs[:i], fault(x), *inputs[i + 1 :], state)
        for i, x in enumerate(inputs)
        for fault in faults
    ]
    calls += [
        partial(STEPS[name], *inputs, state, **options)
        for options in (
            {"key_padding_mask": torch.zeros(2, 1)},
            {"key_padding_mask": torch.zeros(2, dtype=torch.bool)},
            {"slots": torch.tensor([1, 1])},
            {"slots": torch.tensor([0, 2])},
            {"slots": torch.tensor([0.0, 1.0])},
            {"accepted": [1, 2]},
            {"keeps_oldest": True},
        )
    ]
    for call in calls:
        with pytest.raises((TypeError, ValueError, RuntimeError), match="linattn: "):
            call()
        assert torch.equal(state, before)


@pytest.mark.parametrize("name", NAMES)
def test_a_state_that_would_need_converting_is_refused(name):
    _, tokens, parameters, state = one_token(name, 2, 2)
    with pytest.raises(TypeError, match=r"linattn: state.* must be float32, .*, got float64"):
        STEPS[name](*tokens, *parameters, state.double())
    with pytest.raises(ValueError, match="linattn: state must be a tensor of 4 dimensions"):
        STEPS[name](*tokens, *parameters, None)


@pytest.mark.parametrize("name", NAMES)
def test_mixed_dtypes_are_served_on_a_half_precision_pool(device, name):
    call, _, per_token, parameters, shape = draw(name, 1)
    tokens, parameters = on(device, F32, per_token), on(device, F32, parameters)
    tokens[::2] = on(device, BF16, tokens[::2])
    pool, offsets = torch.randn(3, *shape).to(device, F16), [0, 1, 30]
    packing = {"cu_seqlens": torch.tensor(offsets, device=device), "output_final_state": True}
    expected, final = call(*tokens, *parameters, initial_state=pool[[2, 2]].float(), **packing)
    out = STEPS[name](
        *tokens, *parameters, pool, cu_seqlens=offsets, slots=[1, 0], read_slots=[2, 2]
    )
    assert out.dtype == expected.dtype
    assert_within(out, expected, BOUNDS[out.dtype])
    assert_within(pool[[1, 0]], final, BOUNDS[F16])


def test_a_skip_that_varies_by_token_leaves_out_what_a_step_skips(device):
    """Python applies such a D, and then z, after the operator."""
    inputs = SSD.draw(device, (1, 9), rows=2)
    inputs["D"] = torch.randn_like(inputs["x"])
    expected = SSD.call(SSD.cut(SSD.pick(inputs, [0]), slice(3)) | {"D": inputs["D"][:, :3]})[0]
    inputs["x"][:, 3:] = torch.nan
    inputs |= {"cu_seqlens": [0, 3, 7], "slots": [0, -1]}
    out = SSD.step(inputs | {"dry_run": True})
    assert_within(out[:, :3], expected, BOUNDS[F32])
    assert not out[:, 3:].any()
    assert SSD.step(inputs | {"accepted": [2, 0]}).size(1) == 0


@pytest.mark.parametrize("dtype", [F32, F16], ids=short)
@pytest.mark.parametrize(
    "feature_map", [torch.sigmoid, RandomFeatures(16, 16)], ids=["plain", "exp"]
)
def test_a_callable_feature_map_serves_a_half_precision_pool(dtype, feature_map):
    inputs = ATTENTION.draw("cpu", (1, 24), dtype, rows=4) | {"feature_map": feature_map}
    requests = [Request(20, 0, read=3, snapshot=(9, 2)), Request(1, 1), Request(2, -1)]
    lists, pool = keywords(requests, is_packed=True), with_pool(inputs, BF16)
    expected = ATTENTION.results(
        with_pool(ATTENTION.pick(ATTENTION.cut(pool, slice(20)), [0], [3]), F32)
    )
    out = ATTENTION.step(pool | lists)
    assert out.dtype == dtype
    assert_within(out[:, :, :20], expected["out"], BOUNDS[dtype])
    assert not out[:, :, 21:].any()
    assert_within(pool["state"].kv[:1], expected["state.kv"], BOUNDS[BF16])


def test_the_keywords_of_a_step_are_used():
    q, k, v = torch.randn(3, B, 1, H, K)
    start = torch.randn(B, H, K, K)
    for call, step, gates, options in (
        (models.retention, models.retention_step, [], {"gamma": 0.5, "scale": 2.0}),
        (models.gated_delta_rule, models.gated_delta_rule_step, [None, None], {"scale": 2.0}),
        (models.rwkv6, models.rwkv6_step, [-q.abs(), q[0, 0]], {"scale": None}),
    ):
        expected, _ = call(q, k, v, *gates, initial_state=start, **options)
        assert_within(step(q, k, v, *gates, start.clone(), **options), expected, 1e-5)
