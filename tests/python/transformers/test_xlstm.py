"""What is particular to an accelerated xLSTM. The shared tests of the families have the rest."""

import copy

import peft
import pytest
import torch
import transformers
from contract import BF16, F16, assert_within
from tiny_models import generated, in_pieces, left_padded, make_model, make_pair, packed, tokens
from torch import nn
from transformers.models.xlstm import modeling_xlstm as modeling

from linattn.integrations.transformers import accelerate


def variant(untouched, **changes):
    """An accelerated model with the same weights and another configuration."""
    model = make_model("xlstm", **changes)
    model.load_state_dict(untouched.state_dict())
    return accelerate(model)


def assert_same_training(ours, logits, theirs, expected):
    assert_within(logits, expected, 1e-5)
    (logits.square().sum() + expected.square().sum()).backward()
    for (key, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        if other.requires_grad:
            assert_within(mine.grad, other.grad, 1e-4, key)


@pytest.mark.parametrize(
    "changes",
    [{"mode": "train"}, {"mode": "train_with_padding", "return_last_states": False}],
    ids=lambda changes: changes["mode"],
)
def test_every_mode_takes_any_length_and_a_cache(changes):
    theirs, ids = make_model("xlstm"), tokens(2, 19)
    ours = variant(theirs, **changes).train()
    logits = in_pieces(ours, ids, [18, 1])
    assert_same_training(ours, logits, theirs, theirs(ids, use_cache=False).logits)


@torch.no_grad()
def test_the_backbones_forward_skips_no_marks():
    (ours, theirs), ids = make_pair("xlstm"), tokens(2, 3)
    marks = {"seq_idx": torch.tensor([[0, 0, 0, 1, 1, 1]]), "return_dict": False}
    hidden = ours.backbone.forward(ids.view(1, 6), **marks)[0]
    assert_within(hidden.view(2, 3, -1), theirs.backbone(ids)[0], 1e-5)


def test_fused_weights():
    """transformers cannot initialise them, so the blocks are made on their own."""
    theirs, ids = make_model("xlstm"), tokens(2, 19)
    theirs.config.weight_mode = "fused"
    theirs.backbone.blocks = nn.ModuleList(modeling.xLSTMBlock(theirs.config) for _ in range(2))
    ours = accelerate(copy.deepcopy(theirs))
    expected = theirs(ids, use_cache=False).logits
    with torch.no_grad():
        assert_within(in_pieces(ours, ids, [16, 1, 2]), expected, 1e-5)
    assert_same_training(ours, ours(ids).logits, theirs, expected)


@torch.no_grad()
def test_sizes_that_the_untouched_cache_gets_wrong():
    (ours, theirs), ids = make_pair("xlstm", qk_dim_factor=0.5, v_dim_factor=1.0), tokens(2, 5)
    expected = theirs(ids, use_cache=False).logits
    for cache in (None, modeling.xLSTMCache(ours.config, 2)):
        cache = ours(ids[:, :4], cache=cache).cache
        assert_within(ours(ids[:, 4:], cache=cache).logits, expected[:, 4:], 1e-5)


def test_a_long_prompt_is_read_in_pieces():
    theirs, batch, lengths = make_model("xlstm"), left_padded(length=15), []
    ours = variant(theirs, max_inference_chunksize=4)
    ours.backbone.blocks[0].register_forward_pre_hook(lambda _, x: lengths.append(x[0].size(1)))
    out = ours(**batch, use_cache=False)
    assert (lengths, out.cache) == ([4, 4, 4, 3], None)
    rows = [theirs(x[x != 0][None], use_cache=False).logits[0] for x in batch["input_ids"]]
    assert_same_training(ours, out.logits[batch["attention_mask"] == 1], theirs, torch.cat(rows))
    batch, expected = packed(theirs, [[6, 3]], "seq_idx")
    assert_within(ours(**batch).logits, expected, 1e-5)
    states = [
        x(batch["input_ids"], output_hidden_states=True).hidden_states for x in (ours, theirs)
    ]
    assert_within(*map(torch.stack, states), 1e-5)


@pytest.mark.parametrize("filler", ["accelerated", "untouched", None])
def test_generate_continues_from_a_cache(filler):
    (ours, theirs), ids = make_pair("xlstm"), tokens(2, 7)
    cache = modeling.xLSTMCache(ours.config, 2, torch.float32)
    if filler:
        with torch.no_grad():
            (ours if filler == "accelerated" else theirs)(ids[:, :4], cache=cache)
    logits = generated(ours, 3, input_ids=ids, cache=cache, prefill_chunk_size=2)
    assert_within(logits, generated(theirs, 3, input_ids=ids), 1e-5)
    assert cache.get_seq_length() == 9


def test_sampling_draws_the_untouched_models_tokens():
    pair, ids, drawn = make_pair("xlstm"), tokens(2, 5), []
    for model in pair:
        torch.manual_seed(0)
        drawn.append(model.generate(ids, max_new_tokens=6, do_sample=True, num_return_sequences=2))
    assert torch.equal(*drawn)


@torch.no_grad()
def test_states_that_the_caller_gives():
    """A block leaves its state alone, and a new cache may be filled by hand."""
    (ours, theirs), ids, x = make_pair("xlstm"), tokens(2, 5), torch.randn(2, 1, 32)
    states = theirs(ids[:, :4]).cache.rnn_state
    mine, other = (model.backbone.blocks[0](x, states[0]) for model in (ours, theirs))
    for part, expected in zip((mine[0], *mine[1]), (other[0], *other[1]), strict=True):
        assert_within(part, expected, 1e-5)
    cache = modeling.xLSTMCache(ours.config, 2)
    cache.rnn_state = states
    assert_within(ours(ids[:, 4:], cache=cache).logits, theirs(ids).logits[:, 4:], 1e-5)


def test_gradient_checkpointing_with_a_cache():
    (ours, theirs), ids = make_pair("xlstm"), tokens(1, 6)
    cache = modeling.xLSTMCache(ours.config, 1)
    ours.train().gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(ValueError, match="with a cache needs use_reentrant=False"):
        ours(ids, cache=cache)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    logits = torch.cat([ours(x, cache=cache).logits for x in ids.split(3, 1)], 1)
    assert_same_training(ours, logits, theirs, theirs(ids, use_cache=False).logits)


def test_lora_on_every_linear_layer():
    config = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}
    ours, theirs = (peft.get_peft_model(x, peft.LoraConfig(**config)) for x in make_pair("xlstm"))
    ours.load_state_dict(theirs.state_dict())
    batch, expected = packed(theirs, [[4, 3]], "position_ids")
    assert_same_training(ours, ours(**batch).logits, theirs, expected)
    ids = batch["input_ids"]
    assert_within(*(generated(model, 2, input_ids=ids) for model in (ours, theirs)), 1e-5)


