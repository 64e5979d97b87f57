"""What users have stored must open in every later release. Never rewrite a file in stored/.

pin_release.py writes a release's folder, and says what is in it. 0.2.0 also has models that it
accelerated without the kernels package, and under transformers 5.24.
"""

import io
import json
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import interface
import pinned
import pytest
import torch
from contract import assert_within, script
from pin_release import run
from torch.utils._pytree import tree_flatten, tree_map_only

from linattn import State, WindowState
from linattn.feature_maps import Learned, RandomFeatures, Taylor
from linattn.integrations import transformers as integration
from linattn.nn import GatedRMSNorm, LinearAttention, ShortConvolution, WindowedAttention

STORED = Path(__file__).parents[1] / "stored"
RELEASES = sorted(x.parent for x in STORED.glob("*/calls.pt"))
FILES = [release / name for release in RELEASES for name in torch.load(release / "calls.pt")]
MODELS = [x for x in FILES if x.name.startswith(("accelerated_", "linearized."))]
OBJECTS = sorted(STORED.glob("*/objects.pickle"))
# 0.2.0 decoded wrongly in a MiniMax whose first layer is recurrent, since its cache had no length.
# That call must give what the same model gives without a cache.
STORED_WRONG = {("0.2.0/accelerated_minimax.pickle", "generate")}
NO_CACHE = {"use_cache": False}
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


# 0.2.0 counted a row's padding among its positions, on which a fitted model depends.
COUNTED_PADDING = {"0.2.0/linearized.pickle", "0.2.0/linearized.pretrained"}


def file_id(file):
    return str(file.relative_to(STORED))


def load(file):
    if file.suffix == ".pt2":
        return torch.export.load(file).module()
    if file.suffix == ".jit":
        if not hasattr(getattr(torch, "jit", None), "load"):
            pytest.skip("this torch has no TorchScript")
        return torch.jit.load(file)
    if file.suffix == ".pretrained":
        return integration.load(file)
    return torch.load(file, weights_only=False)


def without_counted_padding(model, arguments, stored):
    """The stored logits, with each padded row's as it gets them alone. At the positions that they
    were stored for, the model must still give the stored ones."""
    for row, mask in enumerate(arguments.get("attention_mask", ())):
        columns = mask.nonzero()[:, 0]
        ids, kept = arguments["input_ids"][row, columns][None], (row, columns.cpu())
        assert_within(model(ids, position_ids=columns[None]).logits[0], stored[kept], 1e-5)
        stored[kept] = model(ids).logits[0].cpu()
    return stored


def check_calls(module, file, device):
    """Repeat the stored calls. The arguments are compared too, since steps update a state.

    A stored program must leave the very rows that it left. A pickled layer runs today's step, whose
    ring may stand elsewhere.
    """
    for method, arguments, *expected in torch.load(file.with_name("calls.pt"))[file.name]:
        arguments = tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), arguments)
        with torch.no_grad():
            if (file_id(file), method) in STORED_WRONG:
                stored, expected[0] = expected[0], run(module, method, arguments | NO_CACHE)
                assert not torch.equal(stored, expected[0].cpu())
            if file_id(file) in COUNTED_PADDING and method == "__call__":
                expected[0] = without_counted_padding(module, arguments, expected[0])
            actual = [run(module, method, arguments), arguments]
        if method == "step_" and file.suffix == ".pickle" and hasattr(module, "sinks"):
            for state in (arguments[1], expected[1][1]):
                for field, ordered in zip(state, state.in_order(module.sinks), strict=True):
                    field.copy_(ordered)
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
    pickled = file.with_suffix(".pickle")
    check_calls(script(load(pickled)), pickled, "cpu")


