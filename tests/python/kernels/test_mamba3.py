"""Mamba-3's recurrence, at rank 1 and in its MIMO form."""

import math

import pytest
import torch
from contract import BF16, F16, F32, F64, assert_equal, assert_within, random_mask, short
from descriptions.arguments import FORMS, in_form, on_state, parts, replace
from descriptions.mamba3 import MAMBA3 as op
from serving import Request, check_step, rows_of, with_pool

import linattn

pytestmark = pytest.mark.usefixtures("fresh_memory_holds_nan")

SLOW = pytest.mark.beyond_emulation
each_rank = pytest.mark.parametrize("rank", [None, pytest.param(3, marks=SLOW)])


def test_the_reference_is_the_equation():
    """Two tokens of one number each, after a state of 1 whose last key and value are 2 and 3."""
    q, k, v = torch.tensor([[1.0, 2], [5, 7], [1, -1]]).view(3, 1, 2, 1, 1)
    decay, dt, lam = torch.tensor([[0.5, 0.25], [2, 4], [0.75, 0.5]]).view(3, 1, 2, 1)
    state = torch.ones(1, 1, 1, 1), torch.full((1, 1, 1), 2.0), torch.full((1, 1, 1), 3.0)
    first = 0.5 * (1 + 0.25 * 2 * 2 * 3) + 0.75 * 2 * 5
    second = 0.25 * (first + 0.5 * 4 * 5) - 0.5 * 4 * 7
    for library in (linattn.reference, linattn.models):
        out, final = library.mamba3(q, k, v, decay.log(), dt, lam, 1.0, state, True)
        assert out.flatten().tolist() == pytest.approx([first, 2 * second])
        assert [x.item() for x in final] == pytest.approx([second, 7, -1])


@SLOW
@each_rank
@pytest.mark.parametrize(
    ("dtype", "heads", "scale"),
    [(F64, (1, 2, 4), None), (F32, (4, 1, 2), -0.5), (BF16, (2, 2, 2), 1.0), (F16, (1, 1, 1), 1.0)],
    ids=short,
)
def test_calls_and_steps(device, rank, dtype, heads, scale):
    inputs = op.draw(device, (2, 37), dtype, heads=heads, rank=rank, scale=scale)
    inputs["g"][:, 20] = -math.inf
    for form in FORMS:
        op.check(in_form(inputs, form))
    for length in (0, 1):
        op.check(op.cut(inputs, slice(length)), floor=1)
    if rank is None or dtype.itemsize > 2:  # a MIMO token is enough for a chunk, which rounds
        op.check_steps(op.cut(inputs, slice(3)))


@each_rank
@pytest.mark.parametrize("is_invariant", [False, pytest.param(True, marks=SLOW)])
def test_masks_and_packing_whatever_the_ignored_tokens_hold(device, rank, is_invariant):
    """The second sequence has no token, and the third only ignored ones."""
    t = torch.arange(50, device=device)[None]
    mask = random_mask((1, 50), 0.3, device) | ((t >= 8) & (t < 13))
    inputs = op.with_nans(op.draw(device, (1, 50), rows=4, rank=rank), mask | (t >= 45))
    inputs |= {"key_padding_mask": mask, "cu_seqlens": torch.tensor([0, 9, 9, 12, 45]).to(device)}
    with linattn.batch_invariant() if is_invariant else torch.enable_grad():
        for form in FORMS:
            results = op.check(in_form(inputs, form))
    for name, x in parts(inputs["state"]).items():
        assert torch.equal(results[name][1:3], x[1:3]), name


@SLOW
@each_rank
@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
@pytest.mark.parametrize("start", [1, 16, 43, 64])
def test_later_tokens_change_no_earlier_bit(device, rank, dtype, start):
    for masks in ({}, {"key_padding_mask": random_mask((1, 70), 0.2, device)}):
        inputs = in_form(op.draw(device, (1, 70), dtype, rank=rank, key_dim=64), "stateless")
        before = op.call(inputs | masks)[0]
        for name, x in op.per_token(inputs).items():
            x[:, start:] *= 0.37 if name == "lam" else 1e3
        after = op.call(inputs | masks)[0]
        assert torch.equal(before[:, :start], after[:, :start])
        assert not torch.equal(before, after)


@SLOW
@each_rank
@pytest.mark.parametrize(("dtype", "pool"), [(F32, F32), (BF16, BF16)], ids=short)
def test_every_keyword_of_serving(device, rank, dtype, pool):
    requests = [Request(1, 3), Request(20, 0, read=5, snapshot=(7, 4)), Request(2, -1)]
    requests += [Request(0, 2, read=5), Request(3, 1, read=-1)]
    inputs = with_pool(op.draw(device, (1, 28), dtype, rows=6, rank=rank), pool)
    check_step(op, inputs | {"key_padding_mask": random_mask((1, 28), 0.2, device)}, requests)
    drafts = op.cut(op.pick(inputs, [0, 0], rows=[0, 1, 2]), slice(4))
    drafts = replace(drafts, {"state.key": drafts["state"].key.mT.contiguous().mT})
    check_step(op, drafts, [Request(4, 2), Request(4, 2)], is_packed=False, dry_run=True)
    commits = [Request(4, 2, accepted=3, snapshot=(1, 1)), Request(4, 0, accepted=0)]
    check_step(op, drafts, commits, is_packed=False)


@SLOW
@each_rank
def test_under_batch_invariant_a_sequence_has_the_same_bits_in_any_call(device, rank):
    batch = op.draw(device, (3, 70), rank=rank)
    own = op.pick(batch, [1])
    with linattn.batch_invariant():
        whole = {name: x[1:2] for name, x in op.results(batch).items()}
        outs = [op.step(op.cut(own, times)) for times in (slice(64), slice(64, 70))]
    assert_equal({"out": torch.cat(outs, 1)} | rows_of(op, own, [0]), whole)


@SLOW
def test_mixed_dtypes_and_autocast(device):
    inputs = op.draw(device, (2, 9))
    lowered = inputs | {name: inputs[name].to(BF16) for name in op.lowered}
    with torch.autocast(device, BF16):
        results = op.results(inputs)
    assert_equal(results, op.results(lowered))
    out, state = op.call(inputs | {"v": lowered["v"], "dt": inputs["dt"].double()})
    assert (out.dtype, state.kv.dtype) == (BF16, F32)
    assert_within(out, results["out"], 1e-2)


@SLOW
def test_gradients_pass_through_a_state_that_a_step_then_overwrites(device):
    inputs = op.draw(device, (2, 9))
    k = inputs["k"].requires_grad_()
    expected = torch.autograd.grad(op.call(inputs)[0][:, 4:].sum(), k)[0]
    state = op.call(op.cut(inputs, slice(4)))[1]
    out, state = op.call(op.cut(inputs, slice(4, 9)) | {"state": state})
    with torch.no_grad():
        op.step(on_state(torch.detach, inputs | {"state": state}))
    assert_within(torch.autograd.grad(out.sum(), k)[0], expected, 1e-5)
