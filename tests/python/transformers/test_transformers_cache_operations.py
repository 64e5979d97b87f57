"""Each operation of a cache reaches the recurrent states, and a step equals the whole call."""

import copy
import pickle

import pytest
import torch
import transformers
from contract import assert_within
from tiny_models import (
    CONFIGS,
    MAMBAS,
    Stream,
    each_kind,
    generated,
    left_padded,
    make_model,
    make_pair,
    tokens,
)

from linattn.integrations.transformers import accelerate

SOFTMAX_FIRST = {"layer_types": ["full_attention", "linear_attention"]}
# One family for each kind of place in a cache.
PLACES = ["mamba2", "falcon_h1", "qwen3_5_text", "zamba", "recurrent_gemma"]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def whole(model, ids):
    return model(ids, use_cache=False).logits


def recording(model, keep):
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=keep)
    return cache


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "rwkv"])
def test_rows_are_reordered_selected_and_repeated(name):
    (ours, theirs), ids = make_pair(name), tokens(3, 5)
    stream = Stream(ours)
    stream(ours, ids)
    for operation, argument, rows in [
        ("reorder_cache", torch.tensor([2, 0, 1]), [2, 0, 1]),
        ("batch_select_indices", torch.tensor([1, 2, 0]), [1, 2, 0]),
        ("batch_select_indices", torch.tensor([True, False, True]), [0, 2]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1]),
        ("batch_select_indices", [-1, 0], [3, 0]),
    ]:
        getattr(stream.cache, operation)(argument)
        ids = torch.cat([ids[rows], tokens(len(rows), 1)], 1)
        last = stream(ours, ids[:, -1:])
    assert_within(last, whole(theirs, ids)[:, -1:], 1e-5)


@pytest.mark.parametrize("name", ["falcon_h1", "recurrent_gemma"])
def test_the_rows_of_a_static_cache_are_selected(name):
    (ours, theirs), ids = make_pair(name), tokens(3, 6)
    cache = transformers.StaticCache(ours.config, max_cache_len=8)
    ours(ids[:, :5], cache=cache)
    cache.batch_select_indices(torch.tensor([2, 0]))
    step = ours(ids[[2, 0], 5:], cache=cache).logits
    assert_within(step, whole(theirs, ids[[2, 0]])[:, 5:], 1e-5)


@pytest.mark.parametrize("name", ["mamba2", "minimax"])
def test_a_cache_that_a_compiled_model_filled_is_selected(name):
    (ours, theirs), ids = make_pair(name), tokens(2, 4)
    torch.compiler.reset()
    stream = Stream(ours)
    stream(torch.compile(ours, backend="eager", fullgraph=True), ids[:, :3])
    stream.cache.reorder_cache(torch.tensor([1, 1]))
    stream.cache.batch_select_indices([0])
    assert_within(stream(ours, ids[1:, 3:]), whole(theirs, ids[1:])[:, 3:], 1e-5)


@each_kind
def test_beam_search_is_as_without_a_cache(name):
    model, batch = make_pair(name)[0], left_padded(length=6) | {"num_beams": 3}
    cached, uncached = (generated(model, 5, **batch, use_cache=x) for x in (True, False))
    assert_within(cached, uncached, 1e-5)


@each_kind
def test_conversations_take_turns_on_one_model(name):
    (ours, theirs), ids = make_pair(name), tokens(2, 8)
    streams, logits = [Stream(ours), Stream(ours)], [[], []]
    for piece in ids.split([4, 1, 2, 1], 1):
        for row, stream in enumerate(streams):
            logits[row].append(stream(ours, piece[row, None]))
            ours(tokens(3, 2))
    assert_within(torch.cat([torch.cat(x, 1) for x in logits]), whole(theirs, ids), 1e-5)


@pytest.mark.parametrize("name", [*PLACES, "minimax", "xlstm", "qwen4_exp_text"])
def test_copies_of_a_cache_go_their_own_ways(name):
    (ours, theirs), ids = make_pair(name), tokens(2, 5)
    stream = Stream(ours)
    stream(ours, ids)
    twins = [copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))]
    for each in (stream, *twins):
        each.cache.reorder_cache(torch.tensor([1, 0]))
        longer = torch.cat([ids.flip(0), tokens(2, 1)], 1)
        assert_within(each(ours, longer[:, 5:]), whole(theirs, longer)[:, 5:], 1e-5)


@pytest.mark.parametrize("name", [*PLACES, "minimax", "xlstm"])
def test_a_cache_that_was_reset_takes_any_new_batch(name):
    (ours, theirs), stream = (pair := make_pair(name)), Stream(pair[0])
    for rows in (2, 2, 1, 3):
        ids = tokens(rows, 5)
        logits = [stream(ours, piece) for piece in ids.split([4, 1], 1)]
        assert_within(torch.cat(logits, 1), whole(theirs, ids), 1e-5)
        stream.cache.reset()
        stream.seen = 0


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_text", "zamba", "recurrent_gemma"])
def test_a_crop_goes_back_over_padding_and_after_a_reorder(name):
    wide = {"sliding_window": 64} if name == "recurrent_gemma" else {}
    (ours, theirs), ids = make_pair(name, **wide), tokens(3, 9)
    mask = torch.tensor([[int(x) for x in row] for row in ("111111111", "111110001", "011101101")])
    positions, cache = (mask.cumsum(1) - 1).clamp(min=0), recording(ours, 3)
    for now in (slice(0, 6), slice(6, 8)):
        options = {"attention_mask": mask[:, : now.stop], "position_ids": positions[:, now]}
        ours(ids[:, now], cache=cache, **options)
    cache.reorder_cache(order := torch.tensor([2, 0, 1]))
    cache.crop(-4)
    ids, mask = ids[order, :5], mask[order, :5].index_fill(1, torch.tensor(4), 1)
    options = {"attention_mask": mask, "position_ids": mask[:, :4].sum(1, keepdim=True)}
    expected = [
        whole(theirs, x[kept == 1][None])[:, -1:] for x, kept in zip(ids, mask, strict=True)
    ]
    assert_within(ours(ids[:, 4:], cache=cache, **options).logits, torch.cat(expected), 1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("mamba2", {}), ("qwen3_5_text", SOFTMAX_FIRST), ("recurrent_gemma", {})],
    ids=str,
)
@pytest.mark.parametrize(("keep", "count"), [(None, -1), (0, -1), (2, -3), (9, -7), (2, 3)])
def test_a_crop_beyond_the_recorded_states_is_refused_whole(name, changes, keep, count):
    (ours, theirs), ids = make_pair(name, **changes), tokens(1, 7)
    cache = transformers.DynamicCache(config=ours.config) if keep is None else recording(ours, keep)
    ours(ids[:, :6], cache=cache)
    with pytest.raises(RuntimeError, match=r"linattn: (cannot crop|crop takes)"):
        cache.crop(count)
    assert_within(ours(ids[:, 6:], cache=cache).logits, whole(theirs, ids)[:, 6:], 1e-5)


