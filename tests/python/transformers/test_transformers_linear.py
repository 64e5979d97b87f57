"""The linear layers that `accelerate` has sped up behave as plain ones."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import peft
import pytest
import torch
from accelerate import disk_offload
from accelerate.hooks import remove_hook_from_submodules
from contract import assert_within
from fast_products import FEW, MANY, ON_MANY, STREAMED, fast_products
from fast_products import small_layers_gain as small_layers_gain
from tiny_models import in_pieces, make_model, make_pair, tokens
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import parametrizations, parametrize, prune

from linattn.integrations.transformers import accelerate

pytestmark = pytest.mark.usefixtures("small_layers_gain")
each_order = pytest.mark.parametrize("accelerated_first", [False, True])


def head():
    return accelerate(make_model("mamba2", tie_word_embeddings=False)).lm_head


def assert_fast_on_its_own_weights(layer):
    x = torch.randn(FEW, layer.in_features)
    assert fast_products(lambda: layer(x)) == {STREAMED}
    assert_within(layer(input=x), x @ layer.weight.T, 1e-6)


@torch.no_grad()
def assert_same_logits(model, untouched):
    ids = tokens(1, FEW)
    assert STREAMED in fast_products(lambda: model(ids))
    assert_within(model(ids).logits, untouched(ids).logits, 1e-5)


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_5_text"])
def test_logits_and_gradients(name):
    (model, untouched), ids = make_pair(name, tie_word_embeddings=True), tokens(1, MANY + 2)
    with torch.no_grad():
        assert fast_products(lambda: in_pieces(model, ids, [MANY, 1, 1])) == {STREAMED, *ON_MANY}
        assert_within(in_pieces(model, ids, [MANY, 1, 1]), untouched(ids).logits, 1e-5)
    for x in (model, untouched):
        x(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), untouched.parameters(), strict=True):
        assert_within(ours.grad, theirs.grad, 1e-3)


def test_they_can_be_left_alone():
    model = accelerate(make_model("mamba2"), linear=False)
    assert fast_products(lambda: model(tokens(1, FEW))) == set()


def test_they_keep_their_class_signature_and_weights(tmp_path):
    model = make_model("mamba2", tie_word_embeddings=True)
    before = {name: x.data_ptr() for name, x in model.state_dict().items()}
    accelerate(accelerate(model))
    assert {name: x.data_ptr() for name, x in model.state_dict().items()} == before
    assert type(model.lm_head) is nn.Linear
    assert list(inspect.signature(model.lm_head.forward).parameters) == ["input"]
    model.save_pretrained(tmp_path)
    assert_same_logits(model, type(model).from_pretrained(tmp_path))


CHANGES = {
    "in place": lambda layer: layer.weight.data.mul_(2),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(7, 32))),
    "parametrized": parametrizations.weight_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_weight_takes_effect(name):
    assert_fast_on_its_own_weights(layer := head())
    CHANGES[name](layer)
    assert_fast_on_its_own_weights(layer)


def parametrized_copy(layer):
    layer = copy.deepcopy(parametrizations.weight_norm(layer))
    return parametrize.remove_parametrizations(layer, "weight")


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), parametrized_copy],
)
def test_a_copy_uses_its_own_weights(duplicate):
    layer = duplicate(head())
    layer._parameters = {"weight": nn.Parameter(torch.randn(7, 32)), "bias": None}
    assert_fast_on_its_own_weights(layer)


def test_a_replica_of_data_parallel_uses_its_own_weights():
    layer, x = head(), torch.randn(FEW, 32)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.randn(7, 32), None
    assert_within(replica(x), x @ replica.weight.T, 1e-6)


def test_a_deleted_layer_is_freed_at_once():
    layer = copy.deepcopy(head())
    weight = weakref.ref(layer.weight)
    gc.disable()
    try:
        del layer
        assert weight() is None
    finally:
        gc.enable()


def test_hooks_and_other_forwards_take_effect():
    class Negated(nn.Linear):
        def forward(self, input):
            return -super().forward(input)

    layer, x = head(), torch.randn(FEW, 32)
    expected = layer(x)
    with layer.register_forward_hook(lambda _, __, out: 2 * out):
        assert torch.equal(layer(x), 2 * expected)
    layer.__class__ = Negated
    assert_within(layer(x), -expected, 1e-6)
    model = make_model("mamba2")
    model.lm_head.forward = torch.neg
    assert accelerate(model).lm_head.forward is torch.neg


@each_order
def test_lora_and_its_merging(accelerated_first):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["in_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    untouched = make_model("mamba2")
    model = copy.deepcopy(untouched)
    model = adapted(accelerate(model)) if accelerated_first else accelerate(adapted(model))
    assert_same_logits(model, untouched := adapted(untouched))
    assert_same_logits(model.merge_and_unload(), untouched)


@each_order
def test_offloading(accelerated_first, tmp_path):
    untouched = make_model("mamba2", tie_word_embeddings=False)
    model = copy.deepcopy(untouched)
    disk_offload(accelerate(model) if accelerated_first else model, tmp_path, "cpu")
    assert_same_logits(model if accelerated_first else accelerate(model), untouched)
    remove_hook_from_submodules(model)
    assert_same_logits(model, untouched)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantisation_finds_them():
    layer = torch.ao.quantization.quantize_dynamic(nn.Sequential(head()), {nn.Linear})[0]
    assert isinstance(layer, torch.ao.nn.quantized.dynamic.Linear)


def stored(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


CAPTURES = {
    "compile": lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "trace": lambda model, x: stored(torch.jit.trace(model, x)),
    "script": lambda model, _: stored(torch.jit.script(model)),
    "fx": lambda model, _: torch.fx.symbolic_trace(model[0]),
}


@pytest.mark.parametrize("name", CAPTURES)
@torch.no_grad()
def test_a_graph_holds_torchs_own_product(name):
    model, x = nn.Sequential(head()), torch.randn(FEW, 32)
    captured = CAPTURES[name](model, x)
    assert_within(captured(x), model(x), 1e-6)
    assert fast_products(lambda: captured(x)) == set()


def test_another_device():
    assert head().to("meta")(torch.empty(FEW, 32, device="meta")).shape == (FEW, 50)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    pair, ids = make_pair("mamba2"), tokens(1, MANY)
    for x in pair:
        x.gradient_checkpointing_enable({"use_reentrant": reentrant})
        x.train()(ids, labels=ids).loss.backward()
    for ours, theirs in zip(*(x.parameters() for x in pair), strict=True):
        assert_within(ours.grad, theirs.grad, 1e-3)


@torch.no_grad()
def test_a_compiled_model():
    (model, untouched), ids = make_pair("mamba2", num_hidden_layers=1), tokens(1, FEW)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_within(compiled(ids, use_cache=False).logits, untouched(ids).logits, 1e-5)


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_tensor_parallelism(style, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer, x = head(), torch.randn(FEW, 32)
    expected = layer(x)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallelize_module(layer, init_device_mesh("cpu", (1,)), style())
        assert_within(layer(x), expected, 1e-6)
    finally:
        dist.destroy_process_group()
