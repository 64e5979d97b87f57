"""Malformed calls, threads and memory."""

import ctypes
import gc
import itertools
import re
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from contract import gates, random_state, tokens
from descriptions import CONV, DELTA, RWKV6, RWKV7, SSD
from descriptions.arguments import tensors
from descriptions.scans import SCANS
from descriptions.window import used_state
from refusals import FIRSTS, refusals

import linattn

OPS = torch.ops.linattn
# A cast, a constant, a way to raise an error, and a product that test_linear.py refuses calls of.
# Mamba2's step only calls three of the others, and test_blocks.py spoils its arguments.
WITHOUT_KERNELS = tuple(
    f"linattn::_{x}"
    for x in ("autocast", "tables", "refuse_if", "saving_devices", "streamed_linear", "mamba2_step")
)
# Python defines these two, for the calls of torch's functions that batch_invariant has checked.
WITHOUT_KERNELS += ("linattn::_invariant_linear", "linattn::_invariant_pointwise")
NAMES = sorted(
    name.removeprefix("linattn::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("linattn::") and name not in WITHOUT_KERNELS
)
SERVING = {
    "slots": [0, 1],
    "read_slots": [3, 1],
    "snapshot_at": [3, -1],
    "snapshot_slots": [2, -1],
    "accepted": [5, 9],
}


def well_formed(op, rule):
    """A value for each of the operator's arguments."""
    serves = op.__name__.endswith("_step") and rule == "constant"
    length = 1 if op.__name__.endswith("_step") and not serves else 20
    query, key, value = inputs = tokens((1, 2, length, 8), "cpu", heads=(4, 1), value_dim=6)
    normalize, rows = not rule.startswith("delta"), 4 if serves else min(length, 2)
    kv, z = random_state(key, value, rows=rows, normalize=normalize)
    values = gates(rule, inputs) | {
        "query": query,
        "key": key,
        "value": value,
        "kv": kv,
        "z": z,
        "grad_out": torch.randn(1, 4, length, 6),
        "grad_kv": kv.clone(),
        "grad_z": z.clone(),
        "centre": torch.zeros(2, 4, 6 * normalize),
        "is_causal": True,
        "returns_state": True,
        "wants_decay_grad": True,
        "key_padding_mask": torch.rand(1, length) < 0.3,
        "cu_seqlens": None if length == 1 else torch.tensor([0, 7, 19]),
        "mask": torch.zeros(1, 1),
        "queries": 1,
        "keys": 1,
    }
    if serves:
        values |= {name: torch.tensor(x) for name, x in SERVING.items()}
    if "conv1d" in op.__name__:
        values |= CONV.draw("cpu", (1, length), rows=rows, channels=6, taps=5)
        values |= {"grad_out": values["x"].clone(), "grad_state": values["state"].clone()}
        values["activation"] = None if normalize else "silu"
    if "rms_norm" in op.__name__:
        values |= {name: torch.randn(1, length, 6) for name in ("x", "gate", "grad_out")}
        values |= {"weight": torch.randn(6), "group_size": 3, "gate_first": normalize}
    if "gated_attention" in op.__name__:
        per_channel = rule.endswith("channel")
        values |= DELTA.draw("cpu", (1, length), rows=rows, key_dim=8, per_channel=per_channel)
        values |= {"grad_state": values["state"].clone(), "grad_out": values["v"].clone()}
        values["saved"] = torch.zeros(rows, 4, 0)
    if "weighted" in op.__name__:
        values |= DELTA.draw("cpu", (1, length), rows=rows, key_dim=8)
        optional = "divisor" if op.__name__.endswith(("_step", "_backward")) else "own_weight"
        values |= {"weight": values["beta"], optional: 1 + torch.rand(1, length, 4)}
        values |= {"grad_state": values["state"].clone(), "grad_out": values["v"].clone()}
        values["saved"] = torch.zeros(rows, 4, 0)
    if "mlstm" in op.__name__:
        names = ("i", "f", "m", "grad_m", "grad_g", "grad_weight", "denominator", "grad_out")
        values |= {name: torch.randn(1, length, 2) for name in names}
        values |= {name: torch.randn(rows, 2) for name in ("state", "grad_final_state")}
    if "rwkv6" in op.__name__:
        values |= RWKV6.draw("cpu", (1, length), rows=rows, key_dim=8, value_dim=6)
        values |= {"grad_state": values["state"].clone(), "grad_out": values["v"].clone()}
        values["saved"] = torch.zeros(rows, 2, 0)
    if "rwkv7" in op.__name__:
        values |= RWKV7.draw("cpu", (1, length), rows=rows, key_dim=8, value_dim=6)
        values |= {"grad_state": values["state"].clone(), "grad_out": values["v"].clone()}
    if "ssd" in op.__name__:
        values |= SSD.draw("cpu", (1, length), rows=rows, heads=2, key_dim=8, value_dim=6)
        values |= {"grad_state": values["state"].clone(), "grad_out": values["x"].clone()}
        values["saved"] = torch.zeros(rows, 2, 0)
    if "windowed" in op.__name__:
        state = used_state(inputs, [9, 2, 0, 5][:rows], window=3, sinks=1)
        parts = {"kv": state.kv, "z": state.z, "state_key": state.key, "state_value": state.value}
        values |= parts | {f"grad_{name}": x.clone() for name, x in parts.items()}
        values |= {name: values["grad_out"].clone() for name in ("near", "far")}
        values |= {"length": state.length, "window": 3, "sinks": 1, "feature_map": "elu"}
        values |= {"mixes": torch.rand(1, 4, length, 4), "head_log_weights": torch.randn(4)}
    for scan in SCANS:
        if scan.name in op.__name__:
            values |= tensors(scan.draw("cpu", (1, length), rows=rows, channels=6, groups=2))
            values |= {
                name: values["state"].clone() for name in ("final_state", "grad_final_state")
            }
            values["grad_out"] = torch.randn(1, length, 6)
    return {x.name: values.get(x.name, x.default_value) for x in op.default._schema.arguments}


def spoiled(x):
    if isinstance(x, bool):
        return [not x]
    if isinstance(x, int | float):
        return [type(x)(y) for y in (-1, 0, 2**62)]
    if not isinstance(x, torch.Tensor):
        return ["", torch.zeros(3), torch.zeros(()), 1e300]
    resized = [
        x.new_ones(*x.shape[:d], size, *x.shape[d + 1 :])
        for d in range(x.dim())
        for size in (0, 1, 2 * x.size(d), x.size(d) + 1)
    ]
    dtypes = (torch.float64, torch.float16, torch.int8, torch.int64, torch.bool, torch.complex64)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    return [
        None,
        x[None],
        x[0],
        x.sum(),
        x.to("meta"),
        x.to_sparse(),
        x.flip(-1),
        freed,
        torch.nested.as_nested_tensor([x], layout=torch.jagged),
        x.new_ones(()).expand_as(x),
        *resized,
        *map(x.to, dtypes),
    ]


def error_of(op, given):
    try:
        op(*given.values())
    except (ValueError, TypeError, RuntimeError) as error:
        return error
    return None


def rules_of(name):
    """The rules for which `well_formed` gives this operator different arguments."""
    taken = {x.name for x in getattr(OPS, name).default._schema.arguments}
    if taken & {"log_decay", "beta", "normalize", "activation", "centre", "kv"}:
        return ["plain", "constant", "delta+channel"]
    return ["plain", "constant"] if "slots" in taken else ["plain"]


@pytest.mark.parametrize(("name", "rule"), [(x, rule) for x in NAMES for rule in rules_of(x)])
def test_a_spoiled_call_is_refused_for_its_fault_or_is_well_formed(name, rule):
    op = getattr(OPS, name)
    good = well_formed(op, rule)
    op(*good.values())
    for (argument, value), tracked in itertools.product(good.items(), (False, True)):
        firsts = good.keys() & FIRSTS if tracked else ()
        others = {name: good[name].clone().requires_grad_() for name in firsts}
        for number, bad in enumerate(spoiled(value)):
            given = good | others | {argument: bad}
            error, expected = error_of(op, given), refusals(op, given)
            case = f"{argument}, spoiled in way {number}: got {error!r}, expected {expected}"
            if expected:
                assert any(
                    isinstance(error, kind) and re.search(pattern, str(error))
                    for kind, pattern in expected
                ), case
            else:
                assert error is None, case


def test_lazily_negated_and_zero_tensors_count_as_their_values():
    query, key, value = tokens((1, 2, 9, 4), "cpu")
    attend = linattn.linear_attention
    assert torch.equal(attend(query, key, value._neg_view()), attend(query, key, -value))
    zeros = torch._efficientzerotensor(key.shape)
    assert torch.equal(attend(query, zeros, value), attend(query, 0 * key, value))


def test_calls_from_several_threads(device):
    def train(inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out, state = linattn.linear_attention_with_state(*leaves)
        grads = torch.autograd.grad(out.square().sum(), leaves)
        step = linattn.decode_step(*(x[:, :, :1] for x in inputs), state.detach().clone())
        return out, step, *grads

    jobs = [tokens((1, 4, 200 + n, 32), device) for n in range(8)]
    expected = list(map(train, jobs))
    with ThreadPoolExecutor(8) as pool:
        for actual, wanted in zip(pool.map(train, jobs * 10), expected * 10, strict=True):
            assert all(map(torch.equal, actual, wanted))


def test_a_call_releases_the_gil():
    inputs = tokens((1, 8, 4096, 64), "cpu")
    go, other_ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and other_ran.set())
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a release lets the other thread run
    try:
        go.set()
        assert not other_ran.is_set()
        assert any(
            linattn.linear_attention(*inputs) is None or other_ran.is_set() for _ in range(200)
        )
    finally:
        sys.setswitchinterval(interval)
        other.join()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


class HeapUse(ctypes.Structure):
    """glibc's struct mallinfo2."""

    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def allocated_bytes():
    """A leak first fills the heap that earlier tests have freed, which is resident already."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapUse
    heap = mallinfo2()
    return heap.uordblks + heap.hblkhd + 16 * sys.getallocatedblocks()


@pytest.mark.extended
def test_memory_stays_flat_over_100_000_calls():
    inputs = tokens((1, 2, 1, 8), "cpu")
    options = gates("token", inputs)
    leaves = [x.clone().requires_grad_() for x in inputs]
    state = random_state(*inputs[1:])

    def call(rounds):
        for _ in range(rounds):
            out, _ = linattn.linear_attention_with_state(*leaves, state, **options)
            torch.autograd.grad(out, leaves, inputs[2])
            linattn.linear_attention(*inputs)
            linattn.decode_step(*inputs, state, **options)

    call(1000)
    gc.collect()  # or freeing the garbage of earlier tests could make up for a leak
    before = {measure: measure() for measure in (resident_bytes, allocated_bytes)}
    call(25_000)
    for measure, size in before.items():
        assert measure() - size < 25_000 * 8  # half the smallest leak in one of the four calls


def test_the_floating_point_mode_is_restored():
    linattn.linear_attention(*tokens((1, 8, 512, 64), "cpu"))
    assert (torch.full((1 << 20,), 1e-30) * 1e-10).all()  # large enough for every thread