@pytest.mark.parametrize("name", ["windowed", "windowed_sinks", "windowed_learned"])
@torch.no_grad()
def test_a_program_without_the_ring_never_misreads_a_turned_state(name):
    layer, program = (load(STORED / "0.2.0" / f"{name}.{kind}") for kind in ("pickle", "jit"))
    x = torch.randn(2, 9, pinned.E)
    expected, state = layer(x), layer.step(x[:, :5])[1]
    layer.step_(x[:, 5:6], state)
    assert_within(program.step(x[:, 6:], state)[0], expected[:, 6:], 1e-5)
    if name == "windowed_learned":  # its program takes the key that leaves from a fixed row
        before = state.clone()
        with pytest.raises(RuntimeError, match=r"pass state\.in_order\(\)"):
            program.step_(x[:, 6:7], state)
        assert all(map(torch.equal, state, before))
        state = state.in_order()
    for t, module in enumerate((program, program, layer), 6):
        assert_within(module.step_(x[:, t : t + 1], state), expected[:, t : t + 1], 1e-5)


@pytest.mark.parametrize("file", sorted(STORED.glob("*/state_dicts.pt")), ids=file_id)
def test_a_new_layer_takes_a_stored_state_dict(file):
    layers = pinned.layers()
    for name, state_dict in torch.load(file).items():
        layers[name][0].load_state_dict(state_dict)
        check_calls(layers[name][0], file.with_name(f"{name}.pickle"), "cpu")


@pytest.mark.parametrize("name", pinned.BLOCKS)
def test_a_block_pickled_with_torchs_submodules_gets_ours(name):
    layer, new = load(STORED / "0.2.0" / f"{name}.pickle"), pinned.layers()[name][0]
    assert (type(layer.conv1d), type(layer.norm)) == (ShortConvolution, GatedRMSNorm)
    assert (repr(layer), layer.conv_size) == (repr(new), new.conv_size)


@pytest.mark.parametrize("file", MODELS, ids=file_id)
def test_a_stored_model_still_runs_on_our_kernels_when_pickled_again(file):
    again = pickle.dumps(load(file), protocol=2)
    assert set(re.findall(rb"linattn\.[\w.]+", again)) <= {b"linattn._pickles"}
    model = pickle.loads(again)
    with torch.profiler.profile(acc_events=True) as profile:
        check_calls(model, file, "cpu")
    assert any(event.name.startswith("linattn::") for event in profile.events())


def test_a_pickle_names_each_public_thing_by_its_public_name():
    for name, x in interface.public_things(methods=False).items():
        if callable(x):
            assert not re.search(rb"linattn[\w.]*\._", pickle.dumps(x, protocol=2)), name


@pytest.mark.parametrize("file", OBJECTS, ids=file_id)
def test_pickled_functions_and_classes_are_todays(file):
    today = interface.public_things(methods=False)
    today["linattn.compat.fla.fused_chunk_gla"] = today["linattn.compat.fla.chunk_gla"]  # its alias
    assert [name for name, x in load(file)["public"].items() if x is not today[name]] == []


@pytest.mark.parametrize("file", OBJECTS, ids=file_id)
@torch.no_grad()
def test_a_linearized_models_pickled_cache_and_reports(file):
    model, stored = load(file.with_name("linearized.pickle")), load(file)
    ids = stored["ids"]
    continued = model(ids[:, -1:], cache=stored["cache"]).logits
    assert_within(continued, model(ids).logits[:, -1:], 1e-5)
    errors = integration.compare(model, ids)[0].output_error
    assert_within(stored["reports"][0].output_error, errors, 1e-4)


def test_pickles_open_in_a_process_that_has_not_imported_linattn():
    program = "import sys, torch\nfor x in sys.argv[1:]: torch.load(x, weights_only=False)"
    files = [x for x in MODELS if x.suffix == ".pickle"]
    subprocess.run([sys.executable, "-c", program, *reversed(files), *OBJECTS], check=True)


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
    names = [name.replace("::", ".") + ".default" for name in schemas]
    assert names
    assert [name for name in names if name.encode() not in programs] == []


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