def test_a_reset_empties_the_recorded_past():
    model = make_pair("mamba2")[0]
    cache = recording(model, 9)
    model(tokens(1, 4), cache=cache)
    cache.reset()
    model(tokens(1, 2), cache=cache)
    with pytest.raises(RuntimeError, match=r"cannot crop 3 tokens, .* before only 2"):
        cache.crop(-3)


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_text", "zamba", "recurrent_gemma"])
def test_an_assistant_takes_back_its_rejected_tokens(name):
    """The main model accepts few, and the assistant's drafts are those of a new cache."""
    (assistant, untouched), main, ids = make_pair(name), make_model("bamba"), tokens(1, 6)
    assistant.generation_config.assistant_confidence_threshold = 0.0
    assistant.generation_config.num_assistant_tokens = 3
    calls, seen = [], ids[:, :0]

    def note(_model, _args, kwargs, out):
        calls.append((int(kwargs["cache"].get_seq_length()), kwargs["input_ids"], out.logits))

    assistant.register_forward_hook(note, with_kwargs=True)
    generated(accelerate(main), 6, input_ids=ids, assistant_model=assistant)
    assert len(calls) > 6
    for length, new, logits in calls:
        seen = torch.cat([seen[:, : length - new.size(1)], new], 1)
        assert_within(logits[:, -1], whole(untouched, seen)[:, -1], 1e-5)


def test_caches_that_cannot_be_continued_are_refused():
    (ours, theirs), ids = make_pair("recurrent_gemma"), tokens(2, 3)
    foreign, own = Stream(theirs), Stream(ours)
    foreign(theirs, ids), own(ours, ids)
    for cache, rows, message in [
        (foreign.cache, 2, "kept the recurrent states in its modules"),
        (own.cache, 1, "the cache holds 2 rows, but the call has 1"),
        (transformers.DynamicCache(), 2, "no place for the states of layer 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours(tokens(rows, 1), cache=cache)


LIMIT = {"time_step_limit": (0.02, 0.05)}


@pytest.mark.parametrize("name", MAMBAS)
@pytest.mark.parametrize("how", ["plain", "padded", "recording", "with gradients"])
def test_the_limit_on_dt_holds_in_every_step(name, how):
    ours, theirs = make_pair(name, **({"time_step_min": 0.09} if name == "zamba2" else LIMIT))
    ids, mask = tokens(2, 8), torch.ones(2, 8, dtype=torch.long)
    mask[1, 0] = how != "padded"
    stream, logits = Stream(ours), []
    if how == "recording":
        stream.cache = recording(ours, 2)
    with torch.set_grad_enabled(how == "with gradients"):
        for piece in ids.split([4, 1, 1, 1, 1], 1):
            so_far = mask[:, : stream.seen + piece.size(1)]
            logits.append(stream(ours, piece, attention_mask=so_far)[:1])
    assert_within(torch.cat(logits, 1), whole(theirs, ids[:1]), 1e-5)


LINEAR, FULL = "linear_attention", "full_attention"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("minimax", {"layer_types": [LINEAR, LINEAR, FULL]}),
        ("minimax", {"layer_types": [LINEAR, FULL, LINEAR], "sliding_window": 3}),
        ("minimax", {"layer_types": [LINEAR] * 3}),
        ("bamba", {}),  # untouched, its positions start at 0 in every call
        ("recurrent_gemma", {}),
        ("recurrent_gemma", {"block_types": ["attention", "recurrent"], "lru_width": 16}),
        ("recurrent_gemma", {"conv1d_width": 1}),
    ],
    ids=str,
)
def test_the_cache_counts_its_tokens_whichever_layer_comes_first(name, changes):
    (ours, theirs), ids = make_pair(name, **changes), tokens(2, 9)
    cache, logits = Stream(ours).cache, []
    for piece in ids.split([1, 4, 1, 2, 1], 1):
        out = ours(piece, cache=cache, use_cache=True)
        cache = out.get("cache", cache)
        logits.append(out.logits)
    assert cache.get_seq_length() == 9
    assert_within(torch.cat(logits, 1), whole(theirs, ids), 1e-5)
    batch = left_padded(length=6)
    rows = [
        generated(theirs, 3, input_ids=x[x != 0][None], use_cache=False) for x in batch["input_ids"]
    ]
    assert_within(generated(ours, 3, **batch), torch.cat(rows, 1), 1e-5)
