"""Packed batches in accelerated models. The reference is each document run alone, untouched."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from contract import assert_within
from tiny_models import (
    CONFIGS,
    MAMBA1S,
    OWN_STATES,
    READ_PADDING,
    Stream,
    each_cached_kind,
    each_kind,
    every_family,
    make_model,
    make_pair,
    packed,
    tokens,
)
from torch.nn.functional import pad, scaled_dot_product_attention

from linattn.integrations.transformers import accelerate

MARKS = ["seq_idx", "cu_seq_lens_q", "position_ids"]
INDEXED = ["qwen4_text", "qwen4_moe_text", "glm5_next_text"]
MASKED = [name for name in CONFIGS if name not in (*INDEXED, "qwen4_exp_text")]
WITHOUT_SOFTMAX = ["mamba2", "mamba", "falcon_mamba", "rwkv", "xlstm"]
ONE_ROW, TWO_ROWS = [[7, 1, 2, 9, 1]], [[1, 8, 3], [12]]


def refused(cause):
    return pytest.raises(ValueError, match=f"cannot keep packed documents apart, since .*{cause}")


@pytest.mark.parametrize("name", MASKED + INDEXED)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@torch.no_grad()
def test_each_mark_keeps_the_documents_apart(name, attention):
    if name in WITHOUT_SOFTMAX and attention == "sdpa":
        attention = None
    ours, theirs = make_pair(name, attn_implementation=attention)
    for rows in [ONE_ROW] if name in INDEXED else [ONE_ROW, TWO_ROWS]:
        batch, expected = packed(theirs, rows, *MARKS)
        for marks in [*([mark] for mark in MARKS), MARKS]:
            for use_cache in (False, True):
                given = {mark: batch[mark] for mark in marks}
                logits = ours(batch["input_ids"], **given, use_cache=use_cache).logits
                assert_within(logits, expected, 1e-5, f"{rows}, {marks}, {use_cache}")


@pytest.mark.parametrize(
    "name", ["mamba2", "zamba2", "qwen3_5_text", "kimi_linear", "qwen4_text", *MAMBA1S, *OWN_STATES]
)
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_gradients(name, checkpointing):
    ours, theirs = (model.train() for model in make_pair(name))
    if checkpointing:
        ours.gradient_checkpointing_enable(checkpointing)
    batch, expected = packed(theirs, ONE_ROW if name in INDEXED else TWO_ROWS, "position_ids")
    logits = ours(**batch).logits
    ours(tokens(1, 5))  # a call between the two passes changes nothing
    upstream = torch.randn_like(logits)
    logits.backward(upstream)
    expected.backward(upstream)
    for (key, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        if other.grad is not None:
            assert_within(mine.grad, other.grad, 1e-4, key)


@pytest.mark.parametrize("name", MASKED + INDEXED)
@pytest.mark.parametrize("flash_arguments", [False, True])
def test_the_flattening_collator(name, flash_arguments):
    ours, theirs = make_pair(name)
    documents = [tokens(n) for n in (7, 5)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=flash_arguments)
    out = ours.train()(**collate([{"input_ids": x.tolist()} for x in documents]))
    losses = [theirs(x[None], labels=x[None]).loss * (len(x) - 1) for x in documents]
    assert_within(out.loss, sum(losses) / 10, 1e-5)


@each_kind
@pytest.mark.parametrize("mark", MARKS)
@torch.no_grad()
def test_packed_rows_with_padding(name, mark):
    ours, theirs = make_pair(name, **({"sliding_window": 64} if name == "recurrent_gemma" else {}))
    batch, expected = packed(theirs, [[2, 4, 3], [5, 4]], mark)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1], [1] * 9 + [0] * 3])
    for key in {"input_ids", "seq_idx", "position_ids"} & set(batch):
        batch[key] = torch.zeros_like(mask).masked_scatter(mask == 1, batch[key].long())
    if mark == "cu_seq_lens_q":
        batch[mark] = torch.tensor([0, 4, 9, 12, 17, 24])
    logits = ours(**batch, attention_mask=mask).logits
    assert_within(logits[mask == 1], expected.flatten(0, 1), 1e-5)


@torch.no_grad()
def test_other_ways_to_give_the_marks():
    ours, theirs = make_pair("qwen3_5_text")
    batch, expected = packed(theirs, [[7, 5], [7, 5]], *MARKS)
    ids, positions = batch["input_ids"], batch["position_ids"]
    causal = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()
    for options in (
        {"position_ids": positions[:1]},
        {"position_ids": positions + 5},
        {"position_ids": positions.expand(3, 2, 12)},
        {"position_ids": positions.expand(4, 2, 12)},
        {"position_ids": torch.arange(12)[None], "seq_idx": batch["seq_idx"]},
        {"seq_idx": 1 - batch["seq_idx"], "attention_mask": torch.ones_like(ids)},
        {"cu_seqlens": batch["cu_seq_lens_q"]},
        {"cu_seq_lens_q": torch.tensor([0, 7, 7, 12, 19, 24, 24])},
        {"position_ids": positions, "attention_mask": causal},
        {"position_ids": positions, "attention_mask": causal.float().log()},
        {"position_ids": positions, "cache": transformers.StaticCache(ours.config, 16)},
    ):
        assert_within(ours(ids, **options).logits, expected, 1e-5, str(options))
    embeddings = ours.get_input_embeddings()(ids)
    assert_within(ours(inputs_embeds=embeddings, position_ids=positions).logits, expected, 1e-5)
    assert_within(ours.lm_head(ours.model(ids, None, positions)[0]), expected, 1e-5)
    tail = ours(ids[:1], cu_seq_lens_q=torch.tensor([0, 7])).logits
    assert_within(tail, expected[:1], 1e-5)


@torch.no_grad()
def test_flash_attention_is_given_the_offsets():
    def by_offsets(layer, q, k, v, mask, *, cu_seq_lens_q, cu_seq_lens_k, max_length_q, **_):
        assert mask is None
        assert torch.equal(cu_seq_lens_q, cu_seq_lens_k)
        assert max_length_q == cu_seq_lens_q.diff().max()
        rows = (x.transpose(0, 1).flatten(1, 2) for x in (q, k, v))
        parts = zip(*(x.split(cu_seq_lens_q.diff().tolist(), 1) for x in rows), strict=True)
        attend = partial(scaled_dot_product_attention, is_causal=True, scale=layer.scaling)
        out = torch.cat([attend(*x) for x in parts], 1)
        return out.transpose(0, 1).unflatten(0, (len(q), -1)), None

    transformers.AttentionInterface.register("like_flash", by_offsets)
    ours, theirs = make_pair("granitemoehybrid")
    batch, expected = packed(theirs, TWO_ROWS, "seq_idx")
    ours.config._attn_implementation = "like_flash"
    assert_within(ours(**batch).logits, expected, 1e-5)
    with refused("like_flash needs a batch with no padding"):
        ours(**batch, attention_mask=pad(torch.ones(2, 11), (0, 1)))
    ours.config._attn_implementation = "unknown"
    with refused("the attention implementation is unknown"):
        ours(**batch)


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_text", "mamba", "rwkv", "xlstm"])
def test_compile(name):
    ours, theirs = make_pair(name)
    ours(tokens(1, 2))  # RWKV rescales its weights in the first call
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for rows in ([[12]], [[7, 5]], [[1, 9, 2]]):
        batch, expected = packed(theirs, rows, "position_ids")
        assert_within(compiled(**batch, use_cache=False).logits, expected, 1e-5)
    if name == "qwen3_5_text":
        with torch.no_grad(), pytest.raises(ValueError, match="needs use_cache=False"):
            compiled(**batch, use_cache=True)


@every_family
@torch.no_grad()
def test_one_document_and_padding_are_not_taken_for_packing(name):
    ours, theirs = make_pair(name)
    batch, expected = packed(theirs, [[9]], *MARKS)
    assert_within(ours(**batch).logits, expected, 1e-5)
    mask = torch.tensor([[0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    batch = {"input_ids": tokens(2, 6), "attention_mask": mask}
    batch["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)
    if name in READ_PADDING:
        rows = zip(batch["input_ids"], mask == 1, strict=True)
        expected = torch.cat([theirs(row[kept][None]).logits[0] for row, kept in rows])
    else:
        expected = theirs(**batch).logits[mask == 1]
    assert_within(ours(**batch).logits[mask == 1], expected, 1e-5)


@pytest.mark.parametrize("name", ["mamba2", "jamba", *OWN_STATES])
@torch.no_grad()
def test_a_4d_mask_goes_with_every_kind_of_cache(name):
    ours, theirs = make_pair(name)
    ids, stream = tokens(1, 4), Stream(ours)
    visible = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
    stream(ours, ids[:, :2], attention_mask=visible[:, :, :2, :2])
    logits = stream(ours, ids[:, 2:], attention_mask=visible[:, :, 2:])
    assert_within(logits, theirs(ids, use_cache=False).logits[:, 2:], 1e-5)


@pytest.mark.parametrize("name", WITHOUT_SOFTMAX)
@torch.no_grad()
def test_a_recurrent_model_continues_each_rows_last_document(name):
    ours, theirs = make_pair(name)
    batch, _ = packed(theirs, [[5, 2], [1, 6]], "seq_idx")
    ids, stream = torch.cat([batch["input_ids"], tokens(2, 1)], 1), Stream(ours)
    stream(ours, ids[:, :7], seq_idx=batch["seq_idx"])
    logits = stream(ours, ids[:, 7:])
    expected = [theirs(last[None]).logits[:, -1:] for last in (ids[0, 5:], ids[1, 1:])]
    assert_within(logits, torch.cat(expected), 1e-5)


@torch.no_grad()
def test_a_hybrid_does_not_continue_from_packed_documents():
    ours, theirs = make_pair("qwen3_5_text")
    batch, expected = packed(theirs, [[5, 2]], "seq_idx")
    cache = ours(**batch).cache
    for twin in (cache, copy.deepcopy(cache)):
        with pytest.raises(ValueError, match=r"cannot continue .* hold packed documents"):
            ours(tokens(1, 1), cache=twin)
    cache.reset()
    logits = [ours(x, cache=cache).logits for x in batch["input_ids"][:, :5].split([4, 1], 1)]
    assert_within(torch.cat(logits, 1), expected[:, :5], 1e-5)


@pytest.mark.parametrize("name", ["jamba", "zamba", "recurrent_gemma", "minimax"])
@torch.no_grad()
def test_the_other_hybrids_do_not_either(name):
    ours, theirs = make_pair(name)
    (batch, expected), stream = packed(theirs, [[5, 2]], "position_ids"), Stream(ours)
    logits = stream(ours, batch["input_ids"], position_ids=batch["position_ids"])
    assert_within(logits, expected, 1e-5)
    with pytest.raises(ValueError, match=r"cannot continue .* hold packed documents"):
        stream(ours, tokens(1, 1))


@each_kind
@torch.no_grad()
def test_documents_go_only_into_an_empty_cache(name):
    ours, theirs = make_pair(name)
    (batch, expected), stream = packed(theirs, TWO_ROWS, "seq_idx"), Stream(ours)
    stream(ours, tokens(2, 3))
    with refused("the cache already holds tokens"):
        stream(ours, batch["input_ids"], seq_idx=batch["seq_idx"])
    if name not in ("rwkv", "minimax"):  # their caches cannot be emptied
        stream.cache.reset()
        assert_within(ours(**batch, cache=stream.cache).logits, expected, 1e-5)


@torch.no_grad()
def test_minimaxs_window_is_kept():
    ours, theirs = make_pair("minimax", sliding_window=3)
    batch, expected = packed(theirs, TWO_ROWS, "seq_idx")
    assert_within(ours(**batch).logits, expected, 1e-5)


class CustomHead(transformers.MambaForCausalLM):
    def forward(self, tokens, **options):
        return super().forward(tokens, **options)


@pytest.mark.parametrize("name", ["mamba", "falcon_mamba", "rwkv"])
@pytest.mark.parametrize("mark", MARKS)
@torch.no_grad()
def test_the_marks_pass_the_models_that_drop_keywords(name, mark):
    """Wrappers call a forward directly, which skips its hooks."""
    ours, theirs = make_pair(name)
    batch, expected = packed(theirs, TWO_ROWS, mark)
    head, backbone = ours.get_output_embeddings(), ours.base_model
    for run in (backbone, backbone.forward, accelerate(copy.deepcopy(theirs.base_model))):
        assert_within(head(run(**batch, use_cache=False)[0]), expected, 1e-5)
    assert_within(ours.forward(**batch).logits, expected, 1e-5)
    ids = batch.pop("input_ids")
    assert_within(ours(ids, torch.ones_like(ids), **batch, return_dict=False)[0], expected, 1e-5)
    if name == "mamba":
        theirs.__class__ = CustomHead
        twin = pickle.loads(pickle.dumps(accelerate(theirs)))
        assert_within(twin(tokens=ids, **batch).logits, expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "block"), [("jamba", "model.layers.0"), ("rwkv", "rwkv.blocks.0")]
)
@torch.no_grad()
def test_a_subclass_that_inherits_its_forward(name, block):
    model = make_model(name)
    batch, expected = packed(model, TWO_ROWS, "seq_idx")
    block = model.get_submodule(block)
    block.__class__ = type("Subclass", (type(block),), {})
    assert_within(accelerate(model)(**batch).logits, expected, 1e-5)


@pytest.mark.parametrize("in_the_config", [False, True])
@pytest.mark.parametrize("wanted", [False, True])
@torch.no_grad()
def test_the_argument_that_carries_rwkvs_marks_keeps_its_meaning(in_the_config, wanted):
    ours, theirs = make_pair("rwkv", output_attentions=wanted and in_the_config)
    options = {} if in_the_config else {"output_attentions": wanted}
    out = ours(**packed(theirs, [[4, 3]], "seq_idx")[0], **options)
    assert [x.shape for x in out.attentions or ()] == [(1, 7, 32)] * 2 * wanted


@pytest.mark.parametrize("mark", MARKS)
def test_a_convolution_left_alone_refuses_packed_documents(mark):
    dilated = make_model("mamba2")
    dilated.backbone.layers[1].mixer.conv1d.dilation = (2,)
    for model, cause in [
        (make_model("qwen4_exp_text"), "layers.0.ple.conv1d is dilated"),
        (dilated, "layers.1.mixer.conv1d is dilated"),
    ]:
        batch, _ = packed(model, [[3, 2]], mark)
        with refused(cause):
            accelerate(model)(**batch)


@pytest.mark.parametrize("name", INDEXED)
def test_indexed_attention_refuses_several_packed_rows_and_padding(name):
    ours, theirs = make_pair(name)
    with refused("indexed attention needs a batch of one"):
        ours(**packed(theirs, TWO_ROWS, "seq_idx")[0])
    with refused("with no padding"):
        ours(**packed(theirs, [[2, 2]], "seq_idx")[0], attention_mask=torch.tensor([[0, 1, 1, 1]]))


@torch.no_grad()
def test_other_calls_that_would_mix_documents_are_refused():
    ours, theirs = make_pair("qwen3_5_text")
    batch, _ = packed(theirs, [[3, 2]], "seq_idx")
    filled, recording = ours(tokens(1, 4)).cache, transformers.DynamicCache(config=ours.config)
    recording.activate_past_recording()
    for options, cause in [
        ({"cache": filled}, "the cache already holds tokens"),
        ({"cache": recording}, "the cache records its past"),
        ({"is_causal": False}, "is_causal is False"),
        ({"attention_mask": {"full_attention": None}}, "attention_mask is not a tensor"),
    ]:
        with refused(cause):
            ours(**batch, **options)
    assert filled.get_seq_length() == 4
    with refused("did not pass the hook on Qwen3_5TextModel"):
        ours.model.layers[0].linear_attn(torch.randn(1, 5, 32), seq_idx=batch["seq_idx"])
    with refused("forward was called directly"):
        ours.model.layers[0].linear_attn.forward(torch.randn(1, 5, 32), seq_idx=batch["seq_idx"])
    ours.config.layer_types = ["linear_attention", "chunked_attention"]
    with refused("the model has chunked_attention layers"):
        ours(**batch)


@pytest.mark.parametrize(
    "name",
    [
        "0.1.0/accelerated_mamba2",
        "0.2.0/accelerated_mamba_under_5_24",
        "0.2.0/accelerated_qwen3_5_text_under_5_24",
    ],
)
def test_a_model_pickled_without_our_hooks_packs_once_accelerated_again(name):
    file = Path(__file__).parents[1] / "stored" / f"{name}.pickle"
    model = torch.load(file, weights_only=False)
    ids, marks = torch.randint(12, (1, 6)), torch.tensor([[0, 0, 0, 1, 1, 1]])
    with refused(r"comes from an older pickle; accelerate it again"):
        model(ids, seq_idx=marks)
    logits = accelerate(model)(ids, seq_idx=marks).logits
    assert_within(logits.view(2, 3, -1), model(ids.view(2, 3)).logits, 1e-5)


@each_cached_kind
def test_a_layer_on_its_own(name):
    untouched = next(x for x in make_model(name).modules() if hasattr(x, "conv1d"))
    layer, x = accelerate(copy.deepcopy(untouched)), torch.randn(1, 9, 32)
    expected = torch.cat([untouched(part) for part in x.split([4, 5], 1)], 1)
    assert_within(layer(x, cu_seq_lens_q=torch.tensor([0, 4, 9])), expected, 1e-5)
    assert_within(layer(x, None, None, seq_idx=(torch.arange(9) > 3)[None].int()), expected, 1e-5)
    mask = (torch.arange(9) > 3)[None]
    assert_within(layer.forward(x, None, mask)[:, 4:], expected[:, 4:], 1e-5)


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"seq_idx": [0, 0, 1]}, "seq_idx must be a tensor, got list"),
        ({"seq_idx": torch.zeros(2, 4)}, r"seq_idx must have shape \[2, 3\], got \[2, 4\]"),
        ({"cu_seq_lens_q": torch.tensor([[0, 6]])}, r"must have shape \[N \+ 1\], got \[1, 2\]"),
        ({"cu_seq_lens_q": torch.tensor([1, 3, 6])}, "must rise from 0"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 2, 6])}, "must rise from 0"),
        ({"cu_seq_lens_q": torch.tensor([0, 1, 3])}, "tokens in all rows together"),
    ],
)
def test_bad_marks_are_refused(marks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        accelerate(make_model("mamba2"))(tokens(2, 3), **marks)
