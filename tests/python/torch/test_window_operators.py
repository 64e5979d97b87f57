"""The window as PyTorch sees it, and what it refuses."""

import io
import re

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, random_mask, script, short, tokens
from torch._dynamo.testing import CompileCounterWithBackend
from window_contract import used_state

import linattn
from linattn import WindowState
from linattn.feature_maps import Learned
from linattn.nn import WindowedAttention

OPS = torch.ops.linattn
SIZES = {"window": 3, "sinks": 2}


def test_opcheck(device):
    inputs = [x.requires_grad_() for x in tokens((1, 2, 9, 4), device, heads=(2, 1))]
    state = used_state(inputs, [1, 8], **SIZES)
    features = [torch.rand_like(x).requires_grad_() for x in (*inputs[:2], state.key)]
    options = {
        "key_padding_mask": random_mask((1, 9), 0.3, device),
        "cu_seqlens": torch.tensor([0, 4, 8], device=device),
        "head_log_weights": torch.randn(2, device=device, requires_grad=True),
    } | dict(zip(("query_features", "key_features", "state_key_features"), features, strict=True))
    token = [x.detach()[:, :, :1] for x in inputs]
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in state]
    for op, arguments, keywords in (
        (OPS.windowed_attention, inputs, {"feature_map": None}),
        (OPS.windowed_attention_with_state, inputs + leaves, options),
        (OPS.windowed_decode_step, [*token, *state], {"slots": torch.tensor([1], device=device)}),
    ):
        report = torch.library.opcheck(op.default, tuple(arguments), SIZES | keywords)
        assert set(report.values()) == {"SUCCESS"}


def test_one_compilation_serves_every_length(device):
    def attend(x):
        return linattn.windowed_attention(*x.transpose(2, 3), window=x.size(2) // 2, sinks=4)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for length in (64, 65, 200, 400):
        x = torch.randn(3, 1, length, 2, 8, device=device, requires_grad=True)
        results = [(out, *torch.autograd.grad(out.sum(), x)) for out in (compiled(x), attend(x))]
        assert all(map(torch.equal, *results))
    assert 1 <= counter.frame_count <= 2  # torch compiles the first length as a constant


def test_compiled_steps_update_the_pool(device):
    token, phi = tokens((2, 1, 1, 8), device), Learned(1, 8, 6).to(device)
    options = SIZES | {"feature_map": phi}
    pool, slots = used_state(token, [0, 9, 9], **options), torch.tensor([2, 0], device=device)

    @torch.no_grad()
    def step(state):
        return linattn.windowed_decode_step(*token, state, slots=slots, **options)

    pools = [pool.clone(), pool.clone()]
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(pools[0]), step(pools[1]))
    assert all(map(torch.equal, *pools))
    assert pools[0].length.tolist() == [1, 5, 5]


class Attend(torch.nn.Module):
    def forward(self, q, k, v, mask):
        out, state = linattn.windowed_attention_with_state(
            q, k, v, window=5, sinks=2, key_padding_mask=mask
        )
        last = linattn.windowed_decode_step(
            q[:, :, :1], k[:, :, :1], v[:, :, :1], state, window=5, sinks=2
        )
        return out + last + linattn.windowed_attention(q, k, v, window=q.size(2)), state.key


def masked(length):
    return (*tokens((2, 2, length, 4), "cpu"), random_mask((2, length), 0.2, "cpu"))


def test_export_with_a_dynamic_length():
    length, file = torch.export.Dim("length", min=2), io.BytesIO()
    shapes = [{2: length}] * 3 + [{1: length}]
    torch.export.save(torch.export.export(Attend(), masked(9), dynamic_shapes=shapes), file)
    module = torch.export.load(file).module()
    for inputs in (masked(3), masked(400)):
        assert all(map(torch.equal, module(*inputs), Attend()(*inputs)))


def test_torchscript():
    inputs = masked(9)
    assert all(map(torch.equal, script(Attend())(*inputs), Attend()(*inputs)))


