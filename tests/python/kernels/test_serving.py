"""What every operator's step promises to a server: any tokens, on any rows of a pool."""

import pytest
import torch
from cases import every_operator, grid
from contract import BF16, F16, F32, F64, assert_equal, captured, random_mask, thread_counts
from descriptions.arguments import on_state, parts
from descriptions.window import squares
from serving import Request, as_tensors, check_step, keywords, with_pool

pytestmark = pytest.mark.usefixtures("fresh_memory_holds_nan")

ROWS = 16
SLOW = {"marks": pytest.mark.beyond_emulation}
# One size for each operator, with few heads, since the emulator's time grows with them.
SMALL = {
    "attention": grid(rule=["plain", "delta+token"], heads=1),
    "gated_delta_rule": grid(heads=2, key_heads=1, **SLOW),
    "rwkv6": grid(heads=1),
    "rwkv7": grid(heads=1),
    "ssd": grid(heads=1),
    "window": grid(heads=1),
}
# Those, and then shared heads, the other rules and kernels, and the sizes of real models.
OTHERS = {
    "attention": grid(rule=["plain", "channel"], shared=(4, 1), key_dim=20, value_dim=70, **SLOW)
    + grid(rule="token", dtype=[F16, F64], **SLOW)
    + grid(rule="plain", dtype=BF16, heads=1, key_dim=64, **SLOW),
    "gated_delta_rule": grid(per_channel=True, query_heads=8, **SLOW)
    + grid(heads=1, key_heads=1, key_dim=128, value_dim=128, dtype=BF16, **SLOW),
    "rwkv6": grid(single="kv", dtype=BF16, **SLOW),
    "rwkv7": grid(heads=1, key_dim=64, dtype=BF16, **SLOW),
    "ssd": grid(heads=2, key_dim=128, value_dim=64, dtype=BF16, **SLOW),
    "conv": grid(channels=70, taps=[1, 4, 7, 12], dtype=F32),
    "scans": grid(channels=36, planes=16, groups=2, dtype=[F32, F64], **SLOW),
    "window": grid(shared=(4, 1), window=20, held=(30, 1, 10), **SLOW)
    + grid(feature_map=[squares, None], dtype=F32, **SLOW),
}
ALL = {name: SMALL.get(name, [{}]) + rows for name, rows in OTHERS.items()}

# Prompts beside decoding. Rows 14 and 15 are cached prefixes, which nothing writes.
MIXED = [
    Request(1, 3),
    Request(70, 0, read=15, snapshot=(37, 7)),
    Request(0, 5, read=15),
    Request(9, -1, read=0, snapshot=(1, 14)),
    Request(1, 1, read=-1),
    Request(4, 2, read=14, snapshot=(2, 4)),
    Request(0, 6),
    Request(18, 8, read=-3, snapshot=(5, -1)),
    Request(1, 9, read=15, snapshot=(-1, 14)),
]


def draw_packed(draw, device, requests, tail=3):
    """Tokens for the requests, and some that belong to none."""
    return draw(device, (1, sum(x.length for x in requests) + tail), rows=ROWS)


@every_operator({"dtype": [F32, BF16]}, **ALL)
def test_prompts_and_decoding_in_one_call(device, op, draw):
    """The second round, under a mask, continues from the rows that the first one left."""
    inputs = draw_packed(draw, device, MIXED)
    check_step(op, inputs, MIXED)
    mask = random_mask((1, inputs[op.lowered[0]].size(op.time_axis)), 0.3, device)
    check_step(op, with_pool(inputs, is_transposed=True) | {"key_padding_mask": mask}, MIXED)


@every_operator({"dtype": [F32, BF16]}, **SMALL)
def test_a_batch_of_any_length(device, op, draw):
    inputs = draw(device, (3, 17), rows=4)
    for length in (1, 0, 2, 4, 8, 9, 17):
        requests = [Request(length, 3), Request(length, -1), Request(length, 0)]
        check_step(op, op.cut(inputs, slice(length)), requests, is_packed=False)


