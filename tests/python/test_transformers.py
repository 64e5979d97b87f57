"""Accelerated models against untouched ones, on small random configurations."""

import copy
import pickle

import pytest
import torch
import transformers
from contract import BF16, F16, assert_within

from linattn.integrations.transformers import accelerate

COMMON = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
QWEN = COMMON | {
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "mamba2": COMMON | {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2},
    "qwen3_next": QWEN | EXPERTS,
    "qwen3_5_text": QWEN,
}


ATTENTION = COMMON | {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
MAMBA = ATTENTION | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}
RELATIVES = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "mamba_rms_norm": True},
    "granitemoehybrid": MAMBA
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 32,
    },
    "nemotron_h": ATTENTION
    | {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "head_dim": 16,
    },
    "zamba2": ATTENTION
    | {
        "layers_block_type": ["mamba", "hybrid"],
        "n_mamba_heads": 4,
        "mamba_d_state": 8,
        "num_key_value_heads": 2,
    },
    "qwen3_5_moe_text": QWEN | EXPERTS | {"shared_expert_intermediate_size": 16},
    "olmo_hybrid": QWEN | {"linear_num_key_heads": 4, "pad_token_id": 0, "eos_token_id": 1},
}
MAMBAS = ["mamba2", "bamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "zamba2"]
every_family = pytest.mark.parametrize("name", CONFIGS | RELATIVES)


def make_model(name, **changes):
    config = transformers.AutoConfig.for_model(name, **(CONFIGS | RELATIVES)[name] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.fixture(params=CONFIGS)
def name(request):
    return request.param


@pytest.fixture
def pair(name):
    untouched = make_model(name)
    return accelerate(copy.deepcopy(untouched)), untouched


def left_padded():
    ids = torch.randint(3, 50, (2, 70))
    mask = torch.ones_like(ids)
    mask[0, :23] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def our_calls(run):
    with torch.profiler.profile(acc_events=True) as profile:
        run()
    return sum(event.name.startswith("linattn::linear_attention") for event in profile.events())


def test_logits_and_gradients_match(pair):
    batch = left_padded()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    ours, theirs = (model.train()(**batch, labels=labels, use_cache=False) for model in pair)
    assert_within(ours.logits, theirs.logits, 1e-5)
    (ours.loss + theirs.loss).backward()
    expected = dict(pair[1].named_parameters())
    for name, parameter in pair[0].named_parameters():
        assert_within(parameter.grad, expected[name].grad, 1e-4, name)


@every_family
def test_greedy_generation_matches(pair):
    batch = left_padded()
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (model.eval().generate(**batch, **options) for model in pair)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_within(torch.stack(ours.logits), torch.stack(theirs.logits), 1e-5)


def test_only_the_accelerated_model_runs_on_our_kernels(pair):
    ids = torch.randint(3, 50, (1, 5))

    def calls(model, tokens):
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
        return our_calls(lambda: model.eval().generate(ids, **options))

    prefill = calls(pair[0], 1)
    assert prefill > 0
    assert calls(pair[0], 3) == 3 * prefill
    assert calls(pair[1], 3) == 0
    for twin in (copy.deepcopy(pair[0]), pickle.loads(pickle.dumps(pair[0])), accelerate(pair[0])):
        assert calls(twin, 1) == prefill
    assert pair[0].state_dict().keys() == pair[1].state_dict().keys()


@pytest.mark.parametrize("more", [1, 5])
def test_gradients_after_a_filled_cache(pair, more):
    ids, model = torch.randint(3, 50, (2, 9 + more)), pair[0].eval()
    name = "cache_params" if model.config.model_type == "mamba2" else "past_key_values"
    with torch.no_grad():
        cache = model(ids[:, :9], use_cache=True)[name]
    logits = model(ids[:, 9:], use_cache=True, **{name: cache}).logits
    assert_within(logits, pair[1].eval()(ids).logits[:, 9:], 1e-5)
    logits.square().sum().backward()
    assert {bool(p.grad.any()) for name, p in model.named_parameters() if "A_log" in name} == {True}


def test_compile(pair):
    ids = torch.randint(3, 50, (1, 9))
    compiled = torch.compile(pair[0].eval(), backend="eager")
    assert_within(compiled(ids, use_cache=False).logits, pair[1].eval()(ids).logits, 1e-5)
    assert our_calls(lambda: compiled(ids, use_cache=False)) > 0


def test_half_precision(pair):
    batch = left_padded()
    exact = pair[1].to(BF16).float()(**batch).logits
    theirs = pair[1].to(BF16)(**batch).logits
    noise = (theirs - exact).norm() / exact.norm()
    assert_within(pair[0].to(BF16)(**batch).logits, exact, 2 * noise)


def test_a_model_with_nothing_to_replace_is_refused():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=10)
    with pytest.raises(ValueError, match=r"no Mamba-2 or gated-delta layer .* in GPT2Model"):
        accelerate(transformers.GPT2Model(config))


def test_a_refused_model_is_left_as_it_was():
    too_wide = torch.nn.ModuleList([make_model("mamba2"), make_model("mamba2", state_size=1025)])
    hooked = make_model("mamba2")
    last = hooked.backbone.layers[-1].mixer
    last.forward = last.forward
    for model, message in [(too_wide, "ssm_state_size must be at most 1024"), (hooked, "a hook")]:
        before = [(type(x), len(x._forward_pre_hooks)) for x in model.modules()]
        with pytest.raises(ValueError, match=message):
            accelerate(model)
        assert [(type(x), len(x._forward_pre_hooks)) for x in model.modules()] == before


def packed(*lengths, marks):
    collate = transformers.DataCollatorWithFlattening(
        return_position_ids="position_ids" in marks,
        return_seq_idx="seq_idx" in marks,
        return_flash_attn_kwargs="cu_seq_lens_q" in marks,
    )
    return collate([{"input_ids": torch.randint(3, 50, (n,)).tolist()} for n in lengths])


@every_family
def test_packed_documents_are_refused(pair):
    for mark in ("position_ids", "seq_idx", "cu_seq_lens_q"):
        for lengths in ((7, 5), (1, 5), (5, 1)):
            for training in (True, False):
                with pytest.raises(ValueError, match=f"packed documents apart, but {mark}"):
                    pair[0].train(training)(**packed(*lengths, marks=[mark]))


def test_one_document_with_every_mark_is_not_refused():
    model = accelerate(make_model("qwen3_5_text")).eval()
    batch = packed(9, marks=["position_ids", "seq_idx", "cu_seq_lens_q"])
    assert torch.equal(model(**batch).logits, model(batch["input_ids"]).logits)


def test_restarting_positions_are_refused_on_every_way_in():
    model = accelerate(accelerate(make_model("qwen3_5_text"))).eval()
    assert len(model.model._forward_pre_hooks) == 1
    batch = packed(7, 5, marks=["position_ids"])
    ids, positions = batch["input_ids"], batch["position_ids"]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(ids, position_ids=torch.arange(12)[None], use_cache=False)
    for call in (
        lambda: model.model(ids, None, positions),
        lambda: model(ids, position_ids=positions.expand(4, 1, -1)),
        lambda: model(ids, position_ids=positions, attention_mask=positions != 6),
        lambda: pickle.loads(pickle.dumps(model))(ids, position_ids=positions),
        lambda: compiled(ids, position_ids=positions, use_cache=False),
    ):
        with pytest.raises((ValueError, RuntimeError), match="position_ids restart within a row"):
            call()


@every_family
def test_one_document_and_padding_are_not_taken_for_packing(pair):
    alone = packed(9, marks=["position_ids", "cu_seq_lens_q"])
    expected = pair[1].eval()(alone["input_ids"]).logits
    assert_within(pair[0].eval()(**alone).logits, expected, 1e-5)
    mask = torch.tensor([[0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    batch = {"input_ids": torch.randint(3, 50, (2, 6)), "attention_mask": mask}
    batch["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    assert_within(*(model(**batch).logits for model in pair), 1e-5)


@pytest.mark.parametrize("name", ["qwen3_5_text", "bamba", "falcon_h1"])
def test_padded_generation_with_a_static_cache(pair):
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    batch = left_padded()
    assert torch.equal(*(x.eval().generate(**batch, **options, pad_token_id=0) for x in pair))


@pytest.mark.parametrize("name", MAMBAS)
@pytest.mark.parametrize("how", ["float16", "autocast"])
@torch.no_grad()
def test_the_scan_does_not_overflow_before_the_norm(device, name, how):
    pytest.importorskip("transformers", "5.27")
    model = make_model(name).eval()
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
