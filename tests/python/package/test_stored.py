"""What users have stored must open in every later release. Never rewrite a file in stored/.

pin_release.py writes a release's folder, and says what is in it.
"""

import io
import json
import re
import zipfile
from pathlib import Path

import pytest
import torch
from contract import assert_within, script
from torch.utils._pytree import tree_flatten, tree_map_only

from linattn import State, WindowState
from linattn.feature_maps import Learned, RandomFeatures, Taylor
from linattn.nn import LinearAttention, WindowedAttention

STORED = Path(__file__).parents[1] / "stored"
RELEASES = sorted(x.parent for x in STORED.glob("*/calls.pt"))
FILES = [release / name for release in RELEASES for name in torch.load(release / "calls.pt")]
SOURCE_PATH = re.compile(
    rb'(?<![\w.])/(?:[\w.-]+/)+[\w.-]+\.(?:py|cpp|h)\b|site-packages|File \\?"'
)
LAYERS = {
    "random": lambda: LinearAttention(8, 2, is_causal=True, feature_map=RandomFeatures(4, 6)),
    "taylor": lambda: LinearAttention(8, 2, is_causal=True, feature_map=Taylor(4, 2)),
    "window": lambda: WindowedAttention(8, 2, window=3, feature_map=Learned(2, 4, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_stored_layer_continues_from_its_stored_state(name):
    stored = torch.load(STORED / "version_1.pt")[name]
    layer = LAYERS[name]()
    layer.load_state_dict(stored["state_dict"])
    assert type(stored["state"]) is (WindowState if name == "window" else State)
    assert_within(layer.step(stored["x"], stored["state"])[0], stored["y"], 1e-5)


def file_id(file):
    return str(file.relative_to(STORED))


def load(file):
    if file.suffix == ".pt2":
        return torch.export.load(file).module()
    if file.suffix == ".jit":
        if not hasattr(getattr(torch, "jit", None), "load"):
            pytest.skip("this torch has no TorchScript")
        return torch.jit.load(file)
    if file.name.startswith("accelerated_"):
        pytest.importorskip("transformers", "5.27")
    return torch.load(file, weights_only=False)


def check_calls(module, file, device):
    """Repeat the stored calls. The arguments are compared too, since steps update a state."""
    for method, arguments, *expected in torch.load(file.with_name("calls.pt"))[file.name]:
        arguments = tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), arguments)
        with torch.no_grad():
            result = getattr(module, method)(*arguments)
        actual = [getattr(result, "logits", result), arguments]
        for x, wanted in zip(tree_flatten(actual)[0], tree_flatten(expected)[0], strict=True):
            if isinstance(wanted, torch.Tensor):
                assert x.dtype == wanted.dtype
                finite = (y.nan_to_num(torch.nan, neginf=-1.0) for y in (x, wanted))  # masks
                assert_within(*finite, 1e-5, method)
            else:
                assert x == wanted


@pytest.mark.parametrize("file", [x for x in FILES if x.suffix != ".pt2"], ids=file_id)
def test_a_stored_module_gives_its_stored_results(device, file):
    check_calls(load(file).to(device), file, device)


@pytest.mark.parametrize("file", [x for x in FILES if x.suffix == ".pt2"], ids=file_id)
def test_an_exported_program_gives_its_stored_results(file):
    check_calls(load(file), file, "cpu")  # its graph names the device


@pytest.mark.parametrize("file", [x for x in FILES if x.suffix == ".jit"], ids=file_id)
def test_a_pickled_layer_can_still_be_scripted(file):
    check_calls(script(load(file.with_suffix(".pickle"))), file, "cpu")


@pytest.mark.parametrize("file", [x for x in FILES if "accelerated_" in x.name], ids=file_id)
def test_a_pickled_model_is_still_accelerated(file):
    model = load(file)
    with torch.profiler.profile(acc_events=True) as profile:
        check_calls(model, file, "cpu")
    assert any(event.name.startswith("linattn::") for event in profile.events())


def contents(file):
    """The bytes of a file, or of all in an archive, which may hold further archives."""
    if not zipfile.is_zipfile(file):
        file.seek(0)
        return file.read()
    with zipfile.ZipFile(file) as archive:
        parts = (
            x.encode() + b"\n" + contents(io.BytesIO(archive.read(x))) for x in archive.namelist()
        )
        return b"\n".join(parts)


def unpacked(path):
    return contents(io.BytesIO(path.read_bytes()))


@pytest.mark.parametrize("release", RELEASES, ids=file_id)
def test_the_exported_programs_name_every_operator(release):
    programs = b"".join(map(unpacked, release.glob("*.pt2")))
    schemas = json.loads((release / "interface.json").read_text())["schemas"]
    on_tensors = [name.replace("::", ".") for name, x in schemas.items() if "Tensor" in x]
    assert on_tensors
    assert [name for name in on_tensors if name.encode() not in programs] == []


def test_no_stored_file_holds_a_source_path():
    for file in filter(Path.is_file, STORED.rglob("*")):
        assert not SOURCE_PATH.findall(unpacked(file)), file_id(file)


@pytest.mark.parametrize("how", ["script", "export"])
def test_a_source_path_would_be_found(how, tmp_path):
    layer, file = LinearAttention(8, 2, is_causal=True), tmp_path / "layer.pt2"
    if how == "script":
        script(layer).save(file)
    else:
        torch.export.save(torch.export.export(layer, (torch.zeros(1, 2, 8),)), file)
    assert SOURCE_PATH.search(unpacked(file))
