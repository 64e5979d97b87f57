"""Exported models, run in ONNX Runtime. An export takes seconds, so most hold many calls."""

import math
from functools import partial
from itertools import product

import onnx
import onnxruntime
import pytest
import torch
from contract import BOUNDS, F16, F32, F64, RULES, assert_within, gates, random_state, tokens
from random_batches import Batch
from tiny_models import make_pair
from torch.utils._pytree import tree_leaves, tree_map

import linattn
from linattn import models
from linattn._core.checks import refuse_if
from linattn.models._attend import attend

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|axis name)")
RUNTIMES_OPSET = ("com.microsoft", 1)


class Call(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.held = function, torch.nn.ModuleList(modules)

    def forward(self, inputs):
        return self.function(*inputs)


def export(module, inputs, opset_version=27, runtime=None, **options):
    return torch.onnx.export(
        module.eval(),
        (inputs,),
        opset_version=opset_version,
        verbose=False,
        custom_translation_table=linattn.onnx.translations(runtime=runtime),
        **options,
    ).model_proto


def session(model, *other_opsets):
    """A function from a tree of tensors to the list of the outputs."""
    onnx.checker.check_model(model, full_check=True)
    assert {(x.domain, x.version) for x in model.opset_import} == {("", 27), *other_opsets}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(*inputs):
        given = zip(model.graph.input, tree_leaves(inputs), strict=True)
        outputs = runtime.run(None, {place.name: x.numpy() for place, x in given})
        return list(map(torch.from_numpy, outputs))

    return run


def assert_same(actual, expected, bound=None):
    for i, (x, y) in enumerate(zip(actual, tree_leaves(expected), strict=True)):
        assert x.dtype == y.dtype, i
        assert_within(x, y, bound or BOUNDS[y.dtype], f"output {i}")


def check_calls(calls, **options):
    """`calls` are pairs of a function and its arguments, tensors or dicts of them."""
    functions, inputs = zip(*calls, strict=True)
    inputs = tree_map(torch.clone, inputs)  # torch.export would merge a tensor that comes twice

    def call_all(*all_inputs):
        return [f(*x) for f, x in zip(functions, all_inputs, strict=True)]

    model, expected = export(Call(call_all), inputs, **options), call_all(*inputs)
    assert_same(session(model)(inputs), expected)
    # ONNX Runtime's own operator must give the same. Renaming the nodes saves a second export.
    for node in model.graph.node:
        node.domain = RUNTIMES_OPSET[0] if node.op_type == "LinearAttention" else node.domain
    model.opset_import.append(onnx.helper.make_opsetid(*RUNTIMES_OPSET))
    assert_same(session(model, RUNTIMES_OPSET)(inputs), expected)


def attention(function, inputs, **options):
    """A pair for check_calls."""
    tensors = {name: x for name, x in options.items() if isinstance(x, torch.Tensor)}
    return lambda x, given: function(*x, **options | given), (inputs, tensors)


def padding(batch, length):
    """On the left, in the middle and at the end, and all of the last sequence."""
    mask = torch.zeros(batch, length, dtype=torch.bool)
    mask[0, :2] = mask[1, 1:3] = mask[1, -1] = mask[-1] = True
    return mask


def spoiled(x, mask, dim=1):
    """NaN in the ignored tokens."""
    shape = [len(mask), *(mask.size(1) if i == dim else 1 for i in range(1, x.dim()))]
    return x.masked_fill(mask.view(shape), math.nan)


LAYERS = {
    "linear": lambda: linattn.nn.LinearAttention(16, 4, is_causal=True, num_kv_heads=2),
    "gated_deltanet": lambda: linattn.nn.GatedDeltaNet(16, 2, num_value_heads=4),
    "kda": lambda: linattn.nn.GatedDeltaNet(16, 2, decay="channel", conv_size=1),
    "mamba2": lambda: linattn.nn.Mamba2(16, head_dim=8, state_size=4, num_groups=2),
}


@pytest.mark.parametrize(
    ("name", "runtime"), [("gated_deltanet", "onnxruntime"), *product(LAYERS, [None])]
)
@torch.no_grad()
def test_one_file_reads_a_prompt_and_goes_on_token_by_token(name, runtime):
    layer, is_masked = LAYERS[name](), name in ("linear", "mamba2")
    example = (torch.randn(2, 5, 16), layer.init_state(2), padding(2, 5))[: 2 + is_masked]
    sizes = [{0: "B", 1: "T"}, type(example[1])({0: "B"}, {0: "B"}), {0: "B", 1: "T"}]
    model = export(
        Call(layer.step, layer),
        example,
        runtime=runtime,
        dynamic_shapes=[tuple(sizes[: len(example)])],
    )
    kinds = [node.op_type for node in model.graph.node]
    assert kinds.count("LinearAttention") == 1
    assert kinds.count("CausalConvWithState") == (name != "linear" and runtime is None)

    run = session(model, RUNTIMES_OPSET) if runtime else session(model)
    for batch in (3, 1):
        x, masks = torch.randn(batch, 74, 16), [padding(3, 74)[:batch]] * is_masked
        state, outs = layer.init_state(batch), []
        for part in [slice(70), *(slice(t, t + 1) for t in range(70, 74))]:
            out, *state = run(x[:, part], state, [mask[:, part] for mask in masks])
            outs.append(out)
        assert_same([torch.cat(outs, 1), *state], layer.step(x, None, *masks))


def test_every_option_of_attention():
    plain, with_state = linattn.linear_attention, linattn.linear_attention_with_state
    mask, calls = padding(3, 6), []
    for rule, heads in zip(RULES, [(2, 2), (4, 1), (1, 1)] * 2, strict=True):
        q, k, v = tokens((3, 2, 6, 4), "cpu", heads=heads, value_dim=3)
        options = gates(rule, (q, k, v), strength=1.0)
        options |= {
            name: spoiled(x, mask, 2)
            for name, x in options.items()
            if isinstance(x, torch.Tensor) and x.dim() > 1
        }
        state = random_state(k, v, normalize=options.get("normalize", True))
        inputs = (q, spoiled(k, mask, 2), spoiled(v, mask, 2), state)
        calls.append(attention(with_state, inputs, key_padding_mask=mask, **options))

    q, k, v = inputs = tokens((3, 2, 6, 4), "cpu", heads=(4, 1))
    reset = torch.zeros(3, 2, 6).index_fill(2, torch.tensor(3), -math.inf)
    half = [torch.ones(1, 1, 2048, 64, dtype=F16)] * 3  # whose denominator float16 cannot hold
    calls += [
        attention(plain, (q[:, :, :5], k, v), key_padding_mask=mask, eps=0.0),
        attention(plain, inputs, normalize=False, feature_map="identity"),
        attention(with_state, inputs, feature_map="relu", eps=0.5, scale=0.25, log_decay=reset),
        attention(plain, inputs, is_causal=True, normalize=False, scale=0.0),
        attention(plain, (torch.full_like(q, -20), k, v), is_causal=True, eps=0.0),
        attention(plain, inputs, is_causal=True, feature_map=torch.sigmoid),
        attention(with_state, half),
    ]
    check_calls(calls)


def test_the_convolution():
    def masked(x, weight, bias, state, mask):
        return linattn.causal_conv1d_with_state(x, weight, bias, state, key_padding_mask=mask)

    x, mask = torch.randn(3, 6, 5), padding(3, 6)
    weight, bias, state = torch.randn(5, 8), torch.randn(5), torch.randn(3, 5, 7)
    calls = [
        (masked, (spoiled(x, mask), weight, bias, state, mask)),
        (lambda x, w, mask: masked(x, w, None, None, mask), (x, weight[:, :3], mask)),
        (lambda x, w, mask: masked(x, w, None, None, mask), (x, weight[:, :1], mask)),
        (linattn.causal_conv1d_with_state, (x.half(), weight, bias, state)),
        (partial(linattn.causal_conv1d, activation="silu"), (x, weight)),
    ]
    check_calls(calls, optimize=False)


def test_the_convolution_for_onnx_runtime():
    x, weight, bias = torch.randn(3, 2, 16), torch.randn(16, 4), torch.randn(16)
    with_state = partial(linattn.causal_conv1d_with_state, activation="silu")
    calls = [
        (with_state, (x.half(), weight, bias, torch.randn(3, 16, 3))),
        (linattn.causal_conv1d_with_state, (x, weight[:, :1])),
        (linattn.causal_conv1d_with_state, (x[..., :5], weight[:5], bias[:5])),
    ]
    check_calls(calls, runtime="onnxruntime")


def test_the_norm():
    norm, (x, gate), weight = linattn.gated_rms_norm, torch.randn(2, 3, 2, 8), torch.randn(8)
    calls = [
        (partial(norm, eps=0.5), (x, gate, weight)),
        (partial(norm, group_size=4, gate_first=True), (x.half(), gate, weight)),
        (lambda x, gate: norm(x, gate, None, activation="sigmoid"), (x[0, 0], gate[0, 0].half())),
        (lambda x, weight: norm(x, None, weight), (x, weight.half())),
    ]
    check_calls(calls)


def test_an_unknown_runtime_is_refused():
    with pytest.raises(ValueError, match="runtime must be None or 'onnxruntime', got 'ort'"):
        linattn.onnx.translations(runtime="ort")


def test_the_named_recurrences():
    def masked(function, *inputs, **options):
        return attention(function, inputs, key_padding_mask=mask, **options)

    def weighted(q, k, v, g, weight, own_weight, **mask):
        options = {"scale": None, "cu_seqlens": None, "weight": weight, "own_weight": own_weight}
        return attend(q, k, v, g, None, True, **options, **mask)

    mask = padding(3, 6)
    q, k, v, w = torch.randn(4, 3, 6, 2, 4)
    g, state = -w.abs(), {"initial_state": torch.randn(3, 2, 4, 4), "output_final_state": True}
    x, dt, z = (spoiled(y.flatten(2), mask) for y in (q, k, v))
    mamba = (x, dt, -torch.rand(8, 4), spoiled(v, mask), spoiled(w, mask))
    mamba2 = [spoiled(y, mask) for y in (q, k[..., 0], v[:, :, :1, :3], w[..., :3])]
    mamba2.insert(2, -torch.rand(2))
    one_head = [y[:, :, :1].clone() for y in (k, v, g)]
    raw = {"use_gate_in_kernel": True, "A_log": torch.randn(2), "dt_bias": torch.randn(2, 4)}
    raw |= {"lower_bound": -2, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    calls = [
        masked(models.retention, q, k, v, **state),
        masked(models.gla, q, k, v, g, **state),
        masked(
            models.gated_delta_rule,
            q,
            *one_head[:2],
            g=None,
            beta=None,
            use_qk_l2norm_in_kernel=True,
            output_final_state=True,
        ),
        masked(
            models.kda, *(spoiled(y, mask) for y in (q, k / 4, v, w, w[..., 0])), **raw, **state
        ),
        masked(weighted, *(spoiled(y, mask) for y in (q, one_head[0], v, *g.unbind(3)[:3]))),
        masked(
            models.gated_delta_product,
            spoiled(q, mask),
            *(y.repeat(1, 2, 1, 1) for y in (k / 4, v)),
            g[..., 0],
            beta=None,
            num_householder=2,
            **state,
        ),
        masked(models.rwkv6, q, k, v, g, w[0, 0], **state),
        masked(models.rwkv6, q, *one_head, w[0, 0], scale=None, output_final_state=True),
        masked(models.gated_scan, x, -dt.abs(), torch.randn(3, 8), output_final_state=True),
        masked(models.selective_scan, *mamba, dt_limit=(0.1, 0.9)),
        masked(
            models.selective_scan,
            *mamba,
            D=torch.randn(8),
            z=z,
            dt_bias=torch.randn(8),
            dt_softplus=True,
            initial_states=torch.randn(3, 8, 4),
            return_final_states=True,
        ),
        masked(models.ssd, *mamba2, D=torch.randn(2), dt_limit=(0.1, 0.9)),
        masked(
            models.ssd,
            *mamba2,
            D=torch.randn(2, 4),
            z=spoiled(v, mask),
            dt_bias=torch.randn(2),
            dt_softplus=True,
            initial_states=torch.randn(3, 2, 4, 3),
            return_final_states=True,
        ),
    ]
    check_calls(calls)


def test_a_converted_transformer():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, 0.0, "gelu", batch_first=True)
    model = linattn.nn.convert(layer).eval()
    inputs = (torch.randn(3, 6, 16), padding(3, 6))
    call = Call(lambda x, mask: model(x, src_key_padding_mask=mask), model)
    assert_same(session(export(call, inputs))(inputs), call(inputs))


def test_a_float_mask_that_the_layer_refuses_gives_nan_in_its_row():
    layer = linattn.nn.MultiheadLinearAttention(8, 2, batch_first=True).eval()
    call = Call(lambda x, mask: layer(x, x, x, key_padding_mask=mask)[0], layer)
    x, mask = torch.randn(4, 6, 8), torch.zeros(4, 6)
    mask[:, 0], mask[:, 1] = -math.inf, -1e4
    run, expected = session(export(call, (x, mask))), call((x, mask))
    mask[1:, 2] = torch.tensor([-1000, 1, math.nan])
    (out,) = run(x, mask)
    assert_within(out[0], expected[0], BOUNDS[F32])
    assert out[1:].isnan().all()


@pytest.mark.parametrize("dtype", [F32, F16])
def test_a_dynamic_size_of_1_is_not_broadcast(dtype):
    call = Call(lambda x, g, mask: models.gated_scan(x, g, key_padding_mask=mask)[0])
    inputs = [torch.randn(3, 6, 4).to(dtype), -torch.rand(3, 6, 4), padding(3, 6)]
    run = session(export(call, inputs, dynamic_shapes=[[{0: "batch", 1: "tokens"}] * 3]))
    assert_same(run(inputs), call(inputs))
    for which, dim in product([1, 2], [0, 1]):
        short = [x.narrow(dim, 0, 1) if i == which else x for i, x in enumerate(inputs)]
        assert run(short)[0].isnan().all()


def test_a_check_that_fails_makes_the_next_operators_results_nan():
    def scan(x, g):
        refuse_if(g > 0, "g must not be positive")
        refuse_if(x.abs().max() > 9, "x must be small")
        return models.gated_scan(x, g, output_final_state=True)

    x, g = torch.randn(2, 3, 4), -torch.rand(2, 3, 4)
    run = session(export(Call(scan), [x, g]))
    assert_same(run(x, g), scan(x, g))
    assert all(y.isnan().all() for y in run(x, -g) + run(x + 20, g))


def refused_calls():
    x = torch.randn(1, 4, 4, 4)
    multihead = linattn.nn.MultiheadLinearAttention(4, 1).eval()
    causal = torch.ones(4, 4, dtype=torch.bool).triu(1)
    state = linattn.State.zeros(1, 4, 4, 4)
    return {
        "rwkv7": (lambda x: models.rwkv7(x, x, x, x, x, x)[0], [x]),
        "mlstm_gates": (lambda x, w: models.mlstm(x, x, x, w, w)[0], [x, x[..., 0].clone()]),
        "rwkv4": (lambda x, w: models.rwkv4(x, x, w, w)[0], [x[0], x[0, 0, 0].clone()]),
        "windowed_attention": (lambda x: linattn.windowed_attention(x, x, x, window=2), [x]),
        "cu_seqlens of causal_conv1d": (
            lambda x, offsets: linattn.causal_conv1d(x, x[0], cu_seqlens=offsets),
            [x[:, 0], torch.tensor([0, 2, 4])],
        ),
        "linear_attention in float64": (lambda x: linattn.linear_attention(x, x, x), [x.to(F64)]),
        "decode_step": (lambda x, state: linattn.decode_step(x, x, x, state), [x[:, :, :1], state]),
        "a check of an argument's values": (lambda x: refuse_if(x < 9, "small") or x + 1, [x]),
        "the check of attn_mask": (
            lambda x, mask: multihead.requires_grad_(False)(x, x, x, attn_mask=mask)[0],
            [x[0], causal],
        ),
    }


@pytest.mark.parametrize("what", refused_calls())
def test_what_the_standard_cannot_express_is_refused_by_name(what, tmp_path):
    function, inputs = refused_calls()[what]
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"ONNX cannot express {what}"):
        export(Call(function), inputs, f=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_dynamic_head_size_and_an_older_opset_are_refused():
    call = Call(lambda x: linattn.linear_attention(x, x, x))
    inputs = [torch.randn(1, 2, 3, 4, dtype=F32)]
    with pytest.raises(torch.onnx.OnnxExporterError, match="a dynamic dimension 3 of key"):
        export(call, inputs, dynamic_shapes=[[{3: "K"}]])
    with pytest.raises(torch.onnx.OnnxExporterError, match="with opset_version=27, got 20"):
        export(call, inputs, opset_version=20)


def test_steps_still_trace_outside_an_onnx_export():
    linattn.onnx.translations()
    x, weight, state = torch.randn(1, 1, 3), torch.randn(3, 2), torch.zeros(1, 3, 1)
    step = torch.compile(linattn.causal_conv1d_step, fullgraph=True, backend="aot_eager")
    step(x, weight, None, state)
    assert torch.equal(state, x.mT)


def test_opsets_26_and_27_need_no_conversion():
    """translations() has onnxscript convert a model to 27 as it would to 25."""
    for new in onnx.defs.get_all_schemas_with_history():
        if new.domain == "" and new.since_version in (26, 27) and onnx.defs.has(new.name, 25):
            old = onnx.defs.get_schema(new.name, 25)
            assert [x.name for x in new.inputs] == [x.name for x in old.inputs]
            assert set(old.attributes) <= set(new.attributes)
            assert not any(x.required for x in new.attributes.values())


@torch.no_grad()
def test_an_accelerated_model_with_a_mask_of_integers():
    (model, untouched), batch = make_pair("mamba2"), Batch.of("0011111", "1101100")
    call = Call(lambda ids, mask: model(ids, attention_mask=mask, use_cache=False).logits, model)
    run = session(export(call, (batch.ids, torch.ones_like(batch.ids))))
    assert_within(run(*batch)[0][batch.is_token], batch.alone(untouched), 2e-5)
    assert run(*Batch.of("1112222", "1111111"))[0].isnan().all()
