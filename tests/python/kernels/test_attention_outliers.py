"""A huge token must not spoil the gradients of tokens that cannot see it, or have forgotten it."""

import pytest
import torch
from contract import (
    BF16,
    BOUNDS,
    F16,
    F32,
    FLOAT32_DECAY_GRAD,
    FLOAT32_DQ_FROM_STATE,
    assert_within,
    gates,
    random_state,
    short,
    single_and_half,
    thread_counts,
    tokens,
)
from descriptions import ATTENTION
from descriptions.arguments import attention_call, for_reference
from descriptions.attention import check

import linattn

SPAN = 128  # the tokens for which a forgotten spike may linger, by docs/numerics.md


def check_gradients(inputs, part, state=False, *, loss_on=slice(None), **options):
    """Hold the gradients of the tokens in `part` to the bounds, for a loss on some outputs."""
    dtype = inputs[0].dtype
    weights = torch.zeros_like(inputs[2])
    weights[:, :, loss_on] = torch.randn(weights.shape)[:, :, loss_on].to(weights)

    def upstream(name, like):
        return weights.to(like) if name == "out" else torch.zeros_like(like)

    if state is False:
        options["is_causal"] = True
    given = attention_call(inputs, state, **options)
    actual = ATTENTION.evaluate(given, upstream)
    expected = ATTENTION.evaluate(for_reference(given), upstream, ATTENTION.reference)
    for name in {"dquery", "dkey", "dvalue", "dlog_decay", "dbeta"} & set(actual):
        is_decay = name == "dlog_decay" and dtype == F32
        bound = FLOAT32_DECAY_GRAD[3] if is_decay else BOUNDS[dtype]
        assert_within(actual[name][:, :, part], expected[name][:, :, part], bound, name)


@pytest.mark.parametrize("rule", ["none", "token", "channel"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(F32, 1e4), (F32, 1e6), (BF16, 1e6), (F16, 1e3)], ids=short
)
@pytest.mark.parametrize("where", [1, 77, 128, 129, 255])
def test_a_later_token_leaves_earlier_gradients_alone(device, rule, dtype, size, where):
    inputs = tokens((1, 2, 256, 16), device, dtype)
    for x in inputs[1:]:
        x[:, :, where] *= size
    state = random_state(*inputs[1:]) if where == 1 else False  # without it, dq[0] vanishes
    earlier = slice(where)
    options = gates(rule, inputs, strength=0.01)
    check_gradients(inputs, earlier, state, loss_on=earlier, **options)


@thread_counts(1, 3)
@single_and_half
def test_that_holds_in_split_masked_and_packed_sequences(device, threads, count, dtype):
    threads(count)
    inputs = tokens((1, 1, 1500, 32), device, dtype, mean=1.0)
    mask = torch.zeros(1, 1500, dtype=torch.bool, device=device)
    mask[:, 20:200] = mask[:, 1000:1100] = True  # a span starts in each
    for x in inputs[1:]:
        x[:, :, 1100:] *= 1e5
    options = {"key_padding_mask": mask, "cu_seqlens": torch.tensor([0, 20, 1500], device=device)}
    check_gradients(inputs, slice(1100), loss_on=slice(1100), **options)


@single_and_half
@pytest.mark.parametrize("rule", ["token", "token, bare", "channel", "delta+token"])
@pytest.mark.parametrize("where", [0, 127, 200])
def test_a_forgotten_spike_leaves_later_gradients_alone(device, dtype, rule, where):
    inputs = tokens((1, 2, 600, 16), device, dtype)
    inputs[2][:, :, where] *= 1e4
    options = gates(rule.removesuffix(", bare"), inputs, strength=0.5)
    if "bare" in rule:
        options |= {"feature_map": "identity", "normalize": False}
    remembered = options["log_decay"][:, :, where + 1 :].cumsum(2).movedim(2, 0).flatten(1).amax(1)
    forgotten = where + 1 + int((1e4 * remembered.exp() > 1).sum())
    assert forgotten + SPAN < 450
    check_gradients(inputs, slice(forgotten + SPAN, None), **options)


@single_and_half
def test_huge_values_before_a_reset_do_not_linger_in_a_long_memory(device, dtype):
    inputs = tokens((1, 2, 500, 16), device, dtype)
    inputs[2][:, :, :130] += 1e4
    options = gates("token", inputs, strength=1e-3)
    options["log_decay"][:, :, 130] = -torch.inf
    check_gradients(inputs, slice(130, None), **options)