@pytest.mark.parametrize("child", ["multihead_norm", "ogate_act_fn", "mlstm_backend", "lm_head"])
@torch.no_grad()
def test_a_hook_sees_what_it_would_see_untouched(child):
    ids, seen = tokens(1, 4), []
    for model in make_pair("xlstm"):
        module = getattr(
            model if child == "lm_head" else model.backbone.blocks[1].mlstm_layer, child
        )
        module.register_forward_hook(lambda _module, _args, out: seen.append(out[0]))
        seen.append(model(ids).logits)
    for mine, other in zip(seen[:2], seen[2:], strict=True):
        assert_within(mine, other, 1e-5)


@pytest.mark.parametrize("dtype", [BF16, F16])
@torch.no_grad()
def test_a_half_precision_model_has_a_float32_state(dtype):
    (ours, theirs), ids = make_pair("xlstm"), tokens(1, 5)
    expected = theirs.to(dtype).float()(ids).logits[:, 4:]
    cache = theirs.to(dtype)(ids[:, :4]).cache
    assert_within(ours.to(dtype)(ids[:, 4:], cache=cache).logits, expected, 0.1)
    assert {x.dtype for state in cache.rnn_state.values() for x in state} == {torch.float32}


@torch.no_grad()
def test_logits_to_keep():
    (ours, theirs), ids = make_pair("xlstm"), tokens(2, 5)
    for kept, columns in ((2, [3, 4]), (torch.tensor([0, 2]), [0, 2])):
        assert_within(ours(ids, logits_to_keep=kept).logits, theirs(ids).logits[:, columns], 1e-5)


@torch.no_grad()
def test_what_is_refused_leaves_the_cache_alone():
    (ours, theirs), ids = make_pair("xlstm"), tokens(2, 4)
    cache = ours(ids[:, :3]).cache
    with pytest.raises(ValueError, match="the cache holds 2 rows, but the call has 1"):
        ours(ids[:1], cache=cache)
    with pytest.raises(RuntimeError, match="cannot crop xLSTM's cache"):
        cache.crop(-1)
    with pytest.raises(RuntimeError, match="cannot record its past"):
        ours.generate(ids, cache=cache, max_new_tokens=2, prompt_lookup_num_tokens=2)
    with pytest.raises(TypeError, match="must be an xLSTMCache, got DynamicCache"):
        ours(ids, cache=transformers.DynamicCache())
    assert_within(ours(ids[:, 3:], cache=cache).logits, theirs(ids).logits[:, 3:], 1e-5)


def test_a_sigmoid_input_gate_is_refused():
    """The configuration takes such a kernel only if the xlstm package is installed."""
    model = make_model("xlstm")
    backend = model.backbone.blocks[0].mlstm_layer.mlstm_backend
    vars(backend.config)["chunkwise_kernel"] = "parallel--native_siging_autograd"
    with pytest.raises(ValueError, match="must have an exponential input gate"):
        accelerate(model)