def test_vmap_and_per_sample_gradients(device):
    inputs = tokens((3, 2, 9, 4), device, F64)
    state, weight = used_state(inputs, [0, 4, 9], **SIZES), torch.randn(2).to(inputs[0])

    def gradients(library):
        def loss(weight, q, k, v, keys, *rest):
            given = WindowState(*(x[None] for x in (*rest[:2], keys, *rest[2:])))
            out, final = library.windowed_attention_with_state(
                q[None], k[None], v[None], given, linear_log_weight=weight, **SIZES
            )
            return sum(x.square().sum() for x in (out, *final[:4]))

        return torch.func.grad(loss, (0, 1, 2, 3, 4))

    mapped = [*inputs, state.key, state.kv, state.z, state.value, state.length]
    together = torch.vmap(gradients(linattn), (None, *[0] * 8))(weight, *mapped)
    alone = [gradients(linattn.reference)(weight, *row) for row in zip(*mapped, strict=True)]
    for ours, expected in zip(together, zip(*alone, strict=True), strict=True):
        assert_within(ours, torch.stack(expected), 1e-10)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=short)
@pytest.mark.parametrize("feature_map", ["elu", Learned(2, 8, 6)], ids=["elu", "learned"])
@torch.no_grad()
def test_autocast_lowers_the_tokens_and_keeps_the_state(device, dtype, feature_map):
    inputs = tokens((2, 2, 12, 8), device)
    phi = feature_map if isinstance(feature_map, str) else feature_map.to(device)
    options = SIZES | {"feature_map": phi}
    with torch.autocast(device, dtype):
        out, state = linattn.windowed_attention_with_state(
            *(x[:, :, :-1] for x in inputs), **options
        )
        last = linattn.windowed_decode_step(*(x[:, :, -1:] for x in inputs), state, **options)
    assert (out.dtype, last.dtype, state.key.dtype, state.kv.dtype) == (dtype, dtype, F32, F32)
    expected = linattn.windowed_attention(*(x.to(dtype).float() for x in inputs), **options)
    assert_within(torch.cat([out, last], 2), expected, BOUNDS[dtype])


def test_a_backward_pass_inside_autocast_gives_the_same_bits(device):
    """CUDA's autocast runs `sum` in float32. Here the CPU's is made to do so too."""

    def float32_sum(x, *arguments, dtype=None):
        with torch.autocast("cpu", enabled=False):
            return x.sum(*arguments, dtype=dtype or F32)

    inputs = [x.requires_grad_() for x in tokens((1, 4, 40, 16), device, BF16, heads=(4, 1))]
    out = linattn.windowed_attention(*inputs, window=8)
    upstream = torch.randn_like(out)
    outside = torch.autograd.grad(out, inputs, upstream, retain_graph=True)
    with torch.library._scoped_library("aten", "IMPL") as library, torch.autocast(device):
        library.impl("sum.dim_IntList", float32_sum, "AutocastCPU")
        assert out.sum(0).dtype == F32
        inside = torch.autograd.grad(out, inputs, upstream)
    assert all(map(torch.equal, inside, outside))


@pytest.mark.parametrize("how", [lambda layer: layer, script], ids=["eager", "script"])
@pytest.mark.parametrize("feature_map", ["relu", Learned(1, 8, 6)], ids=["relu", "learned"])
@torch.no_grad()
def test_the_layer_with_sinks_and_packing(how, feature_map):
    options = SIZES | {"feature_map": feature_map}
    plain = WindowedAttention(16, 2, num_kv_heads=1, linear_log_weight=0.0, **options)
    layer, x, offsets = how(plain), torch.randn(1, 21, 16), torch.tensor([0, 9, 21])
    heads = linattn.reference.windowed_attention(*plain._project(x), cu_seqlens=offsets, **options)
    expected = plain._merge(heads)
    assert_within(layer(x, None, offsets), expected, 1e-5)
    offsets[2] -= 1
    out, state = layer.step(x[:, :20], layer.init_state(2), None, offsets)
    last = layer.step_(x[:, 20:], state, None, torch.tensor([1]))
    assert_within(torch.cat([out, last], 1), expected, 1e-5)


