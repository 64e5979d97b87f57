"""A linearized model on a device, against the same model on the CPU."""

import copy

import pytest
import torch
import transformers
from contract import BF16, F32, assert_within, single_and_half
from test_linearize import converted, small, softmax_model, tokens

from linattn.integrations.transformers import compare, fit, linearize, load

LOGITS = {F32: 1e-5, BF16: 0.08}  # as on the CPU
some_families = pytest.mark.parametrize("name", ["gpt2", "mistral"])


def on_device_and_exact(model, device, dtype=F32):
    return copy.deepcopy(model).to(device, dtype), model.double()


def moved(batch, device):
    return {name: x.to(device) for name, x in batch.items()}


@some_families
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_logits_and_gradients(device, name, layout):
    model, exact = on_device_and_exact(converted(name, softmax_layers=[1]), device)
    ids, places = tokens(), torch.arange(20)
    batch = {"input_ids": ids, "labels": ids}
    if layout == "padded":
        batch["attention_mask"] = (places < torch.tensor([[20], [13]])).long()
    else:
        batch["position_ids"] = places % torch.tensor([[14], [8]])
    actual, expected = model(**moved(batch, device)), exact(**batch)
    assert_within(actual.logits, expected.logits, LOGITS[F32])
    actual.loss.backward()
    expected.loss.backward()
    for (key, x), y in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert_within(x.grad, y.grad, 1e-4, key, norm=y.grad.norm() + 1e-3)


def test_the_added_modules_are_initialised_after_to_empty(device):
    model = softmax_model("llama")
    own = set(model.state_dict())
    linearize(model.model, window=3)
    expected = {key: x.clone() for key, x in model.state_dict().items() if key not in own}
    for x in model.to_empty(device=device).state_dict().values():
        x.fill_(7)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert any(key.endswith("settings") for key in expected)
    for key, x in expected.items():
        assert torch.equal(model.state_dict()[key].cpu(), x), key


@single_and_half
@torch.no_grad()
def test_a_cache_continues_with_steps_and_longer_pieces(device, dtype):
    model, exact = on_device_and_exact(converted(), device, dtype)
    ids, cache = tokens(), transformers.DynamicCache()
    parts = [model(x.to(device), cache=cache).logits for x in ids.split([9, 1, 1, 8, 1], 1)]
    assert_within(torch.cat(parts, 1), exact(ids).logits, LOGITS[dtype])


@some_families
@pytest.mark.parametrize("num_beams", [1, 3])
def test_generation_from_padded_prompts(device, name, num_beams):
    model, exact = on_device_and_exact(converted(name), device)
    mask = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    batch = {"input_ids": tokens(length=12) * mask, "attention_mask": mask}
    options = {"max_new_tokens": 5, "num_beams": num_beams}
    actual = model.generate(**moved(batch, device), **options)
    assert torch.equal(actual.cpu(), exact.generate(**batch, **options))


def test_a_model_is_converted_fitted_compared_and_saved_where_it_is(device, tmp_path):
    model, rows = small(softmax_model().to(device)), tokens(12, 32)  # the rows stay on the CPU
    before = compare(model, rows[8:])[0].output_error
    fit(model, rows[:8], steps=5, progress=False)
    after = compare(model, rows[8:])[0].output_error
    assert after.mean() < 0.9 * before.mean()
    assert {x.device.type for x in model.state_dict().values()} == {device}

    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert_within(model(rows.to(device)).logits, loaded(rows).logits, LOGITS[F32])
    assert_within(after, compare(loaded, rows[8:])[0].output_error, 1e-4)
