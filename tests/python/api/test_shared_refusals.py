"""What every operator's step refuses, and what it allocates."""

from functools import partial

import pytest
import torch
from cases import every_operator, grid
from contract import BF16, F32, random_state, short, tokens
from descriptions.arguments import on_state
from refusals import assert_refused
from serving import with_pool

import linattn

STEP = {"shape": (4, 1), "rows": 6}
SIZES = {"shared": (4, 1), "key_dim": 20, "value_dim": 70}
TABLES = {
    "attention": grid(rule=["plain", "delta+channel"], **SIZES)
    + grid(rule="token", values_first=True, **SIZES),
    "conv": grid(channels=12),
}


@every_operator(STEP, **TABLES)
@pytest.mark.parametrize(
    ("slots", "error", "message"),
    [
        ([0, 3, 1, 3], ValueError, "slots must not repeat, got 3 twice"),
        ([0, 1, 2, 6], ValueError, "slots must be below the state's 6 rows, got 6"),
        ([0, 1, 2], ValueError, "slots must have shape [B] = [4], got [3]"),
        ([0.0, 1, 2, 3], TypeError, "slots must be int32 or int64, got float32"),
        ([True] * 4, TypeError, "slots must be int32 or int64, got bool"),
    ],
)
def test_bad_slots_are_refused_and_change_nothing(op, draw, slots, error, message):
    assert_refused(op.step, draw("cpu"), {"slots": torch.tensor(slots)}, error, message)


@every_operator(
    STEP | {"message": "must have shape [N, "},
    **TABLES,
    window=grid(message="state.key must have shape [4, "),
)
def test_a_pool_needs_slots(op, draw, message):
    assert_refused(op.step, draw("cpu"), {}, ValueError, message)


@every_operator(STEP)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"slot": [0, 1, 2, 3]}, TypeError, "a step got an unexpected keyword argument 'slot'"),
        ({"slots": [0, 1, 2.0, 3]}, TypeError, "slots[2] must be an int, got 2.0"),
        ({"read_slots": [0, True, 2, 3]}, TypeError, "read_slots[1] must be an int, got True"),
        ({"accepted": 1}, TypeError, "accepted must be a tensor, got int"),
        ({"accepted": []}, ValueError, "accepted must have shape [B] = [4], got [0]"),
        ({"dry_run": "yes"}, TypeError, "dry_run must be a bool, got str"),
    ],
)
def test_bad_keywords_are_refused_and_change_nothing(op, draw, changes, error, message):
    assert_refused(op.step, draw("cpu") | {"slots": range(4)}, changes, error, message)


def snapshots(at, slots, **others):
    return {"snapshot_at": at, "snapshot_slots": slots} | others


# For four sequences of two tokens, in the first rows of a pool of six.
WRONG_INDICES = [
    ({"read_slots": [0, 1, 6, 3]}, "read_slots must be below the state's 6 rows, got 6 for "),
    ({"accepted": [0, 3, 2, 1]}, "accepted must be from 0 to the length, 2, got 3 for sequence 1"),
    ({"accepted": [0, 1, 2, -1]}, "accepted must be from 0 to the length, 2, got -1 for "),
    (snapshots([0, 0, 0, 0], [4, 6, -1, -1]), "snapshot_slots must be below the state's 6 rows"),
    (snapshots([9, 3, 0, 0], [-1, 4, 5, -1]), "snapshot_at must be at most the length, 2, got 3"),
    (
        snapshots([2, 0, 0, 0], [4, -1, -1, -1], accepted=[1, 1, 1, 1]),
        "snapshot_at must be at most accepted, 1, got 2 for sequence 0",
    ),
    (snapshots([1, 1, -1, 1], [4, 5, 4, 5]), "snapshot_slots must not repeat, got 5 twice"),
    (
        snapshots([1, 1, 1, 1], [-1, 3, -1, -1]),
        "gets a final state, got 3 for sequence 1, which is the slot of sequence 3",
    ),
    (
        snapshots([1, 1, 1, 1], [-1, -1, 2, -1]),
        "gets a final state, got 2 for sequence 2, which is the slot of sequence 2",
    ),
    (
        {"read_slots": [5, 5, 2, 0]},
        "another sequence writes, got 0 for sequence 3, which is the slot of sequence 0",
    ),
    (
        snapshots([1, 1, 1, 1], [4, -1, -1, -1], read_slots=[4, 4, -1, -1]),
        "another sequence writes, got 4 for sequence 1, which is the snapshot slot of sequence 0",
    ),
]


@every_operator({"is_packed": [False, True]})
def test_wrong_indices_are_refused_and_change_nothing(op, draw, is_packed):
    inputs = draw("cpu", (1, 9) if is_packed else (4, 2), rows=6) | {"slots": range(4)}
    if is_packed:
        inputs["cu_seqlens"] = [0, 2, 4, 6, 8]
    for changes, message in WRONG_INDICES:
        assert_refused(op.step, inputs, changes, ValueError, message)


def allocated_bytes(call):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        result = call()
    return result, sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


@every_operator(STEP, **TABLES, window=[], mlstm=[])  # whose steps have temporaries
def test_a_step_allocates_only_its_output(op, draw):
    inputs = draw("cpu") | {"slots": torch.tensor([5, -1, 0, 2])}
    out, size = allocated_bytes(lambda: op.step(inputs))
    assert size == out.nbytes


@every_operator({"shape": (1, 100), "rows": 300}, mlstm=[])  # which copies m, a number a head
@pytest.mark.parametrize("pool", [F32, BF16], ids=short)
def test_a_long_step_does_not_copy_the_pool(op, draw, pool):
    inputs = with_pool(draw("cpu"), pool)
    few = on_state(lambda x: x[:3], inputs)
    keywords = {"slots": [0], "read_slots": [1], "snapshot_at": [40], "snapshot_slots": [2]}
    op.step(few | keywords)
    with torch.autocast("cpu", BF16):  # which takes the paths that convert dtypes
        sizes = [allocated_bytes(partial(op.step, x | keywords))[1] for x in (few, inputs)]
    assert sizes[1] <= sizes[0]


def test_attention_allocates_only_its_output():
    inputs = [x.transpose(1, 2) for x in tokens((2, 50, 4, 16), "cpu")]
    out, size = allocated_bytes(lambda: linattn.linear_attention(*inputs, is_causal=True))
    assert size == out.nbytes
    state = random_state(*inputs[1:])
    out, size = allocated_bytes(lambda: linattn.decode_step(*(x[:, :, :1] for x in inputs), state))
    assert size == out.nbytes
