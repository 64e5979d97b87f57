"""What accelerated models leave in their caches, and how they continue from it."""

import copy
from itertools import pairwise

import pytest
import torch
import transformers
from contract import BF16, assert_within
from tiny_models import (
    CACHED,
    CONFIGS,
    MAMBA1S,
    OWN_STATES,
    Stream,
    comparable_batch,
    each_cached_kind,
    each_kind,
    each_rule,
    every_family,
    generated,
    left_padded,
    make_pair,
    our_calls,
    packed,
    tokens,
)


def states(cache):
    return cache.get_conv_state(0), cache.get_recurrent_state(0)


@every_family
def test_greedy_generation_matches(name):
    (ours, theirs), batch = make_pair(name), comparable_batch(name, length=20)
    # Untouched, the steps of zamba2 omit its default limit on dt.
    expected = generated(theirs, 6, **batch, use_cache=name != "zamba2")
    assert_within(generated(ours, 6, **batch), expected, 1e-5)


@pytest.mark.parametrize("name", ["mamba2", "falcon_h1", "qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize(
    "options",
    [{"cache_implementation": "static"}, {"num_beams": 3}, {"prefill_chunk_size": 4}],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_generate(name, options):
    batch = left_padded(length=9)
    assert_within(*(generated(model, 5, **batch, **options) for model in make_pair(name)), 1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"num_beams": 3}) for name in MAMBA1S),
        *((name, {"cache_implementation": "static"}) for name in (*MAMBA1S, "recurrent_gemma")),
    ],
    ids=str,
)
def test_beams_and_static_caches_of_the_other_recurrences(name, options):
    batch = comparable_batch(name, length=9)
    assert_within(*(generated(model, 5, **batch, **options) for model in make_pair(name)), 1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MAMBA1S | OWN_STATES),
        *((name, {"prefill_chunk_size": 2}) for name in MAMBA1S),
        ("recurrent_gemma", {"cache_implementation": "static"}),
    ],
    ids=str,
)
def test_a_padded_batch_generates_what_each_row_would_alone(name, options):
    """Untouched, several of these read the padding, or forget their state between two chunks."""
    (ours, theirs), batch = make_pair(name), left_padded(length=9)
    rows = [generated(theirs, 4, input_ids=row[row != 0][None]) for row in batch["input_ids"]]
    assert_within(generated(ours, 4, **batch, **options), torch.cat(rows, 1), 1e-5)


@each_cached_kind
@torch.no_grad()
def test_a_step_updates_the_cache_in_place(name):
    pair, ids = make_pair(name), tokens(2, 7)
    ours, theirs = (model(ids[:, :2], use_cache=True).cache for model in pair)
    for first, end in pairwise([2, 3, 6, 7]):
        for token in ids[:, first:end].split(1, 1):
            pair[1](token, cache=theirs)
        with torch.profiler.profile(acc_events=True, profile_memory=True) as profile:
            pair[0](ids[:, first:end], cache=ours)
        assert states(ours)[1].nbytes not in [x.self_cpu_memory_usage for x in profile.events()]
        assert ours.get_seq_length() == end
        for mine, other in zip(states(ours), states(theirs), strict=True):
            assert_within(mine, other, 1e-5)


def own_states(model, stream):
    """The tensors in which RWKV, RecurrentGemma, MiniMax or xLSTM keeps its states."""
    if stream.family == "xlstm":
        return [x for state in stream.cache.rnn_state.values() for x in state]
    if stream.family == "recurrent_gemma":
        if stream.cache.has_previous_state():
            places = [x for x in stream.cache.layers if hasattr(x, "conv_states")]
            return [y for x in places for y in (x.conv_states[0][..., 1:], x.recurrent_states[0])]
        blocks = [x for x in model.modules() if hasattr(x, "rg_lru")]  # the untouched model
        return [state for x in blocks for state in (x.conv1d_state, x.rg_lru.recurrent_states)]
    return list(stream.cache) if stream.family == "rwkv" else stream.cache.linear_cache[1:]


@pytest.mark.parametrize("name", OWN_STATES)
@torch.no_grad()
def test_a_step_updates_a_familys_own_states_in_place(name):
    (ours, theirs), ids = make_pair(name), tokens(1, 7)
    mine, other = Stream(ours), Stream(theirs)
    mine(ours, ids[:, :2]), other(theirs, ids[:, :2])
    kept = own_states(ours, mine)
    for token in ids[:, 2:].split(1, 1):
        mine(ours, token), other(theirs, token)
        for state, expected in zip(kept, own_states(theirs, other), strict=True):
            assert_within(state, expected, 1e-5)


