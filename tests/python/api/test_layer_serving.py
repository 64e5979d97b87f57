"""Every causal layer on a pool: steps of many tokens, snapshots, drafts and half precision."""

import copy
from functools import partial

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, script, short
from layers import (
    BLOCKS,
    LAYERS,
    SCRIPTABLE,
    E,
    assert_same,
    each_layer,
    in_another_dtype,
    in_order,
    used_pool,
)
from torch import nn

# A prompt with a snapshot, a token, a skipped sequence, two that start from one row, a copy of a
# row, and then a tail of two tokens.
MIXED = {
    "cu_seqlens": [0, 70, 71, 74, 79, 81, 81],
    "slots": [0, 1, -1, 2, 3, 4],
    "read_slots": [-1, 1, 0, 8, 8, 9],
    "snapshot_at": [33, -1, 1, 0, 2, -1],
    "snapshot_slots": [5, -1, 10, 6, 7, -1],
}
ROWS, LENGTH = 11, 83


def with_other_convolution():
    layer = BLOCKS["delta"]()
    channels = layer.conv1d.in_channels
    layer.conv1d = nn.Conv1d(channels, channels, 3, dilation=2, groups=4)
    return layer


def with_hooks():
    layer = BLOCKS["mamba2"]()
    layer.conv1d.register_forward_pre_hook(lambda _, args: (2 * args[0],))
    layer.conv1d.register_forward_hook(lambda _, args, out: out + args[0])
    return layer


VARIANTS = LAYERS | {"other": with_other_convolution, "hooked": with_hooks}
each_variant = pytest.mark.parametrize("name", VARIANTS)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def one_by_one(layer, x, pool, mask=None):
    """The output and the pool of a step with MIXED, from calls that return a state."""
    out, after = torch.zeros_like(x), in_order(pool).clone()
    offsets, *others = MIXED.values()
    for n, (slot, read, snapshot_at, snapshot_slot) in enumerate(zip(*others, strict=True)):
        if slot < 0:
            continue
        start = layer.init_state(1) if read < 0 else pool.select(read)
        for count, row in ((offsets[n + 1] - offsets[n], slot), (snapshot_at, snapshot_slot)):
            part = slice(offsets[n], offsets[n] + count)
            if row >= 0:
                out[:, part], state = layer.step(
                    x[:, part], start, None if mask is None else mask[:, part]
                )
                after.assign_(row, state)
    return out, after


@each_variant
@pytest.mark.parametrize("as_lists", [False, True], ids=["tensors", "lists"])
def test_one_call_serves_prompts_and_decoding(device, name, as_lists):
    layer = VARIANTS[name]().to(device, F64)
    x, pool = torch.randn(1, LENGTH, E, dtype=F64).to(device), used_pool(layer, ROWS, device, F64)
    mask = None if as_lists else (torch.arange(LENGTH) % 7 == 5)[None].to(device)
    expected, after = one_by_one(layer, x, pool, mask)
    x[:, 71:74] = x[:, 81:] = torch.nan
    as_tensor = list if as_lists else partial(torch.tensor, dtype=torch.int32, device=device)
    out = layer.step_(x, pool, mask, **{key: as_tensor(y) for key, y in MIXED.items()})
    assert_within(out, expected, 1e-9)
    assert not out[:, 71:74].any()
    assert not out[:, 81:].any()
    assert_same(in_order(pool), after, 1e-9)


@each_variant
@pytest.mark.parametrize("length", [0, 3, 20])
def test_a_step_of_any_length_equals_the_call_with_a_state(device, name, length):
    layer = VARIANTS[name]().to(device, F64)
    x, state = torch.randn(3, length, E, dtype=F64).to(device), used_pool(layer, 3, device, F64)
    expected, after = layer.step(x, state)
    assert_within(layer.step_(x, state), expected, 1e-9)
    assert_same(in_order(state), after, 1e-9)


