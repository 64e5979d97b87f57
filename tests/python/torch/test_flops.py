"""FlopCounterMode on the operators, against its count of their recurrences as matrix products."""

import subprocess
import sys

import pytest
import torch
from descriptions import (
    ATTENTION,
    CONV,
    DELTA,
    GATED_SCAN,
    RWKV4,
    RWKV6,
    RWKV7,
    SELECTIVE_SCAN,
    SSD,
    WINDOW,
)
from descriptions.arguments import as_leaves, without
from descriptions.weighted import WEIGHTED
from descriptions.window import squares
from torch.utils.flop_counter import FlopCounterMode

import linattn
from linattn._core.dimensions import DESCRIPTIONS, SEQUENCES
from linattn._core.tables import name_of, read_tables

B, T, H, K, V = 2, 7, 4, 3, 5


def leaf(*shape):
    return torch.randn(B, *shape, requires_grad=True)


def recurrence(heads=H, k=K, v=V, queries=1, reads_back=0, writes=1):
    """The outputs and the state. Each head has `queries`, and `reads_back` keys read the state."""
    state, outs = leaf(heads, k, v), []
    for _ in range(T):
        read = sum(leaf(heads, 1, k) @ state for _ in range(reads_back))
        state = state + leaf(heads, k, writes) @ (leaf(heads, writes, v) - read)
        outs.append(leaf(heads, queries, k) @ state)
    return outs


def softmax(keys):
    return [(leaf(H, T, 1, K) @ leaf(H, T, K, keys)).softmax(-1) @ leaf(H, T, keys, V)]


def dot_products(channels, size):
    return [leaf(T, channels, 1, size) @ leaf(T, channels, size, 1)]


def count(function):
    """The FLOPs of a function that returns tensors, and those of its backward pass."""
    with FlopCounterMode(display=False) as forward:
        results = function()
    with FlopCounterMode(display=False) as backward:
        sum(x.sum() for x in results).backward()
    return forward.get_total_flops(), backward.get_total_flops()


WIDTHS = {"key_dim": K, "value_dim": V}
SIZES = {"heads": H} | WIDTHS
CASES = {
    "attention": (ATTENTION, SIZES | {"rule": "channel"}, recurrence),
    "shared heads": (ATTENTION, SIZES | {"shared": (3 * H, 1)}, lambda: recurrence(queries=3)),
    "beta": (ATTENTION, SIZES | {"rule": "delta"}, lambda: recurrence(reads_back=1)),
    "gated_delta_rule": (DELTA, SIZES, lambda: recurrence(reads_back=1)),
    "weighted": (WEIGHTED, {"heads": (1, 1, H), "sizes": (K, V), "own": False}, recurrence),
    "rwkv6": (RWKV6, SIZES | {"single": "r"}, recurrence),
    "rwkv7": (RWKV7, SIZES, lambda: recurrence(reads_back=1, writes=2)),
    "ssd": (SSD, SIZES, recurrence),
    "window": (WINDOW, SIZES, lambda: softmax(2 + 3) + recurrence()),
    "features": (
        WINDOW,
        SIZES | {"feature_map": squares},
        lambda: softmax(5) + recurrence(k=K + 3),
    ),
    "softmax alone": (WINDOW, SIZES | {"feature_map": None}, lambda: softmax(5)),
    "selective_scan": (SELECTIVE_SCAN, {"planes": K}, lambda: recurrence(heads=8, v=1)),
    "gated_scan": (GATED_SCAN, {}, lambda: dot_products(8, 1)),
    "rwkv4": (RWKV4, {}, lambda: recurrence(heads=8, k=1, v=2)),
    "conv": (CONV, {"taps": 3}, lambda: dot_products(8, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_every_form_counts_what_matrix_products_would(name):
    op, sizes, as_products = CASES[name]
    inputs, expected = op.draw("cpu", (B, T), **sizes), count(as_products)
    stateless = without(inputs, "state")
    for given in (inputs, stateless):
        assert count(lambda given=given: op.call(as_leaves(given))[:1]) == expected
    with FlopCounterMode(display=False) as counter:
        op.call(stateless), op.call(inputs), op.step(inputs)
    assert counter.get_total_flops() == 3 * expected[0]


def test_the_norm_counts_its_sums_of_squares():
    actual = count(lambda: [linattn.gated_rms_norm(leaf(T, H, V), leaf(T, H, V), None)])
    assert actual == count(lambda: dot_products(H, V))


def test_queries_and_keys_count_apart_and_a_window_ends_at_the_length():
    q, k, v = leaf(H, 2, K), leaf(H, T, K), leaf(H, T, V)
    assert count(lambda: [linattn.linear_attention(q, k, v)]) == count(lambda: [q @ (k.mT @ v)])
    actual = count(lambda: [linattn.windowed_attention(k, k, v, window=10**9, feature_map=None)])
    assert actual == count(lambda: softmax(T))


def test_a_layer_is_counted_on_the_meta_device():
    layer = linattn.nn.LinearAttention(H * V, H, is_causal=True, device="meta")
    x = torch.empty(B, T, H * V, device="meta", requires_grad=True)
    projections = 4 * 2 * B * T * (H * V) ** 2
    forward = projections + count(lambda: recurrence(k=V))[0]
    assert count(lambda: [layer(x)]) == (forward, 2 * forward)


@pytest.mark.parametrize("table", read_tables("linattn"), ids=lambda table: name_of(table.plain))
def test_every_tensor_of_every_operator_has_its_dimensions_described(table):
    arguments = [x for op in table.forms() for x in op._schema.arguments if "Tensor" in str(x.type)]
    names = {x.name.removeprefix("grad_") for x in arguments} | {x.name for x in table.results}
    description = DESCRIPTIONS[name_of(table.plain)]
    assert names - SEQUENCES.keys() <= description.layouts.keys()
    assert {name for name, _ in description.products} <= names


IN_EITHER_ORDER = """
import os, sys, torch

def parts_of_torch():
    from torch.distributed import HashStore, init_process_group
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
    from torch.utils.flop_counter import FlopCounterMode

    init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    x = distribute_tensor(torch.ones(2, 3, 4), DeviceMesh("cpu", [0]), [Shard(0)])
    return x, FlopCounterMode

is_child = os.fork() == 0
if is_child:
    import linattn
    assert not {"torch.distributed.tensor", "torch.utils.flop_counter"} & sys.modules.keys()
x, FlopCounterMode = parts_of_torch()
import linattn

with FlopCounterMode(display=False) as counter:
    assert linattn.models.gated_scan(x, x)[0].placements == x.placements
assert counter.get_total_flops() == 48
assert type(torch.utils.flop_counter.__loader__) is type(torch.__loader__)
torch.distributed.destroy_process_group()
assert is_child or os.wait()[1] == 0
"""


def test_the_rules_are_registered_in_either_order_of_imports(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", IN_EITHER_ORDER], check=True)
