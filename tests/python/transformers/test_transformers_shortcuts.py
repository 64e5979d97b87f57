"""The shortcuts that accelerated modules take in eager inference give the untouched results."""

import pytest
import torch
from contract import assert_within
from tiny_models import CONFIGS, make_model, make_pair, our_calls, tokens

from linattn.integrations.transformers import _version, accelerate
from linattn.integrations.transformers._accelerate import subclasses
from linattn.integrations.transformers._accelerate.families import TABLE


def randomised(model):
    """Constant weights and a tiny eps would hide a mistake."""
    for x in model.parameters():
        if x.min() == x.max():
            x.data += 0.3 * torch.randn_like(x)
    for module in model.modules():
        for name in {"eps", "variance_epsilon"} & vars(module).keys():
            setattr(module, name, 1e-3)
    return model


def operators_in(module, run):
    """Those that the module calls, outside its linear layers, and that are more than a view."""
    spans = []

    def enter(*_):
        spans.append(torch.profiler.record_function("the module"))
        spans[-1].__enter__()

    def leave(*_):
        spans[-1].__exit__(None, None, None)

    hooks = module.register_forward_pre_hook(enter), module.register_forward_hook(leave)
    with hooks[0], hooks[1], torch.profiler.profile(acc_events=True) as profile:
        run()
    (span,) = (x for x in profile.events() if x.name == "the module")
    names = [x.name.partition("::")[2] for x in span.cpu_children]
    views = {"linear", "view", "reshape", "flatten", "squeeze", "split_with_sizes"}
    return [name for name in names if name not in views]


@torch.no_grad()
def test_each_shortcut_is_tested_and_equals_the_untouched_forward():
    met = set()
    for name in CONFIGS:
        model, ids = randomised(make_model(name)), tokens(2, 6)
        found = {type(x).__name__ for x in model.modules()} & TABLE.shortcuts.keys()
        if found <= met:
            continue
        met |= found
        expected = model(ids, use_cache=False).logits
        accelerate(model)
        if name == "recurrent_gemma":  # which returns no cache
            assert_within(model(ids, use_cache=False).logits, expected, 1e-5, name)
            continue
        cache = model(ids[:, :2], use_cache=True).cache
        steps = [model(x, cache=cache).logits for x in ids[:, 2:].split([1, 2, 1], 1)]
        assert_within(torch.cat(steps, 1), expected[:, 2:], 1e-5, name)
    assert met == TABLE.shortcuts.keys()


@pytest.mark.parametrize(
    ("name", "layer", "recurrence"),
    [
        ("mamba2", "backbone.layers.0.mixer", "ssd_step"),
        ("qwen3_5_text", "model.layers.0.linear_attn", "gated_attention_step"),
    ],
)
@torch.no_grad()
def test_a_step_is_three_kernels_between_the_projections(name, layer, recurrence):
    model = accelerate(make_model(name))
    cache = model(tokens(1, 3), use_cache=True).cache
    called = operators_in(model.get_submodule(layer), lambda: model(tokens(1, 1), cache=cache))
    counts_the_token = "add_"
    assert called == ["causal_conv1d_step", counts_the_token, recurrence, "gated_rms_norm"]


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_text"])
@torch.no_grad()
def test_a_plain_norm_has_the_untouched_dtype(name):
    pair = [
        [x for x in m.modules() if type(x).__name__.endswith("RMSNorm")][-1]
        for m in make_pair(name)
    ]
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64
    x = torch.randn(3, len(pair[0].weight))
    assert our_calls(lambda: pair[0](x)) == {"gated_rms_norm"}
    for of_weight in dtypes:
        for of_x in dtypes:
            ours, theirs = (norm.to(of_weight)(x.to(of_x)) for norm in pair)
            assert ours.dtype == theirs.dtype
            assert_within(ours, theirs, 2 * max(torch.finfo(of_x).eps, 1e-6))


@pytest.mark.parametrize("change", ["patched before", "patched after", "newer"])
@torch.no_grad()
def test_other_code_than_the_tested_gets_no_shortcut(change, monkeypatch):
    model, x = make_model("mamba2"), torch.randn(1, 32)
    kind = type(model.backbone.norm_f)
    monkeypatch.setattr(subclasses, "_subclass", subclasses._subclass.__wrapped__)
    if change == "newer":
        monkeypatch.setattr(_version, "_NEWEST_TESTED", (5, 0))
    if change == "patched after":
        accelerate(model)
    if change != "newer":
        monkeypatch.setattr(kind, "forward", lambda _, x: -x)
    if change != "patched after":
        accelerate(model)
    assert our_calls(lambda: model.backbone.norm_f(x)) == set()
    assert torch.equal(model.backbone.norm_f(x), kind.forward(model.backbone.norm_f, x))