@each_variant
def test_a_commit_keeps_the_accepted_tokens_and_projects_nothing(device, name):
    layer = VARIANTS[name]().to(device, F64)
    x, pool = torch.randn(5, 4, E, dtype=F64).to(device), used_pool(layer, 5, device, F64)
    mask = torch.arange(4, device=device) >= torch.tensor([[4], [2], [4], [4], [4]], device=device)
    before, kept = pool.clone(), [0, 1, 2, 4]
    expected = layer.step(x[kept], pool.select([4, 0, 4, 2]), mask[kept])[0]
    out, pending = layer.verify(x, pool, [4, 0, 4, -1, 2], key_padding_mask=mask)
    assert_within(out[kept], expected, 1e-9)
    assert not out[3].any()
    assert all(map(torch.equal, pool, before))

    projections = []
    for module in layer.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda *_: projections.append(1))
    accepted, slots = [4, 3, 1, 2, 0], [4, 0, -1, -1, 2]
    layer.commit_(pending, pool, torch.tensor(accepted, device=device), slots)
    assert not projections
    for b in (0, 1, 4):
        part = (slice(b, b + 1), slice(accepted[b]))
        before.assign_(slots[b], layer.step(x[part], before.select(slots[b]), mask[part])[1])
    assert_same(in_order(pool), before, 1e-9)


def test_a_convolution_verifies_and_commits(device):
    conv = BLOCKS["mamba2"]().conv1d.to(device, F64)
    x = torch.randn(2, 9, conv.in_channels, dtype=F64).to(device)
    state = conv.init_state(2)
    first = conv.step_(x[:, :5], state, activation="silu")
    rest, pending = conv.verify(x[:, 5:], state, activation="silu")
    assert_within(torch.cat([first, rest], 1), conv(x, activation="silu"), 1e-10)
    conv.commit_(pending, state, [1, 4])
    assert torch.equal(state.mT, torch.stack([x[0, 3:6], x[1, 6:]]))


@each_layer
@pytest.mark.parametrize(("tokens", "sums"), [(F32, BF16), (BF16, F16), (F16, F16)], ids=short)
def test_a_half_precision_pool_is_rounded_only_when_it_is_stored(device, name, tokens, sums):
    layer = LAYERS[name]().to(device, tokens)
    x, half = torch.randn(2, 9, E).to(device, tokens), layer.init_state(3, sums)
    assert half.kv.dtype == sums
    half.assign_([0, 1, 2], used_pool(layer, 3, device, tokens))
    for length in (9, 1):
        expected, state = layer.step(x[:, :length], half.select([2, 0]).to(tokens))
        drafted, (out, pending) = half.clone(), layer.verify(x[:, :length], half, [2, 0])
        layer.commit_(pending, drafted, [length] * 2, [2, 0])
        assert_same([out, layer.step_(x[:, :length], half, slots=[2, 0])], [expected] * 2, 3e-2)
        assert tokens != F32 or (out - expected).norm() <= 1e-4 * expected.norm()
        for pool in (half, drafted):
            assert_same(in_order(pool.select([2, 0])), state, 2 * BOUNDS[BF16])


@each_layer
def test_only_float32_sums_may_be_rounded(name):
    layer = LAYERS[name]()
    with pytest.raises(TypeError, match=r"linattn: this layer's state must be torch\.float32, bf"):
        layer.init_state(1, torch.int8)
    with pytest.raises(TypeError, match=r"linattn: .*float32"):
        layer.step(torch.randn(1, 1, E), layer.init_state(1, BF16))
    with pytest.raises(TypeError, match=r"linattn: this layer's state must be torch\.float64"):
        layer.double().init_state(1, BF16)


