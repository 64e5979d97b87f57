"""An installation of transformers that linattn cannot work with is refused by name."""

import pickle
from pathlib import Path

import pytest
import torch
import transformers
from contract import assert_within
from tiny_models import make_model, make_pair, packed, tokens

from linattn.integrations.transformers import accelerate, compare, fit, linearize, load

FIRST_PICKLE = Path(__file__).parents[1] / "stored" / "0.1.0" / "accelerated_mamba2.pickle"


@pytest.mark.parametrize("version", ["5.24.1", "5.9.0", "4.57.0.dev0"])
def test_an_older_transformers_is_refused_by_its_version(version, monkeypatch, tmp_path):
    model, ids = make_model("mamba2"), tokens(1, 4)
    monkeypatch.setattr("transformers.__version__", version)
    for call in (
        lambda: accelerate(model),
        lambda: linearize(model),
        lambda: fit(model, ids),
        lambda: compare(model, ids),
        lambda: load(tmp_path),
        lambda: torch.load(FIRST_PICKLE, weights_only=False),
    ):
        with pytest.raises(ImportError, match=f"transformers 5.25 or newer, but {version} is"):
            call()
    assert b"linattn" not in pickle.dumps(model)


@pytest.mark.parametrize("version", ["5.25.0", "5.100.0.dev0", "6.0.0"])
def test_a_newer_transformers_is_taken(version, monkeypatch):
    model = make_model("mamba2")
    monkeypatch.setattr("transformers.__version__", version)
    assert b"linattn" in pickle.dumps(accelerate(model))


def test_accelerate_needs_the_kernels_package(monkeypatch):
    model = make_model("mamba2")
    monkeypatch.setattr(transformers.utils, "is_kernels_available", lambda: False)
    with pytest.raises(ImportError, match="needs the kernels package"):
        accelerate(model)


def test_indexed_attention_refuses_packed_documents_before_5_26(monkeypatch):
    ours, theirs = make_pair("glm5_next_text")
    monkeypatch.setattr("transformers.utils.__version__", "5.25.1")
    batch, expected = packed(theirs, [[7]], "seq_idx")
    assert_within(ours(**batch).logits, expected, 1e-5)
    with pytest.raises(ValueError, match=r"indexed attention needs transformers 5\.26"):
        ours(**packed(theirs, [[4, 3]], "seq_idx")[0])


@torch.no_grad()
def test_the_check_of_that_version_compiles():
    ours, theirs = make_pair("qwen4_text")
    batch, expected = packed(theirs, [[7], [7]], "position_ids")
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert_within(compiled(**batch, use_cache=False).logits, expected, 1e-5)
