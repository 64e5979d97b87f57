"""The operators on DTensors, over gloo processes on loopback, against one process."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
from contract import BF16, F64, assert_within, random_mask
from descriptions import (
    ATTENTION,
    CONV,
    DELTA,
    GATED_SCAN,
    MLSTM,
    OPERATORS,
    RWKV6,
    SELECTIVE_SCAN,
    SSD,
    WINDOW,
)
from descriptions.arguments import floating, on_tensors, parts, replace, tensors, without
from descriptions.delta import DELTA_PRODUCT, GDN2
from descriptions.mamba3 import MAMBA3
from descriptions.weighted import WEIGHTED
from descriptions.window import squares
from layers import LAYERS, E
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import linattn

SHAPE = (4, 5)


class Collectives(TorchDispatchMode):
    """Lists the collectives that run."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in func.namespace or func.namespace == "_dtensor":
            self.names.append(func.name())
        return func(*args, **kwargs or {})


def dimension(op, name, x, axis):
    """The dimension of an input that is its batch or its heads, or None."""
    is_token, is_state = name in ("out", *op.tokens), name.startswith("state")
    has_batch = is_state or name == "key_padding_mask" or (is_token and x.dim() > 1)
    if axis == "batch":
        return 0 if has_batch else None
    if axis is None or name in ("key_padding_mask", "cu_seqlens", "state.length"):
        return None
    if is_state:
        dim = 2 if op.name == "rwkv4" else 1
    elif is_token and op is MAMBA3 and x.dim() == 5:
        dim = 3
    elif has_batch:
        dim = 3 - op.time_axis + (name in getattr(op, "written", ()))
    else:
        dim = 0
    return dim if x.size(dim) > 1 else None


def placements(op, name, x, axes):
    dims = [dimension(op, name, x, axis) for axis in axes]
    return tuple(Replicate() if dim is None else Shard(dim) for dim in dims)


def spread(x, mesh, where):
    return distribute_tensor(x.detach().clone(), mesh, where, src_data_rank=None)


def distribute(op, inputs, mesh, axes, plain=("cu_seqlens", "key_padding_mask")):
    given = without(tensors(inputs), *plain)
    return replace(
        inputs, {name: spread(x, mesh, placements(op, name, x, axes)) for name, x in given.items()}
    )


def differentiate(op, inputs, upstream):
    """The results and gradients by name, for the results' gradients in `upstream`."""
    inputs = on_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), inputs)
    leaves, results = floating(inputs), op.results(inputs)
    outputs = [results[name] for name in upstream]
    grads = torch.autograd.grad(
        outputs, [*leaves.values()], [*upstream.values()], materialize_grads=True
    )
    return results | {"d" + name: x for name, x in zip(leaves, grads, strict=True)}


def assert_same(actual, expected, case):
    for name, x in actual.items():
        assert x.shape == expected[name].shape, (case, name)
        assert_within(x.full_tensor().detach(), expected[name].detach(), 1e-10, f"{case}, {name}")


def check(op, inputs, mesh, *axes, is_local=True, loss=None, **options):
    """Compares a call and its gradients with one process. If `is_local`, nothing may be sent, and
    the results must be split as the inputs are. `loss` names the results to differentiate."""
    results = op.results(inputs)
    loss = loss or [name for name, x in results.items() if x.is_floating_point() and x.numel()]
    upstream = {name: torch.randn_like(results[name]) for name in loss}
    where = {name: placements(op, name, x, axes) for name, x in results.items()}
    given = distribute(op, inputs, mesh, axes, **options)
    shards = {name: spread(x, mesh, where[name]) for name, x in upstream.items()}
    with Collectives() as sent:
        actual = differentiate(op, given, shards)
    case = f"{op.name} by {axes}"
    if is_local:
        assert sent.names == [], (case, sent.names)
        assert {name: actual[name].placements for name in where} == where, case
    assert_same(actual, differentiate(op, inputs, upstream), case)
    return actual


def compare_step(op, inputs, mesh, axis):
    given = distribute(op, inputs, mesh, [axis])
    with Collectives() as sent:
        out = op.step(given)
    assert sent.names == [], op.name
    expected = {"out": op.step(inputs)} | parts(inputs["state"])
    assert_same({"out": out} | parts(given["state"]), expected, f"{op.name}'s step")


