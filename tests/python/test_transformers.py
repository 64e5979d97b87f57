"""Accelerated models against untouched ones, on small random configurations."""

import copy
import pickle

import pytest
import torch
import transformers
from contract import BF16, assert_within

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


@pytest.fixture(params=CONFIGS)
def pair(request):
    config = transformers.AutoConfig.for_model(request.param, **CONFIGS[request.param])
    untouched = transformers.AutoModelForCausalLM.from_config(config)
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
        assert_within(parameter.grad, expected[name].grad, 1e-3, name)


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
    assert all(p.grad.any() for name, p in model.named_parameters() if name.endswith("A_log"))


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