@pytest.mark.parametrize("name", ["mamba2", "recurrent_gemma", "minimax", "xlstm"])
@torch.no_grad()
def test_a_state_from_inference_mode_continues_outside_it(name):
    (ours, theirs), ids = make_pair(name), tokens(2, 5)
    stream = Stream(ours)
    with torch.inference_mode():
        stream(ours, ids[:, :4])
    assert_within(stream(ours, ids[:, 4:]), theirs(ids).logits[:, 4:], 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_rwkv_refuses_a_state_under_gradient_checkpointing(reentrant):
    model, ids = make_pair("rwkv")[0].train(), tokens(1, 5)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with pytest.raises(ValueError, match="checkpointing needs use_cache=False and no state"):
        model(ids, labels=ids, use_cache=True).loss.backward()


def test_minimax_reports_the_state_of_each_step():
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    options |= {"input_ids": tokens(1, 4), "output_attentions": True}
    outs = [x.generate(**options, return_dict_in_generate=True) for x in make_pair("minimax")]
    assert_within(*(torch.stack([step[-1] for step in out.attentions]) for out in outs), 1e-5)


@pytest.mark.parametrize("length", [1, 5])
def test_recurrent_gemma_forgets_the_last_prompt(length):
    """Untouched, its states stay in the modules, and generate does not clear them."""
    (ours, theirs), ids = make_pair("recurrent_gemma"), tokens(2, length)
    generated(ours, 2, input_ids=tokens(2, 6))
    assert_within(*(generated(model, 3, input_ids=ids) for model in (ours, theirs)), 1e-5)


@pytest.mark.parametrize("name", [*CACHED, "rwkv", "minimax", "xlstm"])
@torch.no_grad()
def test_a_cache_passes_between_accelerated_and_untouched_models(name):
    pair, ids = make_pair(name), tokens(1 if name == "rwkv" else 2, 9)
    # Untouched, Mamba-1 starts several tokens from an empty state.
    lengths = [4, 1, 1, 1, 1, 1] if name in MAMBA1S else [2, 1, 1, 1, 2, 2]
    stream = Stream(pair[0])
    for first in (0, 1):
        pieces = enumerate(ids.split(lengths, 1), first)
        logits = [stream(pair[turn % 2], piece) for turn, piece in pieces]
        assert_within(torch.cat(logits, 1), pair[1](ids).logits, 1e-5)
        if name in OWN_STATES:
            stream = Stream(pair[0])
        else:
            stream.cache.reset()
            stream.seen = 0


@each_kind
@torch.no_grad()
def test_a_cache_filled_under_autocast_continues_without_it(name):
    (ours, theirs), ids = make_pair(name), tokens(2, 7)
    stream = Stream(ours)
    with torch.autocast("cpu", BF16):
        stream(ours, ids[:, :6])
    assert_within(stream(ours, ids[:, 6:]), theirs(ids).logits[:, 6:], 5e-2)


@each_rule
@pytest.mark.parametrize("more", [1, 5])
def test_gradients_after_a_filled_cache(name, more):
    (ours, theirs), ids = make_pair(name), tokens(2, 10 + more)
    with torch.no_grad():
        cache = ours(ids[:, :9], use_cache=True).cache
    spare = copy.deepcopy(cache)
    logits = ours(ids[:, 9:-1], cache=cache).logits
    assert_within(logits, theirs(ids).logits[:, 9:-1], 1e-5)
    with torch.no_grad():
        ours(ids[:, :1], cache=cache)  # overwrites the states that the backward pass began from
    logits.square().sum().backward()
    # The untouched model has gradients only for several tokens, and if the cache stays as it is.
    spare.update_recurrent_state = lambda *_args, **_options: None
    theirs(ids[:, 9:], cache=spare).logits[:, :-1].square().sum().backward()
    for (key, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_within(mine.grad, other.grad, 1e-4, key)


@each_kind
def test_gradients_pass_through_the_cache(name):
    (ours, theirs), ids = make_pair(name), tokens(2, 9)
    stream = Stream(ours)
    logits = [stream(ours, piece) for piece in ids.split([5, 1, 3], 1)]
    with torch.no_grad():
        stream(ours, ids[:, :1])  # a step in place, which must spare what the backward pass needs
    expected = theirs(ids, use_cache=False).logits
    (torch.cat(logits, 1).square().sum() + expected.square().sum()).backward()
    for (key, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_within(mine.grad, other.grad, 1e-4, key)


@each_cached_kind
@pytest.mark.parametrize("calls", [[6, 4], [6, 1, 1, 1, 1], [10], [1, 9]], ids=str)
@pytest.mark.parametrize("padding", [0, 2])
@torch.no_grad()
def test_a_cache_that_records_its_past_rolls_back(name, calls, padding):
    (ours, theirs), ids = make_pair(name), tokens(1, 10)
    mask = (torch.arange(10) >= padding).long()[None]
    cache = transformers.DynamicCache(config=ours.config)
    cache.activate_past_recording(recurrent_states_to_keep=9)
    end = 0
    for piece in ids.split(calls, 1):
        end += piece.size(1)
        ours(piece, attention_mask=mask[:, :end], cache=cache)
    cache.crop(-3)
    logits = ours(ids[:, 7:], attention_mask=mask, cache=cache).logits
    assert_within(logits, theirs(ids[:, padding:]).logits[:, -3:], 1e-5)


@each_cached_kind
def test_assisted_generation_matches_greedy(name):
    (ours, theirs), assistant = make_pair(name), make_pair(name)[0]
    assistant.generation_config.assistant_confidence_threshold = 0.0
    assistant.generation_config.num_assistant_tokens = 3
    ids = tokens(1, 6)
    expected = generated(theirs, 8, input_ids=ids)
    assert_within(generated(ours, 8, input_ids=ids, assistant_model=assistant), expected, 1e-5)


def feed(model, rows, masks):
    """Feed padded pieces of the rows through one cache; return the logits of each row's tokens."""
    mask = torch.cat(masks, 1)
    ids = torch.zeros_like(mask).masked_scatter(mask == 1, torch.cat(rows))
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    stream, logits, end = Stream(model), [], 0
    for piece in masks:
        now = slice(end, end := end + piece.size(1))
        options = {"attention_mask": mask[:, :end], "position_ids": positions[:, now]}
        logits.append(stream(model, ids[:, now], **options))
    return torch.cat(logits, 1)[mask == 1]


# A sliding window counts padding as tokens, and qwen4_exp has a dilated convolution.
@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "qwen4_exp_text"])
@torch.no_grad()
def test_padding_anywhere_is_as_if_absent(name):
    changes = {"sliding_window": 64} if name in ("lara_mini", "recurrent_gemma") else {}
    ours, theirs = make_pair(name, **changes)
    pieces = [
        ["111111", "111000", "100000", "010110"],
        ["1", "1", "1", "0"],
        ["11", "10", "00", "01"],
        ["1", "1", "1", "1"],
        ["111", "111", "111", "111"],
    ]
    masks = [torch.tensor([list(map(int, row)) for row in piece]) for piece in pieces]
    rows = [tokens(count) for count in torch.cat(masks, 1).sum(1).tolist()]
    expected = torch.cat([theirs(row[None]).logits[0] for row in rows])
    assert_within(feed(ours, rows, masks), expected, 1e-5)


@pytest.mark.parametrize("name", ["mamba", "zamba", *OWN_STATES])
def test_padding_adds_nothing_to_the_gradients(name):
    """Nor does it count as positions, if the call gives none."""
    (ours, theirs), batch = (x.train() for x in make_pair(name)), left_padded(length=9)
    is_token = batch["attention_mask"] == 1
    logits = ours(**batch, use_cache=False).logits[is_token]
    rows = [theirs(row[row != 0][None], use_cache=False).logits[0] for row in batch["input_ids"]]
    assert_within(logits, torch.cat(rows), 1e-5)
    (logits.square().sum() + torch.cat(rows).square().sum()).backward()
    for (key, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_within(mine.grad, other.grad, 1e-4, key)


@torch.no_grad()
def test_a_dilated_convolutions_cache_is_refused_after_padding_on_the_right():
    ours, theirs = make_pair("qwen4_exp_text")
    ids, mask = tokens(1, 7), torch.tensor([[1, 1, 1, 1, 0, 0, 1]])
    out = ours(ids[:, :6], attention_mask=mask[:, :6])
    assert_within(out.logits[:, :4], theirs(ids[:, :4]).logits, 1e-5)
    with pytest.raises(ValueError, match=r"cannot continue .* is dilated, and its state holds pad"):
        ours(ids[:, 6:], attention_mask=mask, cache=out.cache)


@pytest.mark.filterwarnings("ignore:.*is deprecated and will be removed")
@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_text"])
@torch.no_grad()
def test_the_caches_older_names(name):
    (ours, theirs), ids = make_pair(name), tokens(1, 6)
    key = "cache_params" if name == "mamba2" else "past_key_values"
    options = {key: ours(ids[:, :3], use_cache=True).cache}
    with pytest.raises(ValueError, match="the cache already holds tokens"):
        ours.base_model(ids[:, 3:], seq_idx=torch.tensor([[0, 1, 1]]), **options)
    assert_within(ours(ids[:, 3:], **options).logits, theirs(ids).logits[:, 3:], 1e-5)


@pytest.mark.parametrize("in_the_config", [False, True])
def test_minimax_makes_states_of_documents_only_if_they_are_reported(in_the_config):
    model, untouched = make_pair("minimax", attn_implementation="eager")
    batch, expected = packed(untouched, [[4, 3]], "position_ids")
    results = []
    calls = our_calls(lambda: results.append(model(**batch, use_cache=False)))
    assert calls == {"gated_attention"}
    assert_within(results[0].logits, expected, 1e-5)
    model.config.output_attentions = in_the_config
    options = {} if in_the_config else {"output_attentions": True}
    reported = model(**batch, use_cache=False, **options).attentions[1]
    alone = untouched(batch["input_ids"][:, 4:], output_attentions=True).attentions[1]
    assert_within(reported, alone, 1e-5)