@each_variant
def test_a_refused_call_changes_nothing(name):
    layer = VARIANTS[name]()
    pool, x = used_pool(layer, 4), torch.randn(2, 3, E)
    before, pending = pool.clone(), layer.verify(x, pool, [0, 1])[1]
    stranger = BLOCKS["kda"]()
    step, commit = partial(layer.step_, x, pool, None, [0, 1]), partial(layer.commit_, pending)
    calls = [
        partial(step, [0, 3, 6]),
        partial(step, read_slots=[1, 1]),
        partial(step, read_slots=[0, 4]),
        partial(step, read_slots=[0.0, 1.0]),
        partial(step, snapshot_at=[1, 1]),
        partial(step, snapshot_at=[1, 4], snapshot_slots=[2, 3]),
        partial(step, snapshot_at=[1, 1], snapshot_slots=[2, 0]),
        partial(layer.step_, x[:1], pool, None, [0, 1], [0, 2, 4]),
        partial(layer.verify, x, pool, [0, 4]),
        *(partial(commit, pool, y, [0, 1]) for y in (None, 1, [1], [1, 4], [1, -1])),
        partial(commit, pool, [1, 1]),
        partial(commit, pool, [1, 1], [1, 1]),
        partial(layer.commit_, (x, pending), pool, [1, 1], [0, 1]),
    ]
    if name != "kda":
        foreign = stranger.verify(x, stranger.init_state(2))[1]
        calls.append(partial(layer.commit_, foreign, pool, [1, 1], [0, 1]))
    for field, y in pool._asdict().items():
        for fault in (in_another_dtype(y), y[:2], y[..., None]):
            calls.append(partial(commit, pool._replace(**{field: fault}), [1, 1], [0, 1]))
    for call in calls:
        with pytest.raises((TypeError, ValueError, RuntimeError), match="linattn"):
            call()
        assert all(map(torch.equal, pool, before))


def serve_a_round(layer, x, pool, vectors, accepted):
    out, slots = layer.step_(x, pool, **vectors), vectors["slots"]
    drafted, pending = layer.verify(x[0, :18].view(6, 3, E), pool, slots)
    layer.commit_(pending, pool, accepted, slots)
    return out, drafted


def round_arguments(layer, device="cpu"):
    vectors = {key: torch.tensor(y, device=device) for key, y in MIXED.items()}
    x, accepted = torch.randn(1, LENGTH, E).to(device), torch.tensor([3, 1, 2, 0, 1, 2]).to(device)
    return x, used_pool(layer, ROWS, device), vectors, accepted


@pytest.mark.parametrize("name", ["linear", "window", "mamba2"])
def test_a_round_compiles_whole(name):
    torch.compiler.reset()
    layer = LAYERS[name]()
    arguments = round_arguments(layer)
    twins = copy.deepcopy(arguments)
    outs = torch.compile(serve_a_round, fullgraph=True, backend="aot_eager")(layer, *arguments)
    assert_same([*outs, *arguments[1]], [*serve_a_round(layer, *twins), *twins[1]])


@pytest.mark.parametrize("name", SCRIPTABLE)
def test_a_scripted_step_takes_the_vectors(name):
    layer = LAYERS[name]()
    x, pool, vectors, _ = round_arguments(layer)
    scripted, twin = script(layer), pool.clone()
    out = scripted.step_(x, pool, **vectors | {"slots": MIXED["slots"]})
    assert_same([out, *pool], [layer.step_(x, twin, **vectors), *twin])
    assert scripted.init_state(1, BF16)[0].dtype == BF16


@each_layer
def test_a_captured_round_replays_on_new_vectors(device, name):
    if device == "cpu":
        pytest.skip("only a GPU has graphs")
    layer = LAYERS[name]().to(device)
    x, pool, vectors, accepted = arguments = round_arguments(layer, device)
    serve_a_round(layer, *arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = serve_a_round(layer, *arguments)
    for y in (accepted, *vectors.values()):
        y.copy_(y.flip(0))
    vectors["cu_seqlens"].copy_(LENGTH - 2 - vectors["cu_seqlens"])
    x.normal_()
    twin = pool.clone()
    graph.replay()
    assert_same([*outs, *pool], [*serve_a_round(layer, x, twin, vectors, accepted), *twin])
