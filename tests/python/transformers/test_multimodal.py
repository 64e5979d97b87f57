"""Positions after an image, which transformers keeps on the model and not in the cache."""

import copy

import pytest
import torch
import transformers
from contract import assert_within
from tiny_models import CONFIGS, VISION, generated, tokens

from linattn.integrations.transformers import accelerate

IMAGE, START, END = 55, 57, 58


@pytest.fixture
def models():
    """An accelerated Qwen3.5 with its vision tower, and an untouched one."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
    text = CONFIGS["qwen3_5_text"] | {"vocab_size": 60}
    text |= {"rope_parameters": rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
    vision = VISION | {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
    ids = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **ids)
    untouched = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        yield accelerate(copy.deepcopy(untouched)), untouched


class Prompt:
    """Text around an image of 9 tokens, which takes 3 positions."""

    def __init__(self):
        self.ids = torch.cat([tokens(1, 3), torch.tensor([[START, *[IMAGE] * 9, END, 7]])], 1)
        self.pixels = torch.randn(36, 12)

    def __call__(self, *more):
        ids = torch.cat([self.ids, *more], 1)
        image = {"pixel_values": self.pixels, "image_grid_thw": torch.tensor([[1, 6, 6]])}
        return image | {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()}


def test_two_conversations_in_turn(models):
    (model, untouched), prompt, text, more = models, Prompt(), tokens(1, 5), tokens(1, 2)
    without_image, with_image = model(text).cache, model(**prompt()).cache
    expected = untouched(torch.cat([text, more], 1)).logits[:, -2:]
    assert_within(model(more, cache=without_image).logits, expected, 1e-5)
    generated(model, 1, input_ids=text)
    expected = untouched(**prompt(more)).logits[:, -2:]
    assert_within(model(more, cache=with_image).logits, expected, 1e-5)


def test_generating_a_second_turn(models):
    (model, untouched), prompt, more = models, Prompt(), tokens(1, 4)
    cache, ids = model(**prompt()).cache, prompt(more)["input_ids"]
    logits = generated(model, 1, input_ids=ids, attention_mask=torch.ones_like(ids), cache=cache)
    assert_within(logits[0], untouched(**prompt(more)).logits[:, -1], 1e-5)


@pytest.mark.parametrize("use_cache", [True, False])
def test_generating_after_padding_on_the_right(models, use_cache):
    (model, untouched), prompt = models, Prompt()
    mask = (torch.arange(18) < 15)[None].long()
    logits = generated(model, 3, **prompt(tokens(1, 3)), attention_mask=mask, use_cache=use_cache)
    assert_within(logits, generated(untouched, 3, **prompt()), 1e-5)


@pytest.mark.parametrize("lengths", [[8], [3, 5]])
def test_embeddings_after_a_call_with_an_image(models, lengths):
    (model, untouched), ids = models, tokens(1, 8)
    model(**Prompt()())
    mask = torch.repeat_interleave(torch.tensor(lengths))[None] + 1
    logits = model(inputs_embeds=model.get_input_embeddings()(ids), attention_mask=mask).logits
    assert_within(logits, torch.cat([untouched(x).logits for x in ids.split(lengths, 1)], 1), 1e-5)
