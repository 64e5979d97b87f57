"""Accelerated models against untouched ones, on small random configurations."""

import copy
import logging
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers
from contract import BF16, F16, F64, assert_within
from tiny_models import (
    CONFIGS,
    MAMBAS,
    RULES,
    Stream,
    comparable_batch,
    each_cached_kind,
    each_kind,
    each_rule,
    every_family,
    generated,
    generating_operators,
    in_pieces,
    make_model,
    make_pair,
    operators,
    our_calls,
    packed,
    tokens,
)
from torch.utils._pytree import tree_map
from transformers.models.rwkv.modeling_rwkv import RwkvBlock

from linattn.integrations.transformers import accelerate

FAMILIES = {name.removesuffix("_text") for name in CONFIGS}


def test_every_family_with_such_a_layer_is_tested():
    functions = (
        r"mamba2_chunk_scan|\w*chunk_\w*delta_\w+|mamba_selective_scan|rwkv_linear_attention"
    )
    classes = r"\w+(Rglru|LightningAttention)|xLSTMModel"
    recurrence = re.compile(rf"^(def ({functions})|class ({classes}))\(", re.M)
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    assert {file.parent.name for file in files if recurrence.search(file.read_text())} == FAMILIES


def test_the_docs_list_the_tested_families():
    page = (Path(__file__).parents[3] / "docs" / "transformers.md").read_text()
    table = re.search(r"^\| recurrence \| families \|\n(\|.*\n)+", page, re.M)[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(FAMILIES)


class Float32AsFloat64(torch.overrides.TorchFunctionMode):
    """The untouched layers cast to float32, where their gradient of A_log is off by up to 1e-4."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        args, kwargs = tree_map(lambda x: F64 if x is torch.float32 else x, (args, kwargs or {}))
        return (torch.Tensor.double if function is torch.Tensor.float else function)(
            *args, **kwargs
        )


@every_family
def test_logits_and_gradients_match(name):
    pair, batch = make_pair(name), comparable_batch(name)
    labels = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
    ours = pair[0].train()(**batch, labels=labels, use_cache=False)
    pair[1].double().set_experts_implementation("eager")  # the others lack float64
    with Float32AsFloat64():
        theirs = pair[1].train()(**batch, labels=labels, use_cache=False)
    assert_within(ours.logits, theirs.logits, 1e-5)
    (ours.loss + theirs.loss).backward()
    for (key, mine), other in zip(pair[0].named_parameters(), pair[1].parameters(), strict=True):
        assert (mine.grad is None) == (other.grad is None), key
        if other.grad is not None:
            assert_within(mine.grad, other.grad, 1e-4, key, norm=other.grad.norm() + 1e-4)


@every_family
def test_only_the_accelerated_model_runs_on_our_kernels(name):
    ours, theirs = make_pair(name)
    ids = tokens(1, 5)
    assert our_calls(lambda: generated(ours, 2, input_ids=ids)) == generating_operators(name)
    assert our_calls(lambda: theirs(ids)) == set()
    assert ours.state_dict().keys() == theirs.state_dict().keys()


@each_kind
def test_copies_are_accelerated(name):
    model, untouched = make_pair(name)
    batch, expected = packed(untouched, [[4, 3]], "position_ids")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), accelerate(model)):
        assert our_calls(lambda twin=twin: twin(batch["input_ids"])) == operators(name)[0]
        assert_within(twin(**batch).logits, expected, 1e-5)
    assert {len(module._forward_pre_hooks) for module in model.modules()} == {0, 1}


@each_kind
@torch.no_grad()
def test_compile(name):
    ours, theirs = make_pair(name)
    ids = tokens(1, 9)
    expected = theirs(ids).logits
    ours(ids)  # RWKV rescales its weights in the first call
    torch.compiler.reset()
    compiled, stream = torch.compile(ours, backend="eager", fullgraph=True), Stream(ours)
    logits = [stream(compiled, ids[:, :8])]
    assert our_calls(lambda: logits.append(stream(compiled, ids[:, 8:]))) >= operators(name)[1]
    assert_within(torch.cat(logits, 1), expected, 1e-5)


def test_a_compiled_untouched_model_does_not_share_our_graph():
    torch.compiler.reset()
    pair = make_pair("mamba2", num_hidden_layers=1)
    ours, theirs = (torch.compile(model, backend="eager") for model in pair)
    ids = tokens(1, 4)
    assert our_calls(lambda: ours(ids, use_cache=False)) == {
        "causal_conv1d",
        "ssd",
        "gated_rms_norm",
    }
    assert our_calls(lambda: theirs(ids, use_cache=False)) == set()


@every_family
@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
@torch.no_grad()
def test_half_precision_is_as_good_as_the_untouched_models(name, how):
    pair, ids = make_pair(name), tokens(1 if name == "rwkv" else 2, 40)
    exact = pair[1].to(BF16).float()(ids).logits
    pair[0].to(BF16).float()

    def logits(model):
        with torch.autocast("cpu", BF16, enabled=how == "autocast"):
            return in_pieces(model.to(BF16 if how == "bfloat16" else None), ids, [37, 1, 1, 1])

    ours, theirs = map(logits, pair)
    assert ours.dtype == theirs.dtype
    assert_within(ours, exact, 2 * (theirs - exact).norm() / exact.norm())


@torch.no_grad()
def test_qwen4_exp_under_autocast_is_as_near_to_float32_as_the_untouched_model():
    """Its top-k choices amplify any rounding, so the two are far from each other too."""
    choices = {"num_experts": 8, "indexer_budget": 8, "indexer_n_heads": 2}
    ours, theirs = make_pair("qwen4_exp_text", **choices)
    ids = tokens(2, 70)
    exact = theirs(ids).logits
    assert_within(ours(ids).logits, exact, 1e-5)
    outputs = []
    for model in (ours, theirs):
        layer = model.model.layers[0].linear_attn
        layer.register_forward_hook(lambda _layer, _inputs, out: outputs.append(out))
    theirs(ids)
    with torch.autocast("cpu", BF16):
        mine, other = ours(ids).logits, theirs(ids).logits
    errors = [(out - outputs[0]).norm() for out in outputs[1:]]
    assert errors[0] < 1.1 * errors[1]
    assert (mine - exact).norm() < 2 * (other - exact).norm()


@pytest.mark.parametrize("name", MAMBAS)
@pytest.mark.parametrize("how", ["float16", "autocast"])
@torch.no_grad()
def test_the_scan_does_not_overflow_before_the_norm(device, name, how):
    pytest.importorskip("transformers", "5.27")
    model = make_model(name)
    for mixer in (x for x in model.modules() if hasattr(x, "A_log")):
        mixer.A_log.fill_(-20)  # hardly any decay
        mixer.dt_bias.fill_(20)
        mixer.conv1d.bias.fill_(5)
    ids = torch.full((1, 100), 7)
    expected = model.half().float()(ids).logits
    model = accelerate(model.to(device, F16 if how == "float16" else None))
    with torch.autocast(device, F16, enabled=how == "autocast"):
        prefill = model(ids[:, :-1].to(device), use_cache=True)
        step = model(ids[:, -1:].to(device), use_cache=True, cache=prefill.cache)
    assert_within(prefill.logits, expected[:, :-1], 1e-2)
    assert_within(step.logits, expected[:, -1:], 1e-2)


@pytest.mark.parametrize("how", ["float16", "autocast"])
@torch.no_grad()
def test_lightning_attention_does_not_overflow_before_the_norm(how):
    model = make_model("minimax")
    for layer in model.model.layers[1:]:
        layer.self_attn.qkv_proj.weight.mul_(30)
    ids = torch.full((1, 100), 7)
    expected = model.half().float()(ids).logits
    model.to(F16 if how == "float16" else None)
    with torch.autocast("cpu", F16, enabled=how == "autocast"):
        assert not model(ids).logits.isfinite().all()
        assert_within(in_pieces(accelerate(model), ids, [99, 1]), expected, 1e-2)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mamba2", {"conv_kernel": 1}),
        ("mamba2", {"conv_kernel": 8, "use_conv_bias": False, "use_bias": True}),
        ("mamba2", {"conv_kernel": 9}),
        ("mamba2", {"hidden_act": "gelu"}),
        ("mamba2", {"dtype": F64}),
        ("mamba2", {"state_size": 256}),
        ("falcon_h1", {"mamba_rms_norm": False, "ssm_multipliers": [1.0, 2.0, 0.5, 3.0, 2.0]}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False, "linear_conv_kernel_dim": 2}),
        ("bailing_hybrid", {"kda_safe_gate": False}),
        ("mamba", {"conv_kernel": 2, "use_conv_bias": False, "state_size": 5, "expand": 3}),
        ("mamba", {"conv_kernel": 9, "hidden_act": "gelu"}),
        ("mamba", {"dtype": F64}),
        ("mamba", {"state_size": 256}),
        ("zamba", {"n_mamba_heads": 4, "hidden_mamba_act": "gelu", "mamba_conv_bias": False}),
        ("zamba", {"n_mamba_heads": 1, "mamba_d_conv": 2}),
        ("zamba", {"mamba_d_conv": 9, "mamba_d_state": 200}),
        ("recurrent_gemma", {"conv1d_width": 12}),
        ("rwkv", {"rescale_every": 1, "intermediate_size": 20}),
        ("rwkv", {"dtype": F64}),
        ("recurrent_gemma", {"conv1d_width": 2, "num_attention_heads": 4}),
        ("minimax", {"head_dim": 6, "hidden_act": "gelu", "sliding_window": 3}),
        ("xlstm", {"use_bias": True, "eps": 0.1, "norm_eps": 1e-6, "num_heads": 1}),
        ("xlstm", {"gate_soft_cap": 0.5, "output_logit_soft_cap": 0.7}),
        ("xlstm", {"max_inference_chunksize": 4, "dtype": F64}),
    ],
    ids=str,
)
def test_the_configurations_options_are_used(name, changes):
    batch = comparable_batch(name, length=9)
    ours, theirs = (generated(model, 4, **batch) for model in make_pair(name, **changes))
    assert_within(ours, theirs, 1e-5)


@each_kind
def test_arguments_that_the_untouched_layer_ignores_are_ignored(name):
    ignored = {"scale": 3.0, "head_first": True, "use_gate_in_kernel": True, "dilation": 1}
    ignored |= {"key_padding_mask": torch.ones(1, 6, dtype=torch.bool), "slots": torch.tensor([4])}
    ids = tokens(1, 6)
    for model in make_pair(name):
        assert torch.equal(model(ids, **ignored).logits, model(ids).logits)


@each_rule
def test_arguments_that_would_change_the_recurrence_are_refused(name):
    model, ids = make_pair(name)[0], tokens(1, 6)
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(ValueError, match="dilation must be 1, got 2"):
        model(ids, cache=cache, dilation=2)
    for argument in ("initial_states", "z", "dt_limit") if name in MAMBAS else ("initial_state",):
        with pytest.raises(TypeError, match=argument):
            model(ids, cache=cache, **{argument: torch.zeros(1)})
    assert cache.get_conv_state(0) is None


@each_kind
@pytest.mark.parametrize("order", ["loaded first", "accelerated first"])
def test_a_model_offloaded_to_disk(name, order, tmp_path):
    from accelerate import disk_offload

    untouched = make_model(name)
    layers = "blocks" if name in ("rwkv", "xlstm") else "layers"
    if order == "loaded first":
        untouched.save_pretrained(tmp_path)
        base = untouched.base_model_prefix
        places = {f"{base}.{child}": "cpu" for child, _ in untouched.base_model.named_children()}
        places |= {f"{base}.{layers}": "disk", "head" if name == "rwkv" else "lm_head": "cpu"}
        options = {"device_map": places, "offload_folder": tmp_path / "offload"}
        options["use_kernels"] = True
        model = accelerate(type(untouched).from_pretrained(tmp_path, **options))
    else:
        model = disk_offload(accelerate(copy.deepcopy(untouched)), tmp_path, torch.device("cpu"))
    assert all(x.is_meta for x in getattr(model.base_model, layers).parameters())
    batch = comparable_batch(name, length=9)
    assert_within(generated(model, 3, **batch), generated(untouched, 3, **batch), 1e-5)
    assert our_calls(lambda: generated(model, 2, **batch)) == generating_operators(name)
    batch, expected = packed(untouched, [[4, 3]], "seq_idx")
    assert_within(model(**batch).logits, expected, 1e-5)


def test_the_changed_layers_are_logged(caplog):
    with caplog.at_level(logging.INFO, "linattn"):
        accelerate(make_model("mamba2"))
        accelerate(make_model("qwen4_exp_text"))
    assert [x.message for x in caplog.records if x.name.startswith("linattn")] == [
        "accelerated Mamba2ForCausalLM: backbone.layers.0.mixer, backbone.layers.1.mixer",
        "accelerated Qwen4ExpForCausalLM: model.layers.0.linear_attn",
        "the convolution model.layers.0.ple.conv1d is dilated, and is left alone",
    ]


@each_cached_kind
def test_only_the_untouched_model_warns_of_a_slow_path(name, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.Logger, "warning_once", lambda _, text: warnings.append(text))
    for model, warns in zip(make_pair(name), (False, True), strict=True):
        generated(model, 2, input_ids=tokens(1, 4))
        model.train()(tokens(1, 4), use_cache=False)
        assert any("slower" in text for text in warnings) == warns


@each_kind
def test_a_loaded_model_stays_accelerated_whenever_transformers_sets_its_kernels(
    name, tmp_path, caplog
):
    make_model(name).save_pretrained(tmp_path)
    ours, theirs = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    assert ours.use_kernels
    accelerate(ours)
    if name in RULES:  # the others have modules that no slot reaches
        pairs = list(zip(ours.base_model.modules(), theirs.base_model.modules(), strict=True))[1:]
        changed = {type(x).__name__ for x, other in pairs if type(x) is not type(other)}
        assert all(
            name.endswith(("RMSNorm", "RMSNormGated", "Mixer", "DeltaNet")) for name in changed
        )
    batch, expected = packed(theirs, [[4, 3]], "seq_idx")
    for change in ("train", "eval", "reset_kernels"):
        for model in (ours, theirs):
            getattr(model, change)()
        assert_within(ours(**batch).logits, expected, 1e-5)
        assert our_calls(lambda: ours(batch["input_ids"], use_cache=True)) == operators(name)[0]
        assert our_calls(lambda: theirs(batch["input_ids"])) == set()
    assert "`linattn`" not in caplog.text


def test_a_model_with_nothing_to_replace_is_refused():
    gpt2 = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=10)
    with pytest.raises(ValueError, match=r"no Mamba-2 or gated-delta layer .* in GPT2Model"):
        accelerate(transformers.GPT2Model(gpt2))


def test_an_accelerated_model_is_saved_as_the_untouched_one(tmp_path):
    ours, theirs = make_pair("mamba")
    for model, folder in ((ours, "ours"), (theirs, "theirs")):
        model.save_pretrained(tmp_path / folder)
    saved = [{x.name: x.read_bytes() for x in folder.iterdir()} for folder in tmp_path.iterdir()]
    assert saved[0] == saved[1]


class CustomBlock(RwkvBlock):
    def forward(self, hidden, **options):
        return super().forward(2 * hidden, **options)


def test_a_refused_model_is_left_as_it_was():
    too_wide = torch.nn.ModuleList([make_model("mamba2"), make_model("mamba2", state_size=1025)])
    hooked = make_model("mamba2")
    hooked.backbone.layers[-1].mixer.forward = torch.zeros_like
    hooked_head, hooked_part, custom = make_model("mamba"), make_model("rwkv"), make_model("rwkv")
    hooked_head.forward = hooked_part.rwkv.blocks[-1].feed_forward.forward = torch.zeros_like
    custom.rwkv.blocks[-1].__class__ = CustomBlock
    dilated = make_model("recurrent_gemma")
    dilated.model.layers[0].temporal_block.conv_1d.dilation = (2,)
    for model, message in [
        (too_wide, "ssm_state_size must be at most 1024"),
        (hooked, "a hook"),
        (hooked_head, "has replaced MambaForCausalLM's forward"),
        (hooked_part, "has replaced RwkvFeedForward's forward"),
        (custom, "CustomBlock overrides the forward"),
        (dilated, "convolution is dilated"),
        (make_model("minimax", head_dim=1026), "head_dim must be at most 1024"),
        (make_model("xlstm", num_heads=1, v_dim_factor=34.0), "head size must be at most 1024"),
    ]:
        with pytest.raises(ValueError, match=message):
            accelerate(model)
        assert b"linattn" not in pickle.dumps(model)
