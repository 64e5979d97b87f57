"""What every operator promises about masks, packed sequences, continued states and pools."""

from itertools import pairwise

import pytest
import torch
from cases import every_operator, grid
from contract import BF16, BOUNDS, DTYPES, F32, RULES, assert_equal, assert_within, random_mask
from descriptions.arguments import as_leaves, floating, in_form, on_state, parts, without
from descriptions.window import squares

pytestmark = pytest.mark.usefixtures("fresh_memory_holds_nan")

I32, I64 = torch.int32, torch.int64


def assert_no_trace(op, results, inputs, ignored):
    """An ignored token has no gradient, and no output unless it still has a query."""
    read = ["out", *["d" + name for name in op.queries]] if op.queries else []
    for name in op.token_results(inputs):
        assert name in read or not op.where(results[name], ignored).any(), name


@every_operator(
    {"dtype": [F32, BF16], "length": 40, "ends": (30, 5), "period": 18, "forms": ("given",)},
    attention=grid(rule=["plain", "delta+channel"], heads=1),
    rwkv7=grid(heads=1),
    conv=grid(channels=4, taps=[3, 8], length=600, ends=(530, 40), period=270),
    scans=grid(channels=4, length=200, ends=(170, 20), period=90, forms=("empty", "given")),
    window=grid(heads=1),
)
def test_an_ignored_token_is_absent_whatever_it_holds(
    device, op, draw, length, ends, period, forms
):
    t = torch.arange(length, device=device)
    rows = [t < ends[0], t > ends[1], (t > 1) & (t < length - 2), t % 3 == 0, t % period != 5]
    mask = torch.stack([*rows, t >= 0], 1).T
    inputs = op.with_nans(draw(device, mask.shape), mask, spare=op.queries)
    for form in forms:
        results = op.check(in_form(inputs, form) | {"key_padding_mask": mask})
        assert_no_trace(op, results, inputs, mask)
    for name, x in parts(inputs["state"]).items():
        assert torch.equal(results[name][-1], x[-1]), name
    for b, ignored in enumerate(mask):
        own = {name: x[b : b + 1] for name, x in results.items() if name.startswith("state")}
        own["out"] = op.at(results["out"][b : b + 1], ~ignored)
        op.assert_agree(own, op.results(op.cut(op.pick(inputs, [b]), ~ignored)), op.dtype(inputs))


FEW = [(0,), (0, 5, 5, 9), (0, 50, 100)]
UNMASKED = {"key_padding_mask": None}


