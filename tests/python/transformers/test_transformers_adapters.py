"""An adapter, a hook or a replacement on a submodule of an accelerated layer takes effect."""

import copy

import peft
import pytest
import torch
from accelerate import disk_offload
from contract import assert_within
from tiny_models import (
    CACHED,
    in_pieces,
    left_padded,
    make_model,
    make_pair,
    operators,
    our_calls,
    packed,
    tokens,
)
from torch import nn
from torch.nn.utils import parametrize, prune

from linattn.integrations.transformers import accelerate

each_order = pytest.mark.parametrize("order", ["adapted first", "accelerated first"])
ROWS = [[3, 1, 4], [6, 2]]


def convolution_name(name):
    return "conv_1d" if name == "recurrent_gemma" else "conv1d"


def children(model, child):
    """The modules of this name, each after its parent."""
    return [(x, getattr(x, child)) for x in model.modules() if child in dict(x.named_children())]


def adapted(untouched, order, **options):
    """An accelerated copy with an adapter whose weights are all random."""
    model, config = copy.deepcopy(untouched), peft.LoraConfig(task_type="CAUSAL_LM", **options)
    if order == "accelerated first":
        model = peft.get_peft_model(accelerate(model), config)
    else:
        model = accelerate(peft.get_peft_model(model, config))
    for x in model.parameters():
        if x.requires_grad:
            x.data += 0.05 * torch.randn_like(x)
    return model.eval()


def check_every_kind_of_call(ours, expected_model):
    """Checks packed, padded and cached calls. Returns the packed logits, and the expected ones."""
    with torch.no_grad():
        batch, ids = left_padded(length=7), tokens(2, 7)
        rows = [expected_model(x[x != 0][None], use_cache=False) for x in batch["input_ids"]]
        padded = ours(**batch, use_cache=False).logits[batch["attention_mask"] == 1]
        assert_within(padded, torch.cat([x.logits[0] for x in rows]), 1e-5)
        expected = expected_model(ids, use_cache=False).logits
        assert_within(in_pieces(ours, ids, [2, 1, 3, 1]), expected, 1e-5)
    batch, expected = packed(expected_model, ROWS, "position_ids")
    logits = ours(**batch, use_cache=False).logits
    assert_within(logits, expected, 1e-5)
    return logits, expected


@pytest.mark.parametrize("name", [*CACHED, "recurrent_gemma"])
@each_order
def test_a_convolution_that_peft_saves_is_trained_on_our_kernel(name, order):
    theirs, child = make_model(name), convolution_name(name)
    target = "q_proj" if name in ("qwen3_5_text", "kimi_linear", "recurrent_gemma") else "in_proj"
    ours = adapted(theirs, order, target_modules=[target], modules_to_save=[child])
    theirs.load_state_dict(copy.deepcopy(ours).merge_and_unload().state_dict())
    sum(x.square().sum() for x in check_every_kind_of_call(ours, theirs)).backward()
    for (_, mine), (_, other) in zip(children(ours, child), children(theirs, child), strict=True):
        assert_within(mine.modules_to_save["default"].weight.grad, other.weight.grad, 1e-4)
    assert our_calls(lambda: ours(tokens(1, 3), use_cache=True)) == operators(name)[0]


@torch.no_grad()
def test_a_convolution_that_peft_saves_is_offloaded(tmp_path):
    options = {"target_modules": ["in_proj"], "modules_to_save": ["conv1d"]}
    model, ids = adapted(make_model("mamba2"), "accelerated first", **options), tokens(2, 5)
    expected = model(ids).logits
    disk_offload(model, tmp_path, torch.device("cpu"))
    assert_within(in_pieces(model, ids, [4, 1]), expected, 1e-5)


@pytest.mark.parametrize("name", ["mamba", "falcon_mamba", "jamba"])
@each_order
def test_lora_on_mambas_projections_is_used(name, order):
    """Untouched, the layer reads dt_proj's weight and never calls it."""
    theirs = make_model(name)
    ours = adapted(theirs, order, target_modules=["in_proj", "x_proj", "dt_proj"])
    theirs.load_state_dict(copy.deepcopy(ours).merge_and_unload().state_dict())
    sum(x.square().sum() for x in check_every_kind_of_call(ours, theirs)).backward()
    pairs = zip(children(ours, "dt_proj"), children(theirs, "dt_proj"), strict=True)
    for (_, mine), (_, other) in pairs:
        down, up = mine.lora_A["default"].weight, mine.lora_B["default"].weight
        assert_within(up.grad, other.weight.grad @ down.T, 1e-4)