def draw(op, shape=SHAPE, **sizes):
    return op.draw("cpu", shape, F64, **sizes)


def masked(op, shape=SHAPE, **sizes):
    mask = random_mask(shape, 0.3, "cpu")
    return op.with_nans(draw(op, shape, **sizes), mask, spare=op.queries) | {
        "key_padding_mask": mask
    }


def packed(op, **sizes):
    return masked(op, (1, 9), rows=2, **sizes) | {"cu_seqlens": torch.tensor([0, 3, 8])}


def check_every_operator(mesh):
    for op in [*OPERATORS, DELTA_PRODUCT, GDN2, MAMBA3]:
        check(op, masked(op), mesh, "batch")
        compare_step(op, masked(op), mesh, "batch")
        inputs = packed(op)
        check(op, inputs, mesh, "heads")
        check(op, without(inputs, "state"), mesh, "heads")
        check(op, inputs, mesh, "heads", loss=list(parts(inputs["state"]))[:1])
        compare_step(op, inputs, mesh, "heads")


def check_options(mesh):
    for rule in ("constant", "delta+channel"):
        for axis in ("batch", "heads"):
            check(ATTENTION, draw(ATTENTION, rule=rule), mesh, axis)
    check(ATTENTION, without(draw(ATTENTION), "state", "is_causal"), mesh, "heads")
    check(ATTENTION, packed(ATTENTION) | {"feature_map": torch.sigmoid}, mesh, "heads")
    check(
        WINDOW,
        masked(WINDOW, feature_map=squares, weighted_heads=2, weight_dtype=F64),
        mesh,
        "batch",
        plain=(),
    )
    check(WINDOW, draw(WINDOW, feature_map=None, weighted_heads=2, weight_dtype=F64), mesh, "heads")
    check(DELTA, draw(DELTA, per_channel=True, query_heads=8), mesh, "heads")
    for axis in ("batch", "heads"):
        check(WEIGHTED, masked(WEIGHTED, heads=(4, 1, 2)), mesh, axis)
    check(MLSTM, draw(MLSTM, query_heads=4, key_heads=1), mesh, "heads")
    check(GDN2, packed(GDN2), mesh, "heads", plain=["key_padding_mask"])
    for axis in ("batch", "heads"):
        check(MAMBA3, without(draw(MAMBA3, rank=2), "state"), mesh, axis)
    check(SSD, draw(SSD, groups=2, skip_per_channel=True), mesh, "heads")
    check(SELECTIVE_SCAN, draw(SELECTIVE_SCAN, groups=4), mesh, "heads")
    grads = check(CONV, draw(CONV), mesh, "batch")
    assert grads["dweight"].placements == (Partial(),)
    inputs = draw(CONV)  # a parameter that must be redistributed, in inference mode
    weight = spread(inputs["weight"], mesh, [Shard(0)]).requires_grad_()
    with torch.inference_mode():
        given = distribute(CONV, inputs, mesh, ["batch"]) | {"weight": weight}
        assert_same(CONV.results(given), CONV.results(inputs), "inference mode")
    q = torch.randn(2, 3, 4, 8)
    with torch.autocast("cpu", BF16):
        out, _ = linattn.models.retention(*[spread(q, mesh, [Shard(2)])] * 3)
        assert torch.equal(out.full_tensor(), linattn.models.retention(q, q, q)[0])


def check_shared_heads(mesh):
    """A single head serves all ranks. With a single value head, they also share the state."""
    check(ATTENTION, draw(ATTENTION, heads=1, shared=(4, 1), rule="token"), mesh, "heads")
    check(
        DELTA,
        draw(DELTA, heads=1, key_heads=1, query_heads=2, per_channel=True),
        mesh,
        "heads",
        is_local=False,
    )
    compare_step(ATTENTION, draw(ATTENTION, heads=1, shared=(4, 1)), mesh, "heads")
    check(RWKV6, draw(RWKV6, single="r"), mesh, "heads")
    check(WINDOW, draw(WINDOW, shared=(4, 1), weighted_heads=1, weight_dtype=F64), mesh, "heads")

    def in_two_calls(q, k, v):
        first, state = linattn.linear_attention_with_state(q, k, v)
        return first + linattn.linear_attention_with_state(q, k, v, state)[0]

    whole = [torch.randn(1, heads, 3, 4, dtype=F64, requires_grad=True) for heads in (2, 1, 1)]
    given = [spread(x, mesh, [Shard(1) if x.size(1) > 1 else Replicate()]) for x in whole]
    with Collectives() as sent:
        out = in_two_calls(*(x.requires_grad_() for x in given))
        grads = torch.autograd.grad(out, given, out.detach())
    assert sent.names == []
    out = in_two_calls(*whole)
    expected = torch.autograd.grad(out, whole, out.detach())
    assert_same(dict(enumerate(grads)), dict(enumerate(expected)), "two calls")


