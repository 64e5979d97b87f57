"""The CUDA back end cannot refuse wrong offsets or indices without waiting, and gives NaN."""

import pytest
import torch
from cases import every_operator, grid
from contract import BF16, F16, F32, F64
from descriptions.arguments import on_state, parts
from descriptions.window import squares
from serving import Request, as_tensors, keywords

import linattn


@pytest.fixture(autouse=True)
def _on_cuda(device, pytestconfig):
    if device == "cpu" and not pytestconfig.getoption("emulator"):
        pytest.skip("the CPU refuses them")


WRONG_OFFSETS = [(0, 30, 20, 40), (0, 10, 20, 41), (1, 10, 20, 40), (0, -(2**31), 0, 0)]


@every_operator({"dtype": [F64, BF16]}, attention=grid(rule=["plain", "delta+channel"]))
def test_wrong_offsets_make_every_result_nan(device, op, draw):
    inputs = draw(device, (1, 40), rows=3)
    for offsets, integers in zip(WRONG_OFFSETS, [torch.int64, torch.int32] * 2, strict=True):
        cu_seqlens = torch.tensor(offsets, dtype=integers, device=device)
        for name, x in op.evaluate(inputs | {"cu_seqlens": cu_seqlens}).items():
            assert not x.is_floating_point() or x.isnan().all(), (offsets, name)


@every_operator(
    {"dtype": [F32, F16]},
    attention=grid(rule="plain") + grid(rule="delta+token", values_first=True),
    conv=grid(taps=[4, 12]),
    window=grid(feature_map=["elu", squares, None], held=(2, 0, 9, 9, 5)),
)
def test_a_wrong_slot_makes_its_own_rows_nan(device, op, draw):
    """Sequences 0 and 4 share a slot, that of 2 is too large, and 3 is skipped."""
    inputs = draw(device, (5, 1), rows=5)
    right = on_state(torch.clone, inputs)
    expected = op.step(right | {"slots": torch.tensor([-1, 0, -1, -1, -1], device=device)})
    out = op.step(inputs | {"slots": torch.tensor([3, 0, 5, -1, 3], device=device)})
    assert out[[0, 2, 4]].isnan().all()
    assert torch.equal(out[[1, 3]], expected[[1, 3]])
    for name, x in parts(inputs["state"]).items():
        assert not x.is_floating_point() or x[3].isnan().all(), name
        assert torch.equal(x[[0, 1, 2, 4]], parts(right["state"])[name][[0, 1, 2, 4]]), name


def serve(op, inputs, requests, is_packed):
    """The output with its tokens in the second dimension, and the parts of a copy of the pool."""
    own = on_state(torch.clone, inputs)
    indices = as_tensors(keywords(requests, is_packed), inputs[op.lowered[0]].device)
    return op.step(own | indices).movedim(op.time_axis, 1), parts(own["state"])


# Two faultless requests, which write rows 0, 1 and 2, and then for each fault its requests and the
# rows that become NaN. The pool has 7 rows.
SOUND = [Request(2, 0, read=6), Request(2, 1, snapshot=(1, 2))]
FAULTS = {
    "slot": ([Request(2, 7)], []),
    "read_slot": ([Request(2, 3, read=7)], []),
    "snapshot_slot": ([Request(2, 3, snapshot=(1, 2**31 - 1))], []),
    "snapshot_at": ([Request(2, 3, snapshot=(3, 4))], []),
    "two_slots": ([Request(2, 3, read=6), Request(2, 3, snapshot=(1, 4))], [3, 4]),
    "two_snapshots": ([Request(2, 3, snapshot=(1, 5)), Request(2, 4, snapshot=(2, 5))], [3, 4, 5]),
    "snapshot_on_a_slot": ([Request(2, 3), Request(2, 4, snapshot=(0, 3))], [3, 4]),
    "snapshot_on_its_slot": ([Request(2, 3, snapshot=(1, 3))], [3]),
    "read_of_a_slot": ([Request(2, 3, read=0, snapshot=(1, 4))], [3, 4]),
    "read_of_a_snapshot": ([Request(2, 3, read=2)], [3]),
}
SMALL = {"attention": grid(rule="plain"), "window": grid(held=(2, 0, 9, 9, 5, 1, 7))}