@every_operator({"dtype": [F32, BF16]}, **SMALL)
def test_without_slots_each_sequence_has_its_own_row(device, op, draw):
    inputs = draw(device, (2, 20))
    for length in (3, 20):
        own = op.cut(inputs, slice(length))
        check_step(op, own, [Request(length, 0), Request(length, 1)], is_packed=False, slots=None)
    check_step(op, op.pick(inputs, [0], rows=[0, 1]), [Request(1, 0), Request(18, 1)], slots=None)


@every_operator({"dtype": [F32, BF16]}, **SMALL)
def test_snapshots_at_the_edges_and_inside(device, op, draw):
    """Two sequences start from the row that their snapshot then replaces."""
    inputs = draw(device, (4, 66), rows=8)
    for length, counts in [
        (0, (0,) * 4),
        (1, (0, 1, 1, 0)),
        (4, (0, 4, 3, 1)),
        (66, (0, 66, 64, 9)),
    ]:
        requests = [
            Request(length, n, read, snapshot=(at, 4 + n))
            for n, (read, at) in enumerate(zip((0, 5, -1, 7), counts, strict=True))
        ]
        check_step(op, op.cut(inputs, slice(length)), requests, is_packed=False)


@every_operator({"dtype": [F32, BF16]}, **SMALL)
def test_a_dry_run_writes_nothing_and_may_repeat_slots(device, op, draw):
    drafts = [Request(4, 2), Request(4, 2), Request(4, -1)]
    check_step(op, draw(device, (3, 4), rows=3), drafts, is_packed=False, dry_run=True)
    requests = [Request(1, 2), Request(20, 2), Request(0, 0, read=1), Request(3, 1, read=-1)]
    check_step(op, draw_packed(draw, device, requests), requests, dry_run=True)


@every_operator({"dtype": [F32, BF16]}, **SMALL)
def test_only_the_accepted_tokens_advance_a_state(device, op, draw):
    drafts = [Request(4, slot, accepted=n) for slot, n in [(2, 4), (0, 0), (-1, 3), (3, 1)]]
    check_step(op, draw(device, (4, 4), rows=4), drafts, is_packed=False)
    requests = [
        Request(40, 1, accepted=33, snapshot=(17, 5)),
        Request(20, 2, read=15, accepted=2, snapshot=(2, 6)),
        Request(9, 3, read=15, accepted=0),
        Request(1, 4, read=-1, accepted=1),
    ]
    inputs = draw_packed(draw, device, requests)
    check_step(op, inputs | {"key_padding_mask": random_mask((1, 73), 0.2, device)}, requests)


@every_operator({"dtypes": [(F32, BF16), (BF16, F16), (BF16, BF16)]}, **SMALL)
def test_a_half_precision_pool_rounds_only_what_is_stored(device, op, draw, dtypes):
    """`dtypes` are the tokens' and the pool's."""
    inputs = draw(device, (2, 1), dtypes[0], rows=3)
    for is_transposed in (False, True):
        own = with_pool(inputs, dtypes[1], is_transposed=is_transposed)
        check_step(op, own, [Request(1, 2), Request(1, 0)], is_packed=False)
    inputs = draw(device, (1, 104), dtypes[0], rows=ROWS)
    check_step(op, with_pool(inputs, dtypes[1], is_transposed=dtypes[1] == F16), MIXED)


