"""Under batch_invariant, a sequence's bits depend on nothing but its tokens and its state."""

from itertools import pairwise

import pytest
import torch
from cases import every_operator, grid
from contract import BF16, F32, assert_equal, random_mask
from descriptions.arguments import in_form, parts
from serving import Request, check_step, rows_of, with_pool

import linattn

SLOW = {"marks": pytest.mark.beyond_emulation}
SIZES = {
    "attention": grid(rule=["plain", "delta+token"], heads=1)
    + grid(rule="channel", shared=(4, 1), key_dim=20, value_dim=40, **SLOW)
    + grid(rule=["plain", "delta+token"], heads=1, key_dim=128, dtype=BF16, **SLOW),
    "gated_delta_rule": grid(**SLOW),
    "rwkv6": grid(heads=1),
    "rwkv7": grid(heads=1, **SLOW),
    "ssd": grid(heads=1, **SLOW),
    "window": grid(heads=1) + grid(window=70, held=(80, 30, 3), **SLOW),
}
every_size = every_operator({"dtype": [F32, BF16]}, **SIZES)


@pytest.fixture(autouse=True)
def _invariant(fresh_memory_holds_nan):
    with linattn.batch_invariant():
        yield


def stepped(op, inputs, row, **keywords):
    """A step's output and one row of its pool, by name."""
    return {"out": op.step(inputs | keywords)} | rows_of(op, inputs, [row])


@every_size
def test_it_gives_the_references_results(device, op, draw):
    requests = [Request(1, 0), Request(20, 1, read=-1, snapshot=(7, 3)), Request(0, 2, read=4)]
    check_step(op, draw(device, (1, 22), rows=5), requests)


@every_size
def test_the_batch_and_its_padding_change_no_bit(device, op, draw):
    batch = draw(device, (3, 70))
    for length in (1, 65):
        inputs = op.cut(batch, slice(length))
        for form in ("stateless", "given"):
            alone = op.results(in_form(op.pick(inputs, [1]), form))
            together = op.results(in_form(inputs, form))
            assert_equal({name: x[1:2] for name, x in together.items()}, alone)
        is_padding = torch.arange(70) >= torch.tensor([[70], [length], [3]])
        padded = op.results(batch | {"key_padding_mask": is_padding.to(device)})
        padded["out"] = op.at(padded["out"], slice(length))
        assert_equal({name: x[1:2] for name, x in padded.items()}, alone)


@every_size
def test_packing_the_form_and_the_pools_layout_change_no_bit(device, op, draw):
    """The sequences are one token, and then 65 from the empty state, and then 20."""
    offsets = [0, 1, 66, 86]
    inputs = draw(device, (1, 90), rows=3)
    packing = {"cu_seqlens": torch.tensor(offsets, device=device)}
    plain, called = op.results(in_form(inputs, "stateless") | packing), op.results(inputs | packing)
    pools = [with_pool(inputs), with_pool(inputs, is_transposed=True)]
    outs = [op.step(x | packing | {"slots": [0, 1, 2], "read_slots": [0, -1, 2]}) for x in pools]
    for n, times in enumerate(slice(*x) for x in pairwise(offsets)):
        own = op.cut(op.pick(inputs, [0], rows=[n]), times)
        given, empty = op.results(own), op.results(in_form(own, "empty"))
        assert torch.equal(op.at(plain["out"], times), empty["out"])
        rows = {name: x[n : n + 1] for name, x in called.items()}
        assert_equal(rows | {"out": op.at(called["out"], times)}, given)
        for pool, out in zip(pools, outs, strict=True):
            served = {"out": op.at(out, times)} | rows_of(op, pool, [n])
            assert_equal(served, empty if n == 1 else given)


@every_size
def test_cuts_and_snapshots_at_multiples_of_64_change_no_bit(device, op, draw):
    drawn = draw(device, (1, 129), rows=2)
    for inputs in (drawn, drawn | {"key_padding_mask": random_mask((1, 129), 0.2, device)}):
        whole = op.results(op.pick(inputs, [0]))
        pool, outs, states = with_pool(inputs), [], []
        for times in pairwise([0, 64, 128, 129]):
            outs.append(op.step(op.cut(pool, slice(*times)) | {"slots": [0]}))
            states.append(rows_of(op, pool, [0]))
        assert_equal({"out": torch.cat(outs, op.time_axis)} | states[-1], whole)
        pool = with_pool(inputs)
        snapshot = {"slots": [0], "snapshot_at": [64], "snapshot_slots": [1]}
        assert_equal(stepped(op, pool, 0, **snapshot), whole)
        assert_equal(rows_of(op, pool, [1]), states[0])


@every_operator(
    {"dtype": [F32, BF16], "length": 2113, **SLOW},
    attention=grid(rule=["plain", "delta+token"], heads=1, key_dim=32),
    gated_delta_rule=grid(heads=1, key_heads=1, key_dim=32, value_dim=32),
    rwkv6=grid(heads=1, key_dim=32),
    rwkv7=grid(heads=1, key_dim=32),
    ssd=grid(heads=1, key_dim=32, value_dim=32),
    scans=grid(channels=3, length=8257),
    window=grid(heads=1, key_dim=32),
)
def test_a_long_sequence_has_the_same_bits_on_any_threads(device, threads, op, draw, length):
    """Otherwise it would be split, and its pieces would not."""
    inputs = draw(device, (1, length))
    threads(1)
    outs, state = [], inputs["state"]
    for begin in range(0, length, 192):
        out, state = op.call(op.cut(inputs, slice(begin, begin + 192)) | {"state": state})
        outs.append(out)
    expected = {"out": torch.cat(outs, op.time_axis)} | parts(state)
    threads(5)
    assert_equal(op.results(inputs), expected)
    assert_equal(stepped(op, inputs, 0), expected)
