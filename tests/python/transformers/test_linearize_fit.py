"""Measuring, fitting, saving and loading a linearized model."""

import copy
import json
import pickle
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
from torch.optim.optimizer import register_optimizer_step_post_hook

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


@pytest.mark.parametrize("first_pad", [0, 6, 15])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_compare_measures_a_padded_row_as_if_alone(name, first_pad):
    model, ids, mask = converted(name), tokens(1), torch.ones(1, 20, dtype=torch.bool)
    mask[0, first_pad : first_pad + 5] = False
    padded, alone = compare(model, ids, attention_mask=mask), compare(model, ids[mask][None])
    assert_within(padded[1].output_error, alone[1].output_error, 1e-5)


def test_what_compare_refuses():
    model, ids = softmax_model(), tokens(1)
    with pytest.raises(ValueError, match="attention_mask must hold only 0 and 1"):
        compare(model, ids, attention_mask=torch.arange(20)[None] // 10 + 1)
    with pytest.raises(ValueError, match=r"attention_mask must have shape \[1, 20\], got list"):
        compare(model, ids, attention_mask=[[1] * 20])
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
    fit(model, ids, steps=0, progress=False)
    assert model(ids, labels=ids).loss == before
    fit(model, ids, steps=15, layer_steps=0, label_weight=1.0, progress=False)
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


@pytest.fixture
def optimiser_steps():
    """A list that gains an item with each step of any optimiser."""
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        yield steps


@pytest.mark.parametrize("last_step", [1, 3, 5])  # in each layer's stage 1, and in stage 2
@pytest.mark.parametrize("is_second", [False, True])
def test_a_fit_after_an_interrupted_one_is_the_uninterrupted_fit(
    last_step, is_second, optimiser_steps
):
    def interrupt(*_):
        if len(optimiser_steps) == last_step:
            raise KeyboardInterrupt

    model = small(softmax_model())
    if is_second:
        fit(model, tokens(), **QUICK)
    before = copy.deepcopy(model)
    optimiser_steps.clear()
    with register_optimizer_step_post_hook(interrupt), pytest.raises(KeyboardInterrupt):
        fit(model, tokens(), **QUICK)
    assert same_weights(model, before)
    assert model.config.linattn == before.config.linattn
    assert same_weights(fit(model, tokens(), **QUICK), fit(before, tokens(), **QUICK))


def test_stage_1_makes_the_steps_that_are_asked_for_or_missing(optimiser_steps, tmp_path):
    def layer_steps(model, **options):
        optimiser_steps.clear()
        fit(model, tokens(), progress=False, **options)
        return (len(optimiser_steps) - options["steps"]) / 2

    model = small(softmax_model())
    assert [layer_steps(model, steps=n) for n in (1, 1, 3)] == [3, 0, 6]
    before = compare(model, tokens())[0].output_error.mean()
    assert layer_steps(model, steps=0, layer_steps=10) == 10
    assert compare(model, tokens())[0].output_error.mean() < before
    model.save_pretrained(tmp_path)
    assert layer_steps(load(tmp_path), steps=7) == 2
    other = small(softmax_model())
    other.load_state_dict(model.state_dict())
    assert layer_steps(other, steps=0) == 0
    assert same_weights(other, model)


def test_a_first_fit_starts_anew_whatever_training_did_to_the_maps():
    model = small(softmax_model())
    for name, x in model.named_parameters():
        if ".linattn." in name:
            x.data.mul_(1e-4).add_(0.1)
    fresh = small(softmax_model())
    assert same_weights(fit(model, tokens(), **QUICK), fit(fresh, tokens(), **QUICK))


def forbid_a_token(model):
    def forbid(_module, _args, output):
        output.logits = output.logits.index_fill(2, torch.tensor([0]), -torch.inf)

    model.register_forward_hook(forbid)


@pytest.mark.parametrize(
    ("name", "changes", "change"),
    [
        ("granite", {"logits_scaling": 0.25}, None),
        ("cohere", {"logit_scale": 3.0}, None),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": 0.5}, None),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.2}, None),
        ("llama", {}, forbid_a_token),
    ],
)
def test_the_loss_is_that_of_the_models_own_logits(name, changes, change, monkeypatch):
    teacher, ids, losses = softmax_model(name, **changes), tokens(1), []
    if change:
        change(teacher)
    model = fit(small(copy.deepcopy(teacher)), ids, **QUICK)
    first = WINDOW + SINKS
    ours, theirs = (x(ids).logits[0, first:-1].log_softmax(1) for x in (model, teacher))
    divergence = (theirs.exp() * (theirs - ours)).nan_to_num().sum(1).mean()
    cross_entropy = torch.nn.functional.nll_loss(ours, ids[0, first + 1 :])
    monkeypatch.setattr(fitting, "descend", lambda _, loss_at, *__: losses.append(loss_at(0)) or ())
    for weight in (0.0, 1.0):
        fit(model, ids, steps=1, layer_steps=0, label_weight=weight, progress=False)
    torch.testing.assert_close(losses, [divergence, cross_entropy], rtol=1e-3, atol=0)


def test_what_fit_refuses():
    model = small(softmax_model())
    for cause, target, ids, options in [
        ("call linearize first", softmax_model(), tokens(), {}),
        ("num_features is 0", small(softmax_model(), num_features=0), tokens(), {}),
        ("language-modelling head", model.model, tokens(), {}),
        ("at least 9 tokens", model, tokens(length=8), {}),
        (r"shape \[rows, T\]", model, tokens()[0], {}),
        ("int64 tensor, got list", model, [[1, 2]], {}),
        ("from 0 to 49, got -100", model, tokens().where(tokens() > 9, -100), {}),
        ("offloaded layers", small(softmax_model()).to("meta"), tokens(), {}),
        ("seed must", model, tokens(), {"seed": None}),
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


@pytest.mark.parametrize("name", ["gpt2", "opt"])  # OPT has a model within its backbone
@pytest.mark.parametrize("linearized", ["whole", "backbone"])
@pytest.mark.parametrize("saved", ["whole", "backbone"])
def test_any_part_is_linearized_and_any_is_saved(name, linearized, saved, tmp_path):
    whole = softmax_model(name, **{"ffn_dim": 32} if name == "opt" else {})
    parts = {"whole": whole, "backbone": whole.base_model}
    small(parts[linearized], softmax_layers=[0])
    model = parts[saved]
    fit(whole, tokens(), **QUICK)
    assert list(compare(whole, tokens())) == [1]
    expected = model(tokens())[0]
    for folder, options in (("one", {}), ("shards", {"max_shard_size": "20KB", "variant": "a"})):
        model.save_pretrained(tmp_path / folder, **options)
        model = load(tmp_path / folder, variant=options.get("variant"))
        assert type(model) is type(parts[saved])
        assert same_weights(model, parts[saved])
        assert torch.equal(model(tokens())[0], expected)


def test_a_backbone_without_a_linear_part_is_saved_in_another_model(tmp_path):
    model = softmax_model()
    model.model = small(softmax_model().model, num_features=0)
    model.load_state_dict(softmax_model().state_dict())
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(tokens()).logits, model(tokens()).logits)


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
    original.save_pretrained(tmp_path / "again")  # its config still has the old settings
    with pytest.raises(ValueError, match="holds no linearized model"):
        load(tmp_path / "again")
    small(original.model, window=9)
    original.save_pretrained(tmp_path / "again")
    assert torch.equal(load(tmp_path / "again")(ids).logits, original(ids).logits)
    untouched.save_pretrained(tmp_path, state_dict=model.state_dict())
    with pytest.raises(ValueError, match="but not its options"):
        load(tmp_path)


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
