"""The forms of masks, marks and positions that random batches do not have, and what is refused."""

import copy
import pickle

import pytest
import torch
import transformers
from contract import assert_within
from random_batches import FORMS, Batch
from test_each_alone import model_and_reference
from test_linearize import converted
from tiny_models import Stream, generated, make_model, make_pair, tokens
from torch.nn.attention.flex_attention import create_block_mask

from linattn.integrations.transformers import accelerate

KINDS = ["mamba", "qwen3_5_text", "linearized gpt2 0"]
each_kind = pytest.mark.parametrize("name", KINDS)
with_positions = pytest.mark.parametrize("name", KINDS[1:])
PACKED, PADDED = ("111222233", "011112200"), ("000111111", "111011100")
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def assert_alone(logits, batch, reference, case=""):
    assert_within(logits[batch.is_token], batch.alone(reference), 2e-5, case)


@each_kind
def test_other_forms_of_masks(name):
    (model, reference), batch = model_and_reference(name), Batch.of(*PACKED)
    sees = batch.marks("bool_4d")["attention_mask"]
    masks = {
        "fractions": batch.numbers / 4,
        "numbers that return": torch.where(batch.numbers == 3, 1, batch.numbers).byte(),
        "a mask for each head": sees.expand(-1, 4, -1, -1),
        "minus infinity": sees.float().log(),
        "padding sees all": sees | ~sees.any(3, keepdim=True),
        "flex": create_block_mask(lambda b, _, q, k: sees[b, 0, q, k], 2, 1, 9, 9, device="cpu"),
    }
    for case, mask in masks.items():
        assert_alone(model(batch.ids, attention_mask=mask).logits, batch, reference, case)
    both = model(batch.ids, attention_mask=batch.numbers, position_ids=batch.positions)
    assert_alone(both.logits, batch, reference)


