"""What the window has under PyTorch, beyond the shared tests."""

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, assert_within, random_mask, script, short, tokens
from descriptions.window import used_state
from programs import exported
from torch._dynamo.testing import CompileCounterWithBackend
from window_definition import by_definition

import linattn
from linattn import windowed_attention, windowed_attention_with_state
from linattn.feature_maps import Learned
from linattn.nn import WindowedAttention

OPS = torch.ops.linattn
SIZES = {"window": 3, "sinks": 2}


def test_opcheck_with_features_and_weights(device):
    inputs = [x.requires_grad_() for x in tokens((1, 2, 9, 4), device, heads=(2, 1))]
    state = used_state(inputs, [1, 8], **SIZES)
    features = [torch.rand_like(x).requires_grad_() for x in (*inputs[:2], state.key)]
    options = {
        "key_padding_mask": random_mask((1, 9), 0.3, device),
        "cu_seqlens": torch.tensor([0, 4, 8], device=device),
        "head_log_weights": torch.randn(2, device=device, requires_grad=True),
    } | dict(zip(("query_features", "key_features", "state_key_features"), features, strict=True))
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in state]
    operator = OPS.windowed_attention_with_state.default
    report = torch.library.opcheck(operator, (*inputs, *leaves), SIZES | options)
    assert set(report.values()) == {"SUCCESS"}


def test_one_compilation_serves_every_window(device):
    def attend(x):
        return linattn.windowed_attention(*x.transpose(2, 3), window=x.size(2) // 2, sinks=4)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for length in (64, 65, 200, 400):
        x = torch.randn(3, 1, length, 2, 8, device=device, requires_grad=True)
        results = [(out, *torch.autograd.grad(out.sum(), x)) for out in (compiled(x), attend(x))]
        assert all(map(torch.equal, *results))
    assert 1 <= counter.frame_count <= 2  # torch compiles the first length as a constant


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


def test_export_with_a_dynamic_window():
    length = torch.export.Dim("length", min=2)
    shapes = [{2: length}] * 3 + [{1: length}]
    module = exported(Attend(), masked(9), dynamic_shapes=shapes).module()
    for inputs in (masked(3), masked(400)):
        assert all(map(torch.equal, module(*inputs), Attend()(*inputs)))


def test_torchscript():
    inputs = masked(9)
    assert all(map(torch.equal, script(Attend())(*inputs), Attend()(*inputs)))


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


@pytest.mark.parametrize(
    "how",
    [
        "eager",
        "script",
        pytest.param("compile", marks=pytest.mark.extended),
        "export",
        "vmap",
        "autocast",
    ],
)
def test_the_layer(how, tmp_path):
    layer = WindowedAttention(16, 2, window=5, num_kv_heads=1, feature_map=Learned(1, 8, 6))
    x, mask = torch.randn(2, 40, 16), torch.rand(2, 40) < 0.2
    heads = by_definition(
        *layer._project(x),
        layer.linear_log_weight,
        window=5,
        key_padding_mask=mask,
        feature_map=layer.feature_map,
    )
    expected, call = layer._merge(heads.nan_to_num()), layer
    if how == "script":
        script(layer).save(path := tmp_path / "layer.pt")
        call = torch.jit.load(path)
    elif how == "compile":
        call = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    elif how == "export":
        dynamic = {1: torch.export.Dim.DYNAMIC}
        call = torch.export.export(
            layer, (x[:, :20].clone(), mask[:, :20].clone()), dynamic_shapes=(dynamic, dynamic)
        ).module()
    elif how == "vmap":
        call = torch.vmap(lambda x, mask: layer(x[None], mask[None])[0])
    elif how == "autocast":
        call = torch.autocast("cpu", BF16)(layer)
        assert torch.autocast("cpu", BF16)(layer.step)(x)[1].kv.dtype == F32
    assert_within(call(x, mask), expected, 0.02 if how == "autocast" else 1e-5)
    if how in ("eager", "script"):
        _, state = call.step(x[:, :39], None, mask[:, :39])
        assert_within(call.step(x[:, 39:], state, mask[:, 39:])[0], expected[:, 39:], 1e-5)


def test_the_functions_in_torchscript():
    inputs = tokens((1, 2, 30, 8), "cpu")

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out, state = windowed_attention_with_state(q, k, v, window=4, linear_log_weight=-1.0)
        return windowed_attention(out, k, v, window=3, linear_log_weight=state.z[0, :, 0] / 50)

    assert_within(script(attend)(*inputs), attend(*inputs), 1e-6)