@thread_counts(5)
@every_operator(
    {"dtype": [F32, BF16], "length": 1100},
    attention=grid(rule="plain", heads=1, key_dim=32, **SLOW)
    + grid(rule="delta+token", heads=1, key_dim=32, length=2100, **SLOW),
    gated_delta_rule=[],  # which are attention's kernels
    mlstm=[],
    rwkv6=grid(heads=1, key_dim=32, dtype=F32, **SLOW),
    rwkv7=grid(heads=1, key_dim=32, dtype=F32, **SLOW),
    ssd=grid(heads=1, key_dim=32, value_dim=32, **SLOW),
    conv=grid(channels=64),
    scans=grid(channels=3, length=8200, dtype=F32, **SLOW) + grid(length=200, dtype=BF16),
    window=grid(heads=1, key_dim=32, **SLOW),
)
def test_a_sequence_that_is_split_updates_the_row_that_it_reads(
    device, threads, count, op, draw, length
):
    requests = [Request(1, 2), Request(length, 0, snapshot=(length * 2 // 3, 1))]
    inputs = draw_packed(draw, device, requests)
    threads(count)
    check_step(op, inputs, requests)


@thread_counts(2, 4)
@every_operator(
    {"dtype": F32, "pool": [(BF16, False), (F32, True)]},
    attention=grid(rule=["plain", "delta+token"], heads=1, key_dim=48, value_dim=40, **SLOW),
    gated_delta_rule=[],
    mlstm=[],
    rwkv6=[],
    rwkv7=grid(heads=1, key_dim=48, **SLOW),
    ssd=[],
    conv=[],
    scans=[],
    window=[],
)
def test_segments_share_a_pool_of_any_format(device, threads, count, op, draw, pool):
    """`pool` is its dtype, and whether it is transposed. On the CPU a segment ends at token 384."""
    inputs = with_pool(draw(device, (1, 768), rows=3), pool[0], is_transposed=pool[1])
    threads(count)
    for request in [
        Request(768, 0, read=1, snapshot=(384, 1)),
        Request(768, 1, read=-1, snapshot=(0, 2)),
        Request(768, 0, snapshot=(5, 2), accepted=401),
    ]:
        check_step(op, inputs, [request], is_packed=False)


@every_operator({"dtype": F32})
def test_lists_serve_as_tensors_do(device, op, draw):
    requests = [Request(2, 1, read=3, snapshot=(1, 0)), Request(1, 2)]
    inputs, lists = draw_packed(draw, device, requests), keywords(requests, is_packed=True)
    other = with_pool(inputs)
    assert torch.equal(op.step(inputs | lists), op.step(other | as_tensors(lists, device)))
    assert_equal(parts(inputs["state"]), parts(other["state"]))


REPLAYS = [
    [Request(150, 0, 9, (64, 1), 70), Request(1, 2, 9, accepted=1), Request(4, 3, 3, accepted=0)],
    [Request(1, 1, 1, (0, 4), 1), Request(30, -1, 0, accepted=3), Request(9, 2, -1, (2, 0), 2)],
    [Request(0, 5, 0, (0, 6), 0), Request(3, 2, 2, accepted=3), Request(157, 1, 1, (99, 7), 157)],
]


@every_operator(
    {"dtype": [F32, BF16], "use": ["serve", "commit", "verify"]},
    attention=grid(rule=["plain", "delta+token"], key_dim=64),
)
def test_a_graph_replays_on_new_slots_offsets_and_counts(gpu, op, draw, use):
    unused = {"serve": ["accepted"], "verify": ["accepted", "snapshot_at", "snapshot_slots"]}
    rounds = [keywords(requests, is_packed=True) for requests in REPLAYS]
    names = [name for name in rounds[0] if name not in unused.get(use, [])]
    vectors = {name: torch.tensor(rounds[0][name], device=gpu) for name in names}
    inputs = draw(gpu, (1, 160), rows=ROWS) | vectors | {"dry_run": use == "verify"}
    graph, out = captured(lambda: op.step(inputs))
    eager = on_state(torch.clone, inputs)
    for lists in reversed(rounds):
        for name, x in vectors.items():
            x.copy_(torch.tensor(lists[name]))
        graph.replay()
        assert torch.equal(out, op.step(eager))
        assert_equal(parts(inputs["state"]), parts(eager["state"]))