def check_uneven_splits(mesh):
    check(ATTENTION, masked(ATTENTION, (3, 5)), mesh, "batch")
    check(SSD, draw(SSD, heads=3), mesh, "heads")
    # Shards of these would part a key head from its value heads, or leave a rank nothing.
    for op, inputs, axis in [
        (ATTENTION, draw(ATTENTION, heads=6, shared=(3, 3)), "heads"),
        (DELTA, draw(DELTA, heads=3, key_heads=3, per_channel=True), "heads"),
        (SELECTIVE_SCAN, draw(SELECTIVE_SCAN, channels=6, groups=3), "heads"),
        (GATED_SCAN, draw(GATED_SCAN, (1, 5)), "batch"),
        (GATED_SCAN, packed(GATED_SCAN), "batch"),
    ]:
        assert check(op, inputs, mesh, axis, is_local=False)["out"].placements == (Replicate(),)


def check_other_placements(mesh):
    """Tokens that are split in time, partial sums, and a result that is then viewed."""
    x = torch.randn(2, 6, 4, 8, dtype=F64)
    expected = linattn.linear_attention(*[x.transpose(1, 2)] * 3, is_causal=True)
    in_time, halves = spread(x, mesh, [Shard(1)]), DTensor.from_local(x / 2, mesh, [Partial()])
    for given in ([in_time] * 3, [halves, spread(x, mesh, [Shard(2)]), in_time]):
        out = linattn.linear_attention(*(y.transpose(1, 2) for y in given), is_causal=True)
        joined = out.transpose(1, 2).reshape(2, 6, 32)
        assert_within(joined.full_tensor(), expected.transpose(1, 2).flatten(2), 1e-10)


def check_norm(mesh):
    whole = [torch.randn(size, dtype=F64, requires_grad=True) for size in [(2, 4, 12)] * 2 + [12]]
    for dim, group_size, is_local in [(0, None, 1), (1, 4, 1), (2, 3, 1), (2, 4, 0), (2, None, 0)]:
        where = [Shard(dim), Shard(dim), Shard(0) if dim == 2 else Replicate()]
        given = [spread(x, mesh, [y]).requires_grad_() for x, y in zip(whole, where, strict=True)]

        def results(leaves, group_size=group_size):
            out = linattn.gated_rms_norm(*leaves, group_size=group_size)
            return dict(enumerate([out, *torch.autograd.grad(out, leaves, out.detach())]))

        with Collectives() as sent:
            actual = results(given)
        assert (sent.names == []) == is_local
        assert_same(actual, results(whole), f"the norm by {dim} in groups of {group_size}")


def check_two_dimensions(mesh):
    for op in (DELTA, SSD, WINDOW):
        check(op, masked(op), mesh, "batch", "heads")
    check(CONV, masked(CONV), mesh, "batch", "batch")
    check(ATTENTION, masked(ATTENTION, (3, 5), heads=1, shared=(2, 1)), mesh, "heads", "batch")
    check(ATTENTION, draw(ATTENTION, heads=1, shared=(4, 1)), mesh, "heads", "heads")
    # Two key heads divide by each dimension of the mesh, but not by both.
    out = check(DELTA, draw(DELTA, key_heads=2), mesh, "heads", "heads", is_local=False)["out"]
    assert out.placements == (Shard(2), Replicate())


def check_other_meshes(mesh):
    inputs, alone = draw(GATED_SCAN), DeviceMesh("cpu", [0])
    given = distribute(GATED_SCAN, inputs, alone, ["batch"])
    out, _ = GATED_SCAN.call(given)
    assert out.shape == inputs["x"].shape
    assert out.to_local().numel() == (out.numel() if dist.get_rank() == 0 else 0)
    with pytest.raises(ValueError, match="all DTensors must be on one mesh"):
        GATED_SCAN.call(given | {"g": spread(inputs["g"], mesh, [Replicate()] * 2)})


