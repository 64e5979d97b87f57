"""Measuring, fitting, saving and loading a linearized model."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from contract import assert_within
from test_linearize import (
    SINKS,
    WINDOW,
    converted,
    families,
    plain,
    small,
    softmax_model,
    tokens,
)

from linattn.integrations.transformers import compare, fit, load
from linattn.integrations.transformers._linearize import fitting

QUICK = {"steps": 2, "layer_steps": 2, "progress": False}


def first_attention(model, ids):
    """``[rows, T, heads, D]``, the input of the first layer's output projection."""
    seen, layer = [], next(x for x in model.modules() if hasattr(x, "scaling"))
    projection = layer.c_proj if hasattr(layer, "c_proj") else layer.o_proj
    with projection.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(ids)
    return seen[0].unflatten(2, (4, -1))


def first_errors(model, teacher, ids):
    ours, theirs = (first_attention(x, ids).double() for x in (model, teacher))
    return ((ours - theirs).square().sum((0, 1, 3)) / theirs.square().sum((0, 1, 3))).sqrt()


@torch.no_grad()
def divergence(model, teacher, ids):
    ours, theirs = (x(ids).logits.float().log_softmax(2) for x in (model, teacher))
    return (theirs.exp() * (theirs - ours)).sum(2).mean()


def same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_compare_measures_options_or_the_models_own_conversion(name):
    teacher, ids = softmax_model(name), tokens()
    bare, hybrid = small(softmax_model(name), num_features=0), converted(name, [1])
    reports = compare(teacher, ids, window=WINDOW, sinks=SINKS, feature_map=None)
    assert list(reports) == [0, 1]
    assert f"{reports[1].output_error[3]:.3f}" in str(reports).splitlines()[2]
    assert_within(reports[0].output_error, first_errors(plain(bare), teacher, ids), 1e-4)
    assert_within(compare(bare, ids)[1].output_error, reports[1].output_error, 1e-6)
    reports = compare(hybrid, ids)
    assert list(reports) == [0]
    assert_within(reports[0].output_error, first_errors(plain(hybrid), teacher, ids), 1e-4)
    assert max(x.output_error.max() for x in compare(teacher, ids, window=20).values()) < 1e-5


def test_compare_leaves_padding_out_and_refuses_what_the_model_sets():
    model, ids = softmax_model(), tokens(1)
    padded = compare(model, ids, attention_mask=torch.arange(20)[None] < 15)
    assert_within(padded[1].output_error, compare(model, ids[:, :15])[1].output_error, 1e-5)
    with pytest.raises(TypeError, match="softmax_scale cannot be given"):
        compare(model, ids, softmax_scale=1.0)
    with pytest.raises(ValueError, match="layer 0's sliding_window, 12"):
        compare(softmax_model("mistral"), ids)


@families
def test_fit_brings_unseen_rows_closer_to_softmax(name):
    teacher, model, rows = softmax_model(name), small(softmax_model(name)), tokens(44, 32)
    before = divergence(model, teacher, rows[40:])
    fit(model, rows[:40], steps=10, progress=False)
    assert divergence(model, teacher, rows[40:]) < 0.85 * before
    assert all(torch.equal(x, model.state_dict()[key]) for key, x in teacher.state_dict().items())


def test_a_second_fit_continues_and_labels_lower_the_loss():
    model, ids = fit(small(softmax_model()), tokens(1), **QUICK), tokens(1)
    before = model(ids, labels=ids).loss
    fit(model, ids, steps=0, layer_steps=5, progress=False)
    assert model(ids, labels=ids).loss == before
    fit(model, ids, steps=15, label_weight=1.0, progress=False)
    assert model(ids, labels=ids).loss < before - 0.2


def test_fit_follows_its_seed_however_the_layers_are_grouped(monkeypatch):
    first, second, third = (small(softmax_model("gpt2")).train() for _ in range(3))
    random_state = torch.get_rng_state()
    fit(first, tokens(), **QUICK)
    monkeypatch.setattr(fitting, "_RECORDED_BYTES", 0)
    with torch.inference_mode():
        fit(second, tokens(), **QUICK)
    fit(third, tokens(), **QUICK, seed=1)
    assert same_weights(first, second)
    assert not same_weights(first, third)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_fit_shows_its_progress(capsys):
    fit(small(softmax_model()), tokens(), **QUICK)
    assert capsys.readouterr().err == ""
    fit(small(softmax_model()), tokens(), steps=2)
    shown = capsys.readouterr().err
    assert all(x in shown for x in ("each layer: 100%", "12/12", "all layers: 100%", "loss="))


