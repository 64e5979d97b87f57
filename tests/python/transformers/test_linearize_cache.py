"""What a linearized model's cache refuses, with softmax layers in any place."""

import copy
import pickle

import pytest
import torch
import transformers
from test_linearize import converted, small, softmax_model, tokens

LAYERS = {"num_hidden_layers": 3}
SLIDING_FIRST = {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
MODELS = {
    "converted": ("llama", [], LAYERS),
    "first kept": ("llama", [0], LAYERS),
    "middle kept": ("llama", [1], LAYERS),
    "last converted": ("llama", [0, 1], LAYERS),
    "first sliding": ("qwen2", [], LAYERS | SLIDING_FIRST),
}
every_layout = pytest.mark.parametrize("layout", MODELS)


def refused_operations(model, name, kept, changes):
    """Pairs of a part of the error's message and a function of the cache."""
    ids, untouched = tokens(length=3), softmax_model(name, **changes)
    other_window = small(copy.deepcopy(untouched), softmax_layers=kept, window=6, sinks=1)
    other_layers = small(copy.deepcopy(untouched), softmax_layers=[*kept, 2])
    assisted = {"assistant_model": untouched, "max_new_tokens": 4}
    return [
        ("be cropped", lambda cache: cache.crop(-5)),
        ("be cropped", lambda cache: cache.crop(5)),
        ("be cropped", lambda cache: cache.activate_past_recording()),
        ("(?i)assisted", lambda cache: model.generate(tokens(1, 24), cache=cache, **assisted)),
        ("be offloaded", lambda cache: cache.offload(2)),
        ("a softmax layer cannot use", lambda cache: untouched(ids, cache=cache)),
        ("with other options", lambda cache: other_window(ids, cache=cache)),
        ("with other options", lambda cache: other_layers(ids, cache=cache)),
        ("a batch of 1, since it holds a batch of 2", lambda cache: model(ids[:1], cache=cache)),
        ("out of range", lambda cache: cache.reorder_cache(torch.tensor([-1, 0]))),
        ("no attribute 'to'", lambda cache: cache.reorder_cache([1, 0])),
        ("out of bounds", lambda cache: cache.batch_select_indices(torch.tensor([2]))),
    ]


@every_layout
@pytest.mark.parametrize("origin", ["the model", "no config", "a pickle"])
@torch.no_grad()
def test_a_refusal_leaves_the_cache_untouched(layout, origin):
    name, kept, changes = MODELS[layout]
    model = converted(name, kept, **changes)
    cache = model(tokens(), cache=transformers.DynamicCache() if origin == "no config" else None)
    cache = pickle.loads(pickle.dumps(cache.cache)) if origin == "a pickle" else cache.cache
    expected = model(tokens(length=4), cache=copy.deepcopy(cache)).logits
    for cause, operation in refused_operations(model, name, kept, changes):
        with pytest.raises((ValueError, IndexError, AttributeError), match=cause):
            operation(cache)
    cache.crop(0)
    assert torch.equal(model(tokens(length=4), cache=cache).logits, expected)


@every_layout
@pytest.mark.parametrize("rows", [slice(1, 2), [-1], torch.tensor([False, True])], ids=str)
@torch.no_grad()
def test_every_layer_selects_the_same_rows(layout, rows):
    name, kept, changes = MODELS[layout]
    model, ids = converted(name, kept, **changes), tokens()
    cache = model(ids[:, :-1]).cache
    cache.batch_select_indices(rows)
    actual = model(ids[1:, -1:], cache=cache).logits
    torch.testing.assert_close(actual, model(ids[1:]).logits[:, -1:])


@torch.no_grad()
def test_a_first_softmax_layer_is_guarded_in_one_compiled_graph():
    model = converted(softmax_layers=[0])
    cache = torch.compile(model, backend="eager", fullgraph=True)(tokens()).cache
    with pytest.raises(ValueError, match="be cropped"):
        cache.crop(-5)
    assert cache.get_seq_length() == 20


@every_layout
@pytest.mark.parametrize("is_filled", [False, True])
def test_the_cache_of_an_interrupted_call_is_refused(layout, is_filled):
    def interrupt(*_):
        raise KeyboardInterrupt

    name, kept, changes = MODELS[layout]
    model, cache = converted(name, kept, **changes), transformers.DynamicCache()
    if is_filled:
        model(tokens(), cache=cache)
    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(tokens(), cache=cache)
    with pytest.raises(ValueError, match="different numbers of tokens"):
        model(tokens(), cache=cache)
    cache.reset()
    assert torch.equal(model(tokens(), cache=cache).logits, model(tokens()).logits)