def assert_rows(actual, expected, spoiled, fault):
    for name, x in actual.items():
        others = [row for row in range(len(x)) if row not in spoiled]
        assert not x.is_floating_point() or x[spoiled].isnan().all(), (fault, name)
        assert torch.equal(x[others], expected[name][others]), (fault, name)


@every_operator({"is_packed": [False, True]}, **SMALL)
def test_a_fault_makes_its_own_outputs_and_rows_nan(device, op, draw, is_packed):
    """Everything else is as if the faulty requests were skipped."""
    inputs = draw(device, (1, 9) if is_packed else (4, 2), rows=7)
    skipped = [Request(2, -1)] * 2
    expected_out, expected_pool = serve(op, inputs, SOUND + skipped, is_packed)
    for fault, (faulty, rows) in FAULTS.items():
        out, pool = serve(op, inputs, SOUND + faulty + skipped[len(faulty) :], is_packed)
        tokens, expected = out.flatten(0, 1), expected_out.flatten(0, 1)
        end = 4 + 2 * len(faulty)
        assert tokens[4:end].isnan().all(), fault
        assert torch.equal(tokens[:4], expected[:4]), fault
        assert not tokens[end:].any(), fault
        assert_rows(pool, expected_pool, rows, fault)


@every_operator({"is_packed": [False, True]}, **SMALL)
def test_with_accepted_a_fault_makes_its_own_row_nan(device, op, draw, is_packed):
    inputs = draw(device, (1, 4) if is_packed else (2, 2), rows=7)
    sound = Request(2, 0, accepted=1)
    _, expected = serve(op, inputs, [sound, Request(2, -1, accepted=9)], is_packed)
    for faulty, rows in [
        (Request(2, 3, accepted=3), [3]),
        (Request(2, 3, accepted=-1), [3]),
        (Request(2, 3, read=7, accepted=1), [3]),
        (Request(2, 3, snapshot=(2, 4), accepted=1), [3]),
        (Request(2, 7, accepted=1), []),
    ]:
        assert_rows(serve(op, inputs, [sound, faulty], is_packed)[1], expected, rows, faulty)


@every_operator({}, **SMALL)
def test_wrong_offsets_leave_a_pool_as_it_was(device, op, draw):
    inputs = draw(device, (1, 4), rows=7)
    before = parts(on_state(torch.clone, inputs)["state"])
    for offsets in [[0, 3, 2], [0, 2, 5], [1, 2, 4]]:
        lists = keywords(SOUND, is_packed=True) | {"cu_seqlens": offsets}
        assert op.step(inputs | as_tensors(lists, device)).isnan().all(), offsets
        assert_rows(parts(inputs["state"]), before, [], offsets)


LAYERS = {
    "linear": lambda: linattn.nn.LinearAttention(16, 2, is_causal=True),
    "windowed": lambda: linattn.nn.WindowedAttention(16, 2, window=3),
    "gated_deltanet": lambda: linattn.nn.GatedDeltaNet(16, 2),
    "mamba2": lambda: linattn.nn.Mamba2(16, head_dim=8, state_size=4),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_does_not_hide_the_nan(device, name):
    layer, x = LAYERS[name]().to(device), torch.randn(4, 1, 16, device=device)
    packed = layer(x.transpose(0, 1), cu_seqlens=torch.tensor([0, 2, 4, 0], device=device))
    assert packed.isnan().all()
    with torch.no_grad():
        out = layer.step_(x, layer.init_state(3), slots=torch.tensor([1, 1, 3, 0], device=device))
    assert out[:3].isnan().all()
    assert out[3].isfinite().all()


def test_rwkv6_does_not_hide_the_nan_of_first_tokens(device):
    r, u = torch.randn(1, 3, 2, 4, device=device), torch.randn(2, 4, device=device)
    cu_seqlens = torch.tensor([0, 1, 2, 3, 0], device=device)
    assert linattn.models.rwkv6(r, r, r, -r.abs(), u, cu_seqlens=cu_seqlens)[0].isnan().all()