@every_operator(
    {
        "dtype": [F32, BF16],
        "length": 128,
        "offsets": FEW,
        "integers": (I64, I32),  # of the offsets, with and without a state
        "share": 0.2,  # of the tokens that are ignored, beside the first `padding`
        "padding": 0,
        "stateless": {},  # what differs in the call without a state; None makes no such call
        "floor": 0,
    },
    attention=[
        row
        for offsets, length in [((0, 5, 5, 9), 9), ((0, 50, 100), 128), ((0,), 4), ((0, 0, 0), 0)]
        for row in grid(
            offsets=offsets,
            length=length,
            integers=[(I64, I32), (I32, I64)],
            share=0,
            stateless={"is_causal": False, "feature_map": torch.sigmoid},
        )
    ]
    + grid(rule=RULES, length=100, offsets=(0, 45, 45, 90), share=0.3, padding=20, stateless=None),
    rwkv7=grid(offsets=[*FEW[1:], (0, 1, 33, 41, 128)], stateless=None) + grid(offsets=FEW[1]),
    conv=grid(
        length=600,
        offsets=[*FEW, (0, 1, 2, 300, 301, 600)],
        stateless=UNMASKED | {"activation": None},
    ),
    scans=grid(length=300, offsets=[*FEW, (0, 1, 2, 200, 201, 300)], stateless=UNMASKED),
    window=grid(
        length=300,
        offsets=[*FEW[:2], (0, 150, 151, 290), (0, 300)],
        integers=(I32, I32),
        share=[0, 0.4],
        floor=1,
        shared=(4, 2),
        window=20,
        weighted_heads=4,
        held=(30, 1, 10),
    ),
)
def test_packed_sequences(
    device, op, draw, length, offsets, integers, share, padding, stateless, floor
):
    t = torch.arange(length, device=device)[None]
    tail, cu_seqlens = t >= offsets[-1], torch.tensor(offsets, device=device)
    inputs = op.with_nans(draw(device, (1, length), rows=len(offsets) - 1), tail)
    if share:
        inputs["key_padding_mask"] = random_mask((1, length), share, device) | (t < padding)

    def check(inputs, cu_seqlens):
        mask = inputs.get("key_padding_mask")
        ignored = tail if mask is None else mask
        inputs = op.with_nans(inputs, ignored, spare=op.queries)
        results = op.check(inputs | {"cu_seqlens": cu_seqlens}, floor=floor)
        assert_no_trace(op, results, inputs, ignored)
        assert not any(op.where(results[name], tail).any() for name in op.token_results(inputs))
        return results

    results, empty = check(inputs, cu_seqlens.to(integers[0])), cu_seqlens.diff() == 0
    for name, x in parts(inputs["state"]).items():
        assert torch.equal(results[name][empty], x[empty]), name
    if stateless is not None:
        strided = cu_seqlens.to(integers[1]).repeat_interleave(2)[::2]
        check(without(inputs, "state") | stateless, strided)


@every_operator(
    {"dtype": [F32, BF16], "offsets": (0, 21, 40, 60), "form": "given", "options": {}},
    attention=grid(offsets=(0, 7, 30, 50), form="stateless", options=[{}, {"is_causal": False}]),
    rwkv7=grid(heads=1),
    window=grid(
        offsets=(0, 70, 90, 200), heads=1, window=20, linear_log_weight=0.0, form="stateless"
    ),
)
def test_nan_stays_in_its_packed_sequence(device, op, draw, offsets, form, options):
    inputs = in_form(draw(device, (1, offsets[-1]), rows=3), form) | options
    inputs["cu_seqlens"] = torch.tensor(offsets, device=device)
    t = torch.arange(offsets[-1], device=device)[None]
    second = (offsets[1] <= t) & (t < offsets[2])
    clean, spoiled = op.evaluate(inputs), op.evaluate(op.with_nans(inputs, second))
    for name in op.token_results(inputs):
        assert torch.equal(op.where(spoiled[name], ~second), op.where(clean[name], ~second)), name
        # Every gradient of attention has another token as a factor. A scan's dx need not.
        if name == "out" or op.queries:
            assert op.where(spoiled[name], second).isnan().all(), name
    for name in clean:
        assert "state" not in name or torch.equal(spoiled[name][::2], clean[name][::2]), name


@every_operator(
    {"dtype": DTYPES, "shape": (2, 20)},
    attention=grid(rule=["plain", *RULES], dtype=[F32, BF16], shape=(1, 15)),
    rwkv7=grid(dtype=[F32, BF16], heads=1),
    conv=grid(taps=[1, 4, 5]),
    scans=grid(shape=(2, 40)),
    window=grid(dtype=[F32, BF16], heads=1),
)
def test_whole_continued_and_stepwise_agree(device, op, draw, shape):
    mask = random_mask(shape, 0.3, device)
    inputs = op.with_nans(draw(device, shape), mask, spare=op.queries) | {"key_padding_mask": mask}
    whole, outs, state = op.results(inputs), [], inputs["state"]
    for times in pairwise([0, 1, 1, 3, None]):
        out, state = op.call(op.cut(inputs, slice(*times)) | {"state": state})
        outs.append(out)
    op.assert_agree({"out": torch.cat(outs, op.time_axis)} | parts(state), whole, op.dtype(inputs))
    stepped = op.check_steps(inputs)
    op.assert_agree(stepped, whole, op.dtype(inputs))