@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
@each_order
def test_lora_on_the_convolution_is_used(order):
    """The untouched RecurrentGemma calls its convolution, so it gives the expected result."""
    theirs, options = make_model("recurrent_gemma"), {"target_modules": ["conv_1d"], "r": 32}
    ours = adapted(theirs, order, **options)
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(**options)).eval()
    theirs.load_state_dict(ours.state_dict())
    sum(x.square().sum() for x in check_every_kind_of_call(ours, theirs)).backward()
    for (key, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        if mine.requires_grad:
            assert_within(mine.grad, other.grad, 1e-4, key)


class Double(nn.Module):
    def forward(self, x):
        return 2 * x


class DoublingConv(nn.Conv1d):
    def forward(self, x):
        return super().forward(2 * x)


def dense(conv):
    """A convolution over all channels, with twice the weights on its diagonal."""
    width = conv.kernel_size[0]
    other = nn.Conv1d(conv.in_channels, conv.out_channels, width, padding=width - 1)
    other.weight.data = 2 * torch.eye(conv.in_channels)[..., None] * conv.weight.data
    other.bias = conv.bias
    return other


def pruned(conv):
    prune.identity(conv, "weight")
    conv.weight_orig.data = 2 * conv.weight_orig.data  # only a call makes the weight from it


# Each doubles the weight's effect, in place or by returning another module.
DOUBLINGS = {
    "hook": lambda x: x.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "parametrization": lambda x: parametrize.register_parametrization(x, "weight", Double()),
    "pruning": pruned,
    "subclass": lambda x: setattr(x, "__class__", DoublingConv),
    "forward": lambda x: setattr(x, "forward", lambda y: nn.Conv1d.forward(x, 2 * y)),
    "wrapper": lambda x: nn.Sequential(Double(), x),
    "dense": dense,
}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *(("mamba2", how) for how in DOUBLINGS),
        *((name, "hook") for name in ("qwen3_5_text", "kimi_linear", "mamba", "recurrent_gemma")),
        ("zamba", "wrapper"),
    ],
)
@each_order
def test_a_changed_convolution_is_used(name, how, order):
    theirs, child = make_model(name), convolution_name(name)
    ours = copy.deepcopy(theirs)
    if order == "accelerated first":
        accelerate(ours)
    for parent, conv in children(ours, child):
        if isinstance(changed := DOUBLINGS[how](conv), nn.Module):
            setattr(parent, child, changed)
    if order == "adapted first":
        accelerate(ours)
    for _, conv in children(theirs, child):
        conv.weight.data *= 2
    check_every_kind_of_call(ours, theirs)


def test_a_hook_on_rwkvs_time_shift_is_used():
    pair = make_pair("rwkv")
    for model in pair:
        for _, shift in children(model, "time_shift"):
            shift.register_forward_hook(lambda _module, _args, out: 2 * out)
    check_every_kind_of_call(*pair)


def test_a_backward_hook_on_the_convolution_runs():
    model, calls = make_pair("mamba2")[0], []
    for _, conv in children(model, "conv1d"):
        conv.register_full_backward_hook(lambda module, *_: calls.append(module))
    model(tokens(1, 4), use_cache=False).logits.sum().backward()
    assert calls == [conv for _, conv in reversed(children(model, "conv1d"))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: nn.Identity(), "must be or wrap an nn.Conv1d, got Identity"),
        (lambda x: nn.Sequential(x, x), "must have padding=3 .* Sequential made 13 tokens of 7"),
    ],
)
def test_a_replacement_that_is_no_such_convolution_is_refused(change, message):
    model = make_pair("mamba2")[0]
    for parent, conv in children(model, "conv1d"):
        parent.conv1d = change(conv)
    with pytest.raises(ValueError, match=message):
        model(tokens(1, 4))


@pytest.mark.parametrize(
    ("name", "child", "method"),
    [("rwkv", "attention", "extract_key_value"), ("recurrent_gemma", "rg_lru", "_rnn_scan")],
)
def test_a_method_that_we_would_not_call_cannot_be_overridden(name, child, method):
    model = make_model(name)
    part = children(model, child)[0][1]
    part.__class__ = type("Custom", (type(part),), {method: lambda *_: None})
    with pytest.raises(ValueError, match=f"Custom overrides {method}"):
        accelerate(model)
