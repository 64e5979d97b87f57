"""Linearized models against a plain definition: logits, gradients, caches and generation."""

import copy
import pickle

import pytest
import torch
import transformers
from contract import assert_within
from tiny_models import our_calls
from torch.utils._python_dispatch import TorchDispatchMode

from linattn.integrations.transformers import linearize

WINDOW, SINKS, FEATURES = 5, 2, 6
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SHARED = SIZES | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "gpt2": SIZES | {"scale_attn_by_inverse_layer_idx": True},
    "llama": SHARED,
    "qwen2": SHARED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": SHARED | {"head_dim": 16},
    "mistral": SHARED | {"sliding_window": 12},
}
families = pytest.mark.parametrize("name", FAMILIES)


def softmax_model(name="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **FAMILIES.get(name, SHARED) | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def small(model, **options):
    sizes = {"window": WINDOW, "sinks": SINKS, "num_features": FEATURES}
    return linearize(model, **sizes | options)


def converted(name="llama", softmax_layers=(), **changes):
    """With a random linear part that weighs about as much as the window."""
    model = small(softmax_model(name, **changes), softmax_layers=softmax_layers)
    for key, x in model.state_dict().items():
        if ".linattn." in key:
            x.copy_(torch.randn_like(x) * 0.3 + key.endswith("spread") * 2)
    return model


def tokens(rows=2, length=20):
    return torch.randint(2, 50, (rows, length), generator=torch.Generator().manual_seed(1))


def plain_weights(saved, q, k, scale):
    """Every weight, from the tensors as they are saved. This also pins what those mean."""
    group = q.size(1) // k.size(1)
    query_at, key_at = torch.arange(q.size(2))[:, None], torch.arange(k.size(2))
    is_near = (query_at - key_at < WINDOW) | (key_at < SINKS)
    far = 0.0
    if saved:
        k = k - saved["key_mean"]
        a, b = (
            x / saved[f"{side}_map.spread"] @ saved[f"{side}_map.weight"]
            + saved[f"{side}_map.bias"]
            for side, x in (("query", q - saved["query_mean"]), ("key", k))
        )
        key_features = (b[..., :-1].softmax(3) * b[..., -1:].exp()).repeat_interleave(group, 1)
        far = saved["log_weight"].exp()[:, None, None] * (a.exp() @ key_features.mT)
    near = (scale * q @ k.repeat_interleave(group, 1).mT).exp()
    weights = torch.where(is_near, near, far).tril()
    return weights / weights.sum(3, keepdim=True)


def plain_attention(layer, q, k, v, _mask, scaling, sliding_window=None, **_):
    group = q.size(1) // k.size(1)
    if hasattr(layer, "linattn"):
        weights = plain_weights(layer.linattn.state_dict(keep_vars=True), q, k, scaling)
    else:
        seen = torch.ones(q.size(2), q.size(2)).tril().triu(1 - (sliding_window or q.size(2)))
        weights = (scaling * q @ k.repeat_interleave(group, 1).mT + seen.log()).softmax(3)
    return (weights @ v.repeat_interleave(group, 1)).transpose(1, 2), None


def plain(model):
    """A float64 copy on the plain definition, for whole rows without padding."""
    transformers.AttentionInterface.register("plain_hybrid", plain_attention)
    model = copy.deepcopy(model).double()
    for module in model.modules():
        module._forward_pre_hooks.clear()
    del model.base_model._linattn_hook
    model.config._attn_implementation = "plain_hybrid"
    model.config.use_cache = model.generation_config.use_cache = False
    return model


def cache_size(cache):
    return sum(x.numel() for layer in cache.layers for x in layer.state)


@families
@pytest.mark.parametrize("softmax_layers", [(), [-1]])
def test_logits_and_gradients(name, softmax_layers):
    ours, ids = converted(name, softmax_layers), tokens()
    theirs = plain(ours)
    actual, expected = ours(ids, labels=ids), theirs(ids, labels=ids)
    assert_within(actual.logits, expected.logits, 1e-5)
    (actual.loss + expected.loss).backward()
    for (key, x), y in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert_within(x.grad, y.grad, 1e-4, key, norm=y.grad.norm() + 1e-3)


@families
def test_a_window_over_everything_is_the_untouched_model(name):
    model, ids = softmax_model(name), tokens(length=11)
    expected = model(ids).logits
    assert_within(linearize(model, window=11)(ids).logits, expected, 1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_before_fit_it_is_the_window_with_its_sinks(name):
    bare, ids = small(softmax_model(name), num_features=0), tokens()
    assert bare.state_dict().keys() == softmax_model(name).state_dict().keys()
    for model in (bare, small(softmax_model(name))):
        assert_within(model(ids).logits, plain(bare)(ids).logits, 1e-5)


def test_a_layer_with_a_short_sliding_window_is_kept():
    layers = converted("qwen2").model.layers
    assert [hasattr(x.self_attn, "linattn") for x in layers] == [True, False]


@families
@pytest.mark.parametrize("softmax_layers", [(), [0]])
@torch.no_grad()
def test_a_cache_continues_with_any_number_of_tokens(name, softmax_layers):
    model, ids, cache = converted(name, softmax_layers), tokens(), transformers.DynamicCache()
    if softmax_layers:
        cache = transformers.DynamicCache(config=model.config)
    parts = [model(x, cache=cache).logits for x in ids.split([1, 1, 9, 1, 1, 6, 1], 1)]
    assert_within(torch.cat(parts, 1), plain(model)(ids).logits, 1e-5)
    assert cache.get_seq_length() == 20


@torch.no_grad()
def test_the_cache_has_a_constant_size_and_steps_in_place():
    model = converted()
    short, long = (model(tokens(length=n)).cache for n in (1, 60))
    assert cache_size(short) == cache_size(long)
    state = long.layers[0].state
    assert our_calls(lambda: model(tokens(length=1), cache=long)) == {"windowed_decode_step"}
    assert long.layers[0].state is state


def test_gradients_pass_through_a_cache_that_is_stepped_afterwards():
    model, ids = converted(), tokens()
    cache, weight = model(ids[:, :-1]).cache, model.get_input_embeddings().weight
    last = model(ids[:, -1:], cache=cache).logits
    with torch.no_grad():
        model(ids[:, :1], cache=cache)
    actual, expected = (
        torch.autograd.grad(x[:, -1].sum(), weight)[0] for x in (last, model(ids).logits)
    )
    assert_within(actual, expected, 1e-5)


@torch.no_grad()
def test_a_cache_can_be_copied_repeated_selected_and_reset():
    model, ids = converted(), tokens()
    expected = model(ids).logits
    with torch.inference_mode():
        cache = model(ids[:, :-1]).cache
    other = copy.deepcopy(cache)
    assert_within(model(ids[:, -1:], cache=cache).logits, expected[:, -1:], 1e-5)
    other.batch_repeat_interleave(2)
    other.batch_select_indices(torch.tensor([2]))
    assert_within(model(ids[1:, -1:], cache=other).logits, expected[1:, -1:], 1e-5)
    other.reset()
    assert torch.equal(model(ids, cache=other).logits, expected)


@families
@pytest.mark.parametrize("how", [{}, {"do_sample": True}, {"num_beams": 3}], ids=str)
def test_generation(name, how):
    model, results = converted(name), []
    for candidate in (model, plain(model)):
        torch.manual_seed(0)
        results.append(candidate.generate(tokens(length=6), max_new_tokens=9, **how))
    assert torch.equal(*results)


@families
@pytest.mark.parametrize("softmax_layers", [(), [1]])
def test_left_padded_rows_generate_as_if_alone(name, softmax_layers):
    model, ids = converted(name, softmax_layers), tokens(length=12)
    mask = (torch.arange(12) >= torch.tensor([[0], [9]])).long()
    options = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
    together = torch.stack(model.generate(ids * mask, attention_mask=mask, **options).logits)
    alone = torch.stack(model.generate(ids[1:, 9:], **options).logits)
    assert_within(together[:, 1:], alone, 1e-5)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
@pytest.mark.parametrize("softmax_layers", [(), [1]])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_documents_are_kept_apart(name, softmax_layers, use_cache):
    model, ids, lengths = converted(name, softmax_layers), tokens(), [[14, 6], [3, 8, 9]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    actual = model(ids, position_ids=positions, use_cache=use_cache).logits
    alone = [model(x[None]).logits[0] for x in ids.flatten().split(lengths[0] + lengths[1])]
    assert_within(actual.flatten(0, 1), torch.cat(alone), 1e-5)


class Largest(TorchDispatchMode):
    """Finds the number of elements in the largest result of any operator."""

    size = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        results = result if isinstance(result, tuple | list) else [result]
        self.size = max([self.size, *(x.numel() for x in results if torch.is_tensor(x))])
        return result


def test_nothing_quadratic_is_built():
    model, ids, steps = converted("mistral"), tokens(1, 400), torch.arange(400)[None]
    with Largest() as largest:
        model(ids, attention_mask=steps > 3)
        model(ids, position_ids=steps % 300, use_cache=False)
    assert largest.size == 400 * 50  # the logits


@pytest.mark.parametrize(
    ("rows", "packed", "use_cache"), [(1, True, False), (1, True, True), (72, False, False)]
)
def test_no_state_is_made_unless_it_can_be_continued(rows, packed, use_cache):
    model, ids = small(softmax_model(), window=1024), tokens(rows, 288 // rows)
    marks = {"position_ids": torch.arange(288)[None] % 4} if packed else {}
    with Largest() as largest:
        model(ids, use_cache=use_cache, **marks).logits.sum().backward()
    assert largest.size == 288 * 50  # the logits


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_")
def test_training_with_checkpointing_and_dropout():
    model, ids, gradients = converted("gpt2").train(), tokens(), []
    for switch in (model.gradient_checkpointing_disable, model.gradient_checkpointing_enable):
        switch()
        model.zero_grad()
        torch.manual_seed(0)
        model(ids, labels=ids, use_cache=False).loss.backward()
        gradients.append(torch.cat([x.grad.flatten() for x in model.parameters()]))
    assert_within(*gradients, 1e-6)


@torch.no_grad()
def test_attention_dropout_is_used_and_unbiased():
    model, outputs = converted(attention_dropout=0.3), []
    model.model.layers[0].self_attn.register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    model.eval()(tokens(1))
    model.train()(tokens(1).expand(400, -1))
    exact, dropped = outputs
    assert (dropped[0] - exact).norm() > 0.2 * exact.norm()
    assert_within(dropped.mean(0, keepdim=True), exact, 0.06)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 0.01), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_half_precision(dtype, bound, autocast):
    model, ids, cache = converted(), tokens(), transformers.DynamicCache()
    expected = plain(model)(ids).logits
    model.to(torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        parts = [model(x, cache=cache).logits for x in ids.split([18, 1, 1], 1)]
    assert parts[-1].dtype == dtype
    assert cache.layers[0].state.kv.dtype == torch.float32
    assert_within(torch.cat(parts, 1), expected, bound)


def test_copies_stay_converted_and_other_models_stay_as_they_are():
    first, ids = softmax_model(), tokens()
    second, third = (type(first)(first.config).eval() for _ in range(2))
    before = third(ids).logits
    expected = small(first)(ids).logits
    small(second, window=9)
    assert torch.equal(third(ids).logits, before)
    assert not hasattr(third.config, "linattn")
    for model in (first, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert torch.equal(model(ids).logits, expected)