@each_kind
def test_masks_that_are_neither_padding_nor_documents_are_refused(name):
    model, causal = model_and_reference(name)[0], torch.ones(1, 1, 6, 6).tril()
    prefix = causal.bool().clone()
    prefix[..., :3] = True
    window = causal.bool().triu(-2)
    heads = torch.cat([causal.bool(), window], 1)
    for mask in (torch.ones_like(prefix), prefix, window, heads, causal, causal.log() - 1):
        with pytest.raises(ValueError, match="4-D attention_mask must be causal"):
            model(tokens(1, 6), attention_mask=mask)
    for mask, message in [
        (causal[0, 0, 2:3].log(), "must be 0 for padding, not additive"),
        (causal[0], "must be a tensor of 2 or 4 dimensions"),
        (causal[:, :, -1:].bool(), r"must have shape \[1, 1, 6, at least 6\]"),
        (torch.ones(1, 5), r"must have shape \[1, at least 6\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(tokens(1, 6), attention_mask=mask)


@with_positions
@pytest.mark.parametrize("rows", [PACKED, PADDED])
def test_positions_that_only_count_columns_are_replaced(name, rows):
    (model, reference), batch = model_and_reference(name), Batch.of(*rows)
    for positions in (torch.arange(9)[None], batch.numbers.cumsum(1) - 1):
        out = model(batch.ids, attention_mask=batch.numbers, position_ids=positions)
        assert_alone(out.logits, batch, reference)


@pytest.mark.parametrize("name", ["bamba", "linearized llama 0"])
def test_a_jump_in_positions_starts_no_document(name):
    (model, reference), ids = model_and_reference(name), tokens(1, 6)
    positions = torch.tensor([[0, 1, 2, 7, 8, 9]])
    expected = reference(ids, position_ids=positions, use_cache=True).logits
    assert (expected - reference(ids).logits).abs().max() > 1e-2
    assert_within(model(ids, position_ids=positions, use_cache=False).logits, expected, 1e-5)
    stream = Stream(model)
    pieces = [
        stream(model, ids[:, x], position_ids=positions[:, x]) for x in ([0, 1, 2], [3, 4, 5])
    ]
    assert_within(torch.cat(pieces, 1), expected, 1e-5)


@pytest.mark.parametrize("name", [*KINDS, "rwkv", "recurrent_gemma", "minimax", "xlstm"])
@pytest.mark.parametrize("length", [1, 3])
def test_no_document_starts_on_a_filled_cache(name, length):
    (model, reference), batch = model_and_reference(name), Batch.of("1111" + "2" * length)
    stream = Stream(model)
    stream(model, batch.ids[:, :4])
    for form in FORMS[:-1]:
        options = {"position_ids": None, stream.keyword: stream.cache} | batch.marks(form, 4)
        with pytest.raises(ValueError, match="since the cache already holds tokens"):
            model(batch.ids[:, 4:], **options)
    expected = reference(batch.ids, use_cache=False).logits[:, 4:]
    assert_within(stream(model, batch.ids[:, 4:]), expected, 1e-5)


@each_kind
def test_a_mask_must_agree_with_the_cached_padding_of_its_row(name):
    (model, reference), batch = model_and_reference(name), Batch.of("00111", "11111", "01111")
    cache = model(batch.ids[:, :4], attention_mask=batch.numbers[:, :4], use_cache=True).cache
    cache.reorder_cache(torch.tensor([1, 2, 0]))
    with pytest.raises(ValueError, match="must mark the same cached tokens as padding"):
        model(batch.ids[:, 4:], attention_mask=batch.numbers, cache=cache)
    if name != "mamba":
        with pytest.raises(ValueError, match="the cache holds padding"):
            model(batch.ids[:, 4:], cache=cache)
    batch = Batch(*(x[[1, 2, 0]] for x in batch))
    for twin in (pickle.loads(pickle.dumps(cache)), cache):
        logits = model(batch.ids[:, 4:], attention_mask=batch.numbers, cache=twin).logits
        assert_within(logits[:, 0], batch.alone(reference)[[4, 8, 11]], 1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_recurrent_layers_continue_the_last_document_in_any_form(form):
    (model, reference), batch = make_pair("mamba2"), Batch.of("11223333", "01110111")
    cache, logits = transformers.DynamicCache(config=model.config), []
    for first, end in [(0, 6), (6, 7), (7, 8)]:
        marks = batch.marks(form, first, end)
        logits.append(model(batch.ids[:, first:end], cache=cache, **marks).logits)
    assert_alone(torch.cat(logits, 1), batch, reference)


def test_an_assistant_may_draft_the_padding_id():
    (assistant, model), ids = make_pair("qwen3_5_text"), tokens(1, 8)
    assistant.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=3)
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    expected = generated(model, 8, **options)
    for x in (model, assistant):
        x.generation_config.pad_token_id = int(expected[0].argmax())
    assert_within(generated(model, 8, **options, assistant_model=assistant), expected, 1e-5)


def test_without_softmax_layers_a_step_needs_no_mask():
    model, batch = converted("gpt2"), Batch.of("00111", "11111")
    cache = model(batch.ids[:, :4], attention_mask=batch.numbers[:, :4]).cache
    cache.batch_select_indices([1, 0])
    logits = model(batch.ids[[1, 0], 4:], cache=cache).logits
    assert_within(logits[:, 0], batch.alone(model)[[7, 2]], 1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in (*KINDS, "mamba2", "rwkv", "xlstm")]
    + [("qwen3_5_text", {"use_cache": False}), ("bamba", {"cache_implementation": "static"})]
    + [
        (name, {"prefill_chunk_size": n}) for name in ("mamba2", "linearized llama") for n in (4, 7)
    ],
)
def test_generating_after_padding_anywhere(name, options):
    (model, reference), batch = model_and_reference(name), Batch.of(*PADDED)
    logits = generated(model, 3, input_ids=batch.ids, attention_mask=batch.numbers, **options)
    for row, (ids, is_token) in enumerate(zip(batch.ids, batch.is_token, strict=True)):
        expected = generated(reference, 3, input_ids=ids[is_token][None], use_cache=False)
        assert_within(logits[:, row], expected[:, 0], 2e-5)


def test_drafts_after_padding_on_the_right():
    (model, reference), ids = make_pair("qwen3_5_text"), tokens(1, 4).repeat(1, 3)
    options = {"input_ids": ids, "attention_mask": (torch.arange(12) < 7)[None].long()}
    logits = generated(model, 4, **options, prompt_lookup_num_tokens=2)
    assert_within(logits, generated(reference, 4, input_ids=ids[:, :7]), 2e-5)


@pytest.mark.parametrize("name", ["lara_mini", "recurrent_gemma", "linearized qwen2"])
def test_a_sliding_window_refuses_only_padding_that_pushes_a_key_out(name):
    (model, reference), batch = model_and_reference(name), Batch.of("0010110", "1111110")
    assert_alone(model(batch.ids, attention_mask=batch.numbers).logits, batch, reference)
    with pytest.raises(ValueError, match="takes up room in a sliding window of 4"):
        model(tokens(1, 5), attention_mask=torch.tensor([[1, 0, 1, 1, 1]]))


def test_a_convolution_left_alone_refuses_padding_between_tokens():
    model = make_pair("qwen4_exp_text")[0]
    with pytest.raises(ValueError, match=r"cannot skip padding .*conv1d is dilated"):
        model(tokens(1, 3), attention_mask=torch.tensor([[1, 0, 1]]))


@pytest.mark.parametrize("family", ["opt", "roberta"])
@pytest.mark.parametrize("rows", [PACKED, PADDED])
def test_learned_positions_with_an_offset(family, rows):
    model, batch = converted(family, is_decoder=True), Batch.of(*rows)
    assert_alone(model(batch.ids, attention_mask=batch.numbers).logits, batch, model)
    assert_alone(model(batch.ids, **batch.marks("position_ids")).logits, batch, model)
    ids = batch.ids[:1]
    assert_within(generated(model, 1, input_ids=ids)[0], model(ids).logits[:, -1], 1e-5)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rotary_frequencies_that_follow_the_longest_row(kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        rope |= {"original_max_position_embeddings": 6}
    limit = 12 if kind == "longrope" else 6
    model = converted("llama", rope_parameters=rope, max_position_embeddings=limit)
    for rows in (PACKED, ("111111000", "000001111"), ("011111111", "111111110")):
        batch = Batch.of(*rows)
        assert_alone(model(batch.ids, attention_mask=batch.numbers).logits, batch, model)
    for rows in (("111111122",), ("111111111", "000011111")):
        with pytest.raises(ValueError, match="of over 6 tokens need a call without shorter ones"):
            model(Batch.of(*rows).ids, attention_mask=Batch.of(*rows).numbers)


@pytest.mark.parametrize("form", ["numbers", "bool_4d"])
def test_a_balancing_loss_takes_only_a_mask_of_0_and_1(form):
    model, batch = make_pair("qwen3_5_moe_text")[0], Batch.of(*PACKED)
    with pytest.raises(ValueError, match="the balancing loss multiplies by it"):
        model(batch.ids, **batch.marks(form), output_router_logits=True)
    assert model(batch.ids, **batch.marks("seq_idx"), output_router_logits=True).aux_loss > 0


def test_a_users_backbone_that_takes_no_keywords():
    class Backbone(transformers.Qwen3_5TextModel):
        def forward(self, input_ids, attention_mask=None):
            return super().forward(input_ids, attention_mask=attention_mask)

    reference, ids = Backbone(make_model("qwen3_5_text").config), tokens(1, 4)
    model = accelerate(copy.deepcopy(reference))
    assert_within(
        model(ids, torch.tensor([[0, 1, 1, 1]]))[0][:, 1:], reference(ids[:, 1:])[0], 1e-5
    )
    for mask in ([[1, 0, 1, 1]], [[1, 1, 2, 2]]):
        with pytest.raises(ValueError, match=r"Backbone's forward takes no \*\*kwargs"):
            model(ids, torch.tensor(mask))


@pytest.mark.parametrize("name", ["mamba2", "jamba", "zamba", "minimax", "linearized llama 0"])
def test_the_backbones_forward(name):
    (model, reference), batch = model_and_reference(name), Batch.of("111222233")
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        hidden = twin.base_model.forward(batch.ids, position_ids=batch.positions)[0]
        assert_alone(twin.get_output_embeddings()(hidden), batch, reference)
        assert type(twin.base_model).__name__ == type(reference.base_model).__name__


@pytest.mark.parametrize("name", ["mamba", "falcon_mamba", "rwkv", "xlstm", "qwen3_5_text"])
def test_a_head_on_a_backbone_that_was_accelerated_alone(name):
    reference, batch = make_model(name), Batch.of(*PACKED)
    model, before = copy.deepcopy(reference), reference(batch.ids).logits
    accelerate(model.base_model)
    for form in FORMS:
        assert_alone(model(batch.ids, **batch.marks(form)).logits, batch, reference, form)
    assert torch.equal(reference(batch.ids).logits, before)


def test_a_forward_that_another_package_puts_on_the_instance():
    (model, reference), batch = make_pair("qwen3_5_text"), Batch.of(*PACKED)
    model.model.forward = transformers.Qwen3_5TextModel.forward.__get__(model.model)
    assert_alone(model(batch.ids, attention_mask=batch.numbers).logits, batch, reference)


def test_a_layer_on_its_own_reads_the_mask_likewise():
    layer, untouched = (x.backbone.layers[0].mixer for x in make_pair("mamba2"))
    batch, x = Batch.of("011102222"), torch.randn(1, 9, 32)
    expected = torch.cat([untouched(x[:, 1:4]), untouched(x[:, 5:])], 1)[0]
    for form in FORMS:
        assert_within(layer(x, **batch.marks(form))[batch.is_token], expected, 1e-5, form)