@every_operator({"shape": (2, 40)}, scans=grid(shape=(2, 100), channels=5))
def test_gradients_pass_from_one_call_to_the_one_before(device, op, draw):
    inputs, state = as_leaves(without(draw(device), "state")), None
    for times in (slice(0), slice(30), slice(30, None)):
        out, state = op.call(op.cut(inputs, times) | {"state": state})
    whole, leaves = op.at(op.call(inputs)[0], times), floating(inputs)
    grads = [torch.autograd.grad(y.square().sum(), [*leaves.values()]) for y in (out, whole)]
    for name, ours, expected in zip(leaves, *grads, strict=True):
        assert_within(ours, expected, BOUNDS[F32], name)


@every_operator({"shape": (2, 20)}, scans=grid(channels=4))
def test_a_step_may_come_before_the_backward_pass(device, op, draw):
    inputs = draw(device)
    x = inputs[op.lowered[0]].requires_grad_()
    expected = torch.autograd.grad(op.call(inputs)[0].sum(), x)
    out, state = op.call(inputs)
    with torch.no_grad():
        op.step(op.cut(inputs, slice(1)) | {"state": state.detach()})
    assert torch.equal(*torch.autograd.grad(out.sum(), x), *expected)


POOLED_ATTENTION = {"shared": (4, 1), "key_dim": 20, "value_dim": 70}
POOLED_WINDOW = {"shape": (4, 4), "sinks": 1, "held": (2, 0, 9, 9, 5, 0), "linear_log_weight": 0.0}
POOLS = {
    "attention": grid(rule=["plain", "delta+channel"], **POOLED_ATTENTION)
    + grid(rule="token", values_first=True, **POOLED_ATTENTION),
    "conv": grid(channels=12),
    "scans": grid(channels=32, planes=16),
}


@every_operator(
    {"dtype": [F32, BF16], "integers": [I64, I32], "shape": (4, 1), "rows": 6, "is_masked": True},
    **POOLS,
    window=grid(feature_map=["elu", squares, None], integers=I64, is_masked=False, **POOLED_WINDOW)
    + grid(integers=I32),
)
def test_each_sequence_takes_its_slot(device, op, draw, integers, shape, is_masked):
    """The second sequence is skipped, and a mask ignores the third."""
    sequence = torch.arange(4, device=device)[:, None].expand(shape)
    inputs = op.with_nans(draw(device, shape), sequence == 1)
    if is_masked:
        inputs = op.with_nans(inputs, sequence == 2, spare=op.queries)
        inputs["key_padding_mask"] = sequence == 2
    before = parts(on_state(torch.clone, inputs)["state"])
    alone = op.pick(inputs, [0, 2, 3], rows=[5, 0, 2])
    called = op.results(alone)
    expected = {"out": op.decode(alone)} | parts(alone["state"])
    if op.steps_like_a_call:
        assert_equal(expected, called)
    slots = torch.tensor([5, -1, 0, 2], device=device, dtype=integers).repeat_interleave(2)[::2]
    out = op.decode(inputs | {"slots": slots})
    assert torch.equal(out[[0, 2, 3]], expected["out"])
    assert not out[[1, 2] if is_masked and not op.queries else 1].any()
    untouched = [0, 1, 3, 4] if is_masked else [1, 3, 4]
    for name, x in parts(inputs["state"]).items():
        assert torch.equal(x[[5, 0, 2]], expected[name]), name
        assert torch.equal(x[untouched], before[name][untouched]), name


@every_operator({"shape": (4, 1), "rows": 0}, **POOLS)
def test_all_may_be_skipped_even_in_an_empty_pool(device, op, draw):
    slots = torch.tensor([-1, -1, -5, -(2**40)], device=device)
    assert not op.step(draw(device) | {"slots": slots}).any()