def check_layers(mesh):
    """Replicated layers on a split batch."""
    x, mask = torch.randn(*SHAPE, E, dtype=F64), random_mask(SHAPE, 0.3, "cpu")
    for name in ("window", "mamba2"):
        layer = LAYERS[name]().double()
        twin = distribute_module(copy.deepcopy(layer), mesh)

        def results(layer, x):
            out = layer(x, key_padding_mask=mask)
            grads = torch.autograd.grad(out, list(layer.parameters()), out.detach())
            return dict(enumerate([out, *grads]))

        with Collectives() as sent:
            actual = results(twin, spread(x, mesh, [Shard(0)]))
        assert sent.names == [], name
        assert_same(actual, results(layer, x), name)


def check_pools(mesh):
    inputs = draw(DELTA, (1, 6), rows=4)
    serving = {"cu_seqlens": [0, 1, 6], "slots": [3, 0], "read_slots": [1, 1]}
    given = distribute(DELTA, inputs, mesh, ["heads"])
    expected = {"out": DELTA.step(inputs | serving), "state": inputs["state"]}
    version = given["state"]._version
    assert_same({"out": DELTA.step(given | serving), "state": given["state"]}, expected, "a pool")
    assert given["state"]._version > version
    by_rows = spread(inputs["state"], mesh, [Shard(0)])
    with pytest.raises(ValueError, match=r"linattn: state is updated in place.*Shard\(dim=0\)"):
        DELTA.step(given | serving | {"state": by_rows})
    with pytest.raises(TypeError, match="state must be one too, since it is updated in place"):
        DELTA.step(given | serving | {"state": inputs["state"]})
    assert torch.equal(by_rows.full_tensor(), inputs["state"])


def check_refusals(mesh):
    inputs = draw(DELTA, heads=2)
    given = distribute(DELTA, inputs, mesh, ["heads"])
    one_head = spread(inputs["beta"][..., :1], mesh, [Replicate()])  # which would fit each shard
    with pytest.raises(ValueError, match=r"linattn: beta must have shape .*\[4, 5, 2\]"):
        DELTA.call(given | {"beta": one_head})
    with pytest.raises(TypeError, match="A_log must be one too, since it needs a gradient"):
        DELTA.call(given | {"A_log": inputs["A_log"].requires_grad_()})


def check_compiled_and_counted(mesh):
    inputs = masked(SSD)
    given = distribute(SSD, inputs, mesh, ["heads"])
    with FlopCounterMode(display=False) as on_shards:
        SSD.call(given)
    with FlopCounterMode(display=False) as whole:
        SSD.call(inputs)
    assert on_shards.get_total_flops() == whole.get_total_flops() > 0

    def results(call, inputs):
        leaves = {name: x.detach().requires_grad_() for name, x in floating(inputs).items()}
        out, state = call(inputs | leaves)
        grads = torch.autograd.grad(
            [out, state], list(leaves.values()), [out.detach(), state.detach()]
        )
        return dict(enumerate([out, state, *grads]))

    compiled = torch.compile(SSD.call, fullgraph=True, backend="aot_eager")
    assert_same(results(compiled, given), results(SSD.call, inputs), "compiled")


ON_PAIRS = [
    [check_every_operator, check_shared_heads, check_uneven_splits, check_other_placements],
    [
        check_options,
        check_norm,
        check_layers,
        check_pools,
        check_refusals,
        check_compiled_and_counted,
    ],
]


def run_rank(rank, store):
    """The ranks form a 2 by 2 mesh, whose two rows first share the checks on one dimension."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 4, rank)
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("rows", "pair"))
    torch.manual_seed(0)
    for check_on_pair in ON_PAIRS[rank // 2]:
        check_on_pair(mesh["pair"])
    torch.manual_seed(0)
    check_two_dimensions(mesh)
    check_other_meshes(mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_ranks_match_one_process(tmp_path):
    """The ranks are forked from one process, since importing takes longer than the checks."""
    torch.multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor"])
    torch.multiprocessing.start_processes(
        run_rank, (tmp_path / "store",), 4, start_method="forkserver"
    )