X = torch.randn(2, 2, 1, 4)
STATE = used_state([X] * 3, [2, 9], **SIZES)
BAD_ARGUMENTS = [
    ({"sinks": -1}, ValueError, "sinks must not be negative, got -1"),
    ({"sinks": 2.0}, TypeError, "sinks must be an int, got 2.0"),
    ({"sinks": 1}, ValueError, "state.key must have shape [2, 2, 4, 4], which is [N, Hk, sinks +"),
    ({"softmax_scale": float("nan")}, ValueError, "softmax_scale must be finite, got nan"),
    ({"eps": -1.0}, ValueError, "eps must be finite and not negative, got -1"),
    ({"key": X.double()}, TypeError, "key must"),
    ({"value": X[:1]}, ValueError, "value must have shape [B, H, T, V] = [2, 2, 1, 4]"),
    ({"state": STATE._replace(key=STATE.key[..., :3])}, ValueError, "state.key must have shape"),
    ({"state": STATE._replace(key=STATE.key[0])}, ValueError, "state.key must have shape"),
    ({"state": STATE._replace(z=STATE.z[:1])}, ValueError, "state.z must have shape [2, 2, 4]"),
    (
        {"state": STATE._replace(length=STATE.length[:1])},
        ValueError,
        "state.length must have shape",
    ),
    ({"state": STATE[:]}, TypeError, "state must be a WindowState, got tuple"),
    ({"feature_map": None}, ValueError, "state.kv must have shape [2, 2, 0, 4]"),
    ({"feature_map": 3}, TypeError, "feature_map must be a name, a callable or None, got 3"),
    ({"feature_map": lambda x: x[:, :1]}, ValueError, "query_features must have shape"),
]
WHOLE = [({"cu_seqlens": torch.tensor([0, 1])}, ValueError, "cu_seqlens needs a batch of 1")]
IN_PLACE = [
    ({"state": STATE._replace(value=STATE.value.half())}, TypeError, "state.value must be float32"),
    ({"state": STATE._replace(length=STATE.length.int())}, TypeError, "state.length must be int64"),
    (dict.fromkeys(("query", "key", "value"), X.repeat(1, 1, 2, 1)), ValueError, "takes one token"),
    ({"state": None}, TypeError, "state must be a WindowState, got NoneType"),
    ({"state": STATE._replace(value=STATE.key)}, ValueError, "state.key is updated in place and"),
    ({"slots": torch.tensor([1, 1])}, ValueError, "slots must not repeat, got 1 twice"),
    ({"slots": torch.tensor([0, 2])}, ValueError, "slots must be below the state's 2 rows, got 2"),
    ({"linear_log_weight": torch.zeros(2, requires_grad=True)}, RuntimeError, "not differentiable"),
]


@pytest.mark.parametrize("feature_map", ["elu", torch.exp], ids=["named", "callable"])
@pytest.mark.parametrize(
    ("call", "changes", "error", "message"),
    [(linattn.windowed_attention_with_state, *row) for row in BAD_ARGUMENTS + WHOLE]
    + [(linattn.windowed_decode_step, *row) for row in BAD_ARGUMENTS + IN_PLACE],
)
def test_bad_arguments_are_refused_and_change_nothing(feature_map, call, changes, error, message):
    before = STATE.clone()
    arguments = {"query": X, "key": X, "value": X, "state": STATE, "feature_map": feature_map}
    with pytest.raises(error, match=re.escape(message)):
        call(**arguments | SIZES | changes)
    assert all(map(torch.equal, STATE, before))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_features": X}, "state_key_features must be given exactly when"),
        ({"state_key_features": STATE.key}, "state_key_features must be given exactly when"),
        ({"query_features": X, "feature_map": None}, "need a feature_map, got None"),
        ({"query_features": X[..., :3]}, "key_features must have shape [B, Hk, T, F]"),
    ],
)
def test_features_must_fit_each_other(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        OPS.windowed_attention_with_state(X, X, X, *STATE, **SIZES, **options)
