"""Each row and each document gets the result that it would get alone, or the call is refused."""

import os
import random

import pytest
import torch
import transformers
from contract import assert_within
from random_batches import FORMS, Batch, draw_calls
from test_linearize import converted
from tiny_models import make_pair

CASES = int(os.environ.get("LINATTN_CASES", 40))
RECURRENT = ["mamba2", "mamba", "rwkv", "xlstm"]
HYBRIDS = ["qwen3_5_text", "kimi_linear", "bamba", "falcon_h1", "jamba", "zamba", "minimax"]
SLIDING = ["lara_mini", "recurrent_gemma", "linearized qwen2"]
INDEXED = ["qwen4_text", "glm5_next_text"]
DILATED = "qwen4_exp_text"
LINEARIZED = ["linearized llama", "linearized gpt2", "linearized llama 0"]


def model_and_reference(name):
    """A number after a linearized family's name is a layer that keeps softmax."""
    if not name.startswith("linearized"):
        return make_pair(name)
    _, family, *kept = name.split()
    model = converted(family, softmax_layers=map(int, kept))
    return model, model


def may_be_refused(name, batch, calls):
    """The limits that the manual states."""
    is_packed, is_padded = batch.starts.any(), not batch.is_token.all()
    if is_packed and batch.starts[:, calls[0][1] :].any():
        return True
    if is_packed and len(calls) > 1 and name not in RECURRENT:
        return True
    if name in INDEXED:
        return is_packed and (is_padded or len(batch.ids) > 1)
    if name == DILATED:
        return is_packed or batch.has_gap or (is_padded and len(calls) > 1)
    return name in SLIDING and batch.has_gap


def run(model, batch, form, calls, rng):
    keyword = "state" if model.config.model_type == "rwkv" else "cache"
    use_cache, cache, logits = len(calls) > 1 or rng.random() < 0.5, None, []
    if use_cache and model.config.model_type == "recurrent_gemma":  # which returns none
        cache = transformers.DynamicCache(config=model.config)
    for first, end in calls:
        options = batch.marks(form, first, end) | {keyword: cache, "use_cache": use_cache}
        out = rng.choice([model, model.forward])(batch.ids[:, first:end], **options)
        cache = out.get(keyword, cache)
        logits.append(out.logits)
    return torch.cat(logits, 1)[batch.is_token]


@pytest.mark.parametrize("name", [*RECURRENT, *HYBRIDS, *SLIDING, *INDEXED, DILATED, *LINEARIZED])
@torch.no_grad()
def test_random_batches(name):
    model, reference = model_and_reference(name)
    computed = 0
    for seed in range(CASES):
        rng = random.Random(f"{name} {seed}")
        batch, form = Batch.draw(rng), FORMS[seed % len(FORMS)]
        calls = draw_calls(rng, batch.ids.size(1))
        if form == "cu_seq_lens_q" and batch.starts[:, calls[0][1] :].any():
            calls = [(0, batch.ids.size(1))]  # offsets cannot say that a call starts a document
        case = f"seed {seed}, {form}, {calls}, {batch.numbers.tolist()}"
        try:
            logits = run(model, batch, form, calls, rng)
        except ValueError as error:
            if not (str(error).startswith("linattn: ") and may_be_refused(name, batch, calls)):
                pytest.fail(f"{case}: {error}")
            continue
        assert_within(logits, batch.alone(reference), 2e-5, case)
        computed += 1
    assert computed >= CASES // 4
