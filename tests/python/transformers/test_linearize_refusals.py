"""What linearize and a linearized model refuse, by name and without changing anything."""

import copy

import pytest
import torch
import transformers
from test_linearize import SHARED, converted, small, softmax_model, tokens

from linattn.integrations.transformers import linearize

EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


def snapshot(model):
    hooks = [(x.training, len(x._forward_pre_hooks)) for x in model.modules()]
    configs = [id(getattr(x, "config", None)) for x in model.modules()]
    return list(model.state_dict()), hooks, configs, copy.deepcopy(vars(model.config))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gemma2", {}, "layer 0 gives its attention softcap"),
        ("gpt_oss", EXPERTS, "layer 0 gives its attention s_aux"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("mamba", {}, "type linear_attention"),
        ("bloom", {}, "AttentionInterface"),
        ("doge", {}, "a trial run"),  # it computes with its mask
    ],
)
def test_models(name, changes, cause):
    model = softmax_model(name, **changes).train()
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"cannot convert {type(model).__name__}, since .*{cause}"):
        linearize(model)
    assert snapshot(model) == before


def test_an_encoder_and_a_plain_module():
    with pytest.raises(ValueError, match=r"cannot convert BertModel.*is_causal"):
        linearize(transformers.BertModel(transformers.BertConfig(**SHARED)))
    with pytest.raises(TypeError, match="PreTrainedModel, got Linear"):
        linearize(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    "option",
    [
        {"window": 0},
        {"window": 8.0},
        {"sinks": -1},
        {"sinks": True},
        {"num_features": 1025},
        {"softmax_layers": [0, 2]},
        {"softmax_layers": 1},
    ],
    ids=str,
)
def test_options(option):
    model = softmax_model()
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must"):
        linearize(model, **option)
    assert snapshot(model) == before


def test_a_second_conversion():
    model = converted()
    before = snapshot(model)
    with pytest.raises(ValueError, match="already linearized"):
        small(model, window=9)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "is_causal"),
        ({"softcap": 30.0}, "softcap"),
        ({"attention_mask": torch.ones(2, 1, 4, 24, dtype=torch.bool)}, "attention_mask must be"),
        ({"attention_mask": torch.ones(2, 4)}, r"expected shape \[2, 24\]"),
        ({"position_ids": torch.tensor([[20, 21, 0, 1]])}, "the cache already holds tokens"),
    ],
)
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_calls(name, option, cause):
    model = converted(name, softmax_layers=[0])
    cache = model(tokens()).cache
    with pytest.raises(ValueError, match=cause):
        model(tokens(length=4), cache=cache, **option)
    assert [x.get_seq_length() for x in cache.layers] == [20, 20]


def test_caches():
    model, untouched, ids = converted(), softmax_model(), tokens(1)
    offloaded = transformers.DynamicCache()
    offloaded.offloading = True
    caches = {
        "be offloaded": offloaded,
        "that a softmax layer has cached": untouched(ids).cache,
        "after packed documents": model(ids, position_ids=torch.arange(20)[None] % 9).cache,
    }
    for cause, cache in caches.items():
        with pytest.raises(ValueError, match=cause):
            model(ids, cache=cache)
    with pytest.raises(ValueError, match="cannot use the cache of a linearized one"):
        untouched(ids, cache=model(ids).cache)
    with pytest.raises(ValueError, match="cannot be cropped"):
        model(ids).cache.crop(-1)
    with pytest.raises(ValueError, match="cannot be a StaticCache"):
        model.generate(ids, max_new_tokens=2, cache_implementation="static")
    empty = transformers.DynamicCache()
    with pytest.raises(ValueError, match=r"(?i)assisted"):
        model.generate(ids, max_new_tokens=4, assistant_model=untouched, cache=empty)
    assert empty.get_seq_length() == 0


def test_masks_of_another_pattern():
    config, embeddings = converted().config, torch.zeros(1, 6, 32)
    for pattern in (
        {"and_mask_function": lambda row, head, query, key: key != 2},
        {"block_sequence_ids": torch.tensor([[-1, 0, 0, 0, -1, -1]])},
    ):
        with pytest.raises(ValueError, match="no mask_function but the causal one"):
            transformers.masking_utils.create_causal_mask(config, embeddings, None, None, **pattern)


def test_a_call_that_would_miss_the_conversion():
    model = converted()
    with pytest.raises(ValueError, match="needs the hooks of a linearized model"):
        transformers.LlamaModel.forward(model.model, tokens())
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="attn_implementation must stay 'linattn'"):
        model(tokens())