@single_and_half
def test_a_state_with_almost_no_weight_is_no_outlier(device, dtype):
    inputs = tokens((1, 2, 200, 16), device, dtype)
    kv, z = random_state(*inputs[1:])
    check(inputs, (kv, z * 1e-6))


@single_and_half
@pytest.mark.parametrize("key", [0.0, -20.0], ids=["seen", "unseen"])
def test_a_huge_first_value_is_not_the_centre(device, dtype, key):
    inputs = tokens((1, 2, 128, 64), device, dtype)
    inputs[1][:, :, 0] += key
    inputs[2][:, :, 0] *= 30
    check_gradients(inputs, slice(64, None))


@pytest.mark.parametrize(("dtype", "mean"), [(F32, 100.0), (BF16, 10.0)], ids=short)
@pytest.mark.parametrize(
    ("rule", "strength"), [("none", 0), ("token", 0.01), ("channel", 1.0)], ids=short
)
@thread_counts(1, 3)
def test_a_large_mean_costs_no_accuracy(device, threads, count, dtype, mean, rule, strength):
    threads(count)
    if dtype == F32 and rule != "none":
        mean /= 4  # in a split sequence the decay's gradient feels the mean; see docs/numerics.md
    inputs = tokens((1, 1, 1100, 32), device, dtype, mean=mean)
    check(inputs, is_causal=True, **gates(rule, inputs, strength=strength))


@pytest.mark.beyond_emulation
def test_the_query_gradient_from_a_long_state_with_a_mean(device):
    inputs = tokens((1, 1, 16384, 32), device, mean=1.0)
    upstream = torch.randn(1, 1, 256, 32).to(device)
    query = inputs[0][:, :, -256:].requires_grad_()
    _, state = linattn.linear_attention_with_state(*(x[:, :, :-256] for x in inputs))
    key, value = (x[:, :, -256:] for x in inputs[1:])
    out, _ = linattn.linear_attention_with_state(query, key, value, state)
    exact = [x.double().requires_grad_() for x in inputs]
    exact_out = linattn.linear_attention(*exact, is_causal=True)[:, :, -256:]
    expected = torch.autograd.grad(exact_out, exact[0], upstream.double())[0][:, :, -256:]
    assert_within(torch.autograd.grad(out, query, upstream)[0], expected, FLOAT32_DQ_FROM_STATE)


def test_the_centre_follows_a_mean_that_drifts(device):
    inputs = tokens((1, 2, 4096, 16), device)
    inputs[2] += torch.linspace(0, 30, 4096, device=device)[:, None] ** 2
    check_gradients(inputs, slice(256))


@single_and_half
def test_a_later_overflow_of_the_delta_rule_stays_in_its_chunk(device, dtype):
    inputs = tokens((1, 1, 128, 16), device, dtype)
    options = gates("delta", inputs) | {"feature_map": "identity", "is_causal": True}
    inputs[1] /= 8
    before = linattn.linear_attention(*inputs, **options)
    inputs[1][:, :, 70:] = 1e19
    assert torch.equal(linattn.linear_attention(*inputs, **options)[:, :, :64], before[:, :, :64])


@pytest.mark.parametrize("rule", ["delta+token", "delta+channel"])
def test_l2norm_keeps_huge_later_keys_from_earlier_outputs(device, rule):
    inputs = tokens((1, 1, 32, 16), device, BF16)
    options = gates(rule, inputs) | {"is_causal": True}
    before = linattn.linear_attention(*inputs, **options)
    for x in inputs[:2]:
        x[:, :, 20:] *= 1e20
    assert torch.equal(linattn.linear_attention(*inputs, **options)[:, :, :20], before[:, :, :20])


def test_a_later_nan_stays_out_of_the_padding_before_it(device):
    query, key, value = tokens((1, 1, 200, 16), device)
    value[:, :, 100] = torch.nan
    mask = (torch.arange(200, device=device) < 100)[None]
    out = linattn.linear_attention(
        query.requires_grad_(), key, value, is_causal=True, key_padding_mask=mask
    )
    (grad,) = torch.autograd.grad(out, query, torch.ones_like(out))
    assert grad[:, :, :64].count_nonzero() == 0