def test_an_interrupted_fit_restores_flags_and_dtypes():
    def flags():
        parameters = [(x.requires_grad, x.dtype, x.grad) for x in model.parameters()]
        return parameters, [x.training for x in model.modules()], model.config._attn_implementation

    def interrupt(*_):
        raise KeyboardInterrupt

    model = small(softmax_model().bfloat16()).train()
    model.model.layers[0].eval().requires_grad_(False)
    before = flags()
    for module in (model.model.norm, model.lm_head):  # in the teacher's pass, then in a step
        with module.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            fit(model, tokens(), **QUICK)
        assert flags() == before
    fit(model, tokens(), **QUICK)
    assert flags() == before
    assert model(tokens()).logits.isfinite().all()


def test_what_fit_refuses():
    model = small(softmax_model())
    for cause, target, ids, options in [
        ("call linearize first", softmax_model(), tokens(), {}),
        ("num_features is 0", small(softmax_model(), num_features=0), tokens(), {}),
        ("language-modelling head", model.model, tokens(), {}),
        ("at least 9 tokens", model, tokens(length=8), {}),
        (r"shape \[rows, T\]", model, tokens()[0], {}),
        ("int64 tensor, got list", model, [[1, 2]], {}),
        ("steps must", model, tokens(), {"steps": -1}),
        ("learning_rate must", model, tokens(), {"learning_rate": 0.0}),
        ("label_weight must", model, tokens(), {"label_weight": 2.0}),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            fit(target, ids, **options)
    assert same_weights(model, small(softmax_model()))


@families
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_model_loads_exactly(name, dtype, tmp_path):
    model, ids = converted(name, [1]).to(dtype), tokens()
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    loaded = load(tmp_path)
    assert type(loaded) is type(model)
    assert same_weights(loaded, model)
    if dtype == torch.float32:  # to() also rounds the rotary frequencies, which are not saved
        assert torch.equal(loaded(ids).logits, model(ids).logits)


def test_the_stored_format(tmp_path):
    converted(softmax_layers=[0]).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["linattn"] == {
        "version": 1,
        "window": 5,
        "sinks": 2,
        "num_features": 6,
        "layers": {"1": [4, 2, 8]},
        "modules": {"1": "model.layers.1.self_attn"},
    }
    assert load(tmp_path, dtype="float64").model.layers[1].self_attn.linattn.key_mean.itemsize == 8
    config["linattn"]["version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format version 2"):
        load(tmp_path)


def test_a_folder_is_never_misread(tmp_path):
    untouched, model, ids = softmax_model(), converted(), tokens()
    untouched.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds no linearized model"):
        load(tmp_path)
    model.save_pretrained(tmp_path, state_dict=untouched.state_dict())
    with pytest.raises(ValueError, match="lacks 18 weights"):
        load(tmp_path)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"transformers\.load"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids)
    original = type(model).from_pretrained(tmp_path, attn_implementation="sdpa")
    assert torch.equal(original(ids).logits, untouched(ids).logits)


def test_the_config_is_looked_for_where_the_weights_are(tmp_path, monkeypatch):
    converted().save_pretrained(tmp_path / "part")
    where = {"cache_dir": tmp_path, "force_download": False, "local_files_only": True}
    where |= {"proxies": {}, "revision": "main", "subfolder": "part", "token": False}
    assert {*where, "tqdm_class"} == set(transformers.utils.hub.DownloadKwargs.__annotations__)
    spy = mock.Mock(wraps=transformers.AutoConfig.from_pretrained)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", spy)
    load(tmp_path, **where)
    assert spy.call_args_list[0] == mock.call(tmp_path, trust_remote_code=False, **where)


def test_the_example(tmp_path, monkeypatch, capsys):
    words = {f"w{n}": n for n in range(50)}
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    softmax_model().save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(f"w{n}" for n in tokens(1, 200)[0].tolist()))
    examples = Path(__file__).parents[3] / "examples"
    options = ["--length=32", "--window=5", "--steps=2", f"--save={tmp_path / 'out'}"]
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), str(tmp_path / "text"), *options])
    runpy.run_path(examples / "linearize.py", run_name="__main__")
    assert "| fitted hybrid |" in capsys.readouterr().out
    assert load(tmp_path / "out").config.linattn["window"] == 5
