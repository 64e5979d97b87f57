"""The source of four of flash-linear-attention's layers, with only its imports changed, against the
same source on plain references."""

import copy
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import fla_source
import pytest
import torch
from compat_contract import BOUNDS
from contract import BF16, F32, assert_within, short

from linattn.compat import fla

pytestmark = pytest.mark.filterwarnings("ignore:ShortConvolution is crucial")
MANUAL = Path(__file__).parents[3] / "docs" / "compat.md"
E = 16
SIZES = {"hidden_size": E, "num_heads": 2, "layer_idx": 1}
CONV = {"use_short_conv": True, "conv_size": 3, "conv_bias": True, "norm_eps": 0.1}
DELTA = CONV | {"allow_neg_eigval": True, "expand_v": 1.5}
NO_CONV = {"use_short_conv": False, "mode": "fused_recurrent"}
# Beside the defaults, these change each option that affects a layer's result.
OPTIONS = {
    "GatedDeltaNet": [
        DELTA | {"num_v_heads": 4, "output_gate_activation": "sigmoid"},
        NO_CONV | {"use_gate": False},
    ],
    "KimiDeltaAttention": [
        DELTA | {"num_v_heads": 4},
        NO_CONV | {"safe_gate": True, "lower_bound": -3.0},
    ],
    "DeltaNet": [
        DELTA | {"expand_k": 0.5, "use_gate": True, "qk_activation": "identity"},
        NO_CONV | {"use_beta": False, "qk_activation": "elu", "qk_norm": "sum"},
        {"qk_activation": "relu", "conv_size": 1},
    ],
    "GatedLinearAttention": [
        CONV | {"num_kv_heads": 1, "feature_map": "gelu", "elementwise_affine": False},
        NO_CONV | {"gate_fn": "sigmoid", "clamp_min": -0.4, "gate_logit_normalizer": 2},
        {"use_output_gate": False, "expand_k": 1, "expand_v": 2, "gate_low_rank_dim": 4},
        {"fuse_norm": False, "elementwise_affine": False, "feature_map": "sqrelu"},
    ],
}
every_layer = pytest.mark.parametrize("name", OPTIONS)
every_setting = pytest.mark.parametrize(
    ("name", "options"), [(name, x) for name in OPTIONS for x in ({}, *OPTIONS[name])], ids=short
)
# A parameter's gradient sums all tokens', which partly cancel.
GRADIENT_BOUND = 1e-4


def layers(name, device, **options):
    """The layer on linattn and on the references, with the same random parameters."""
    options |= SIZES | ({"head_dim": 8} if name in ("GatedDeltaNet", "KimiDeltaAttention") else {})
    ours, reference = (fla_source.layer(name, x)(**options) for x in (fla.__name__, "fla_in_torch"))
    with torch.no_grad():
        for key, x in reference.named_parameters():
            x.copy_(-torch.rand_like(x) if key == "A_log" else 0.3 * torch.randn_like(x))
    ours.load_state_dict(reference.state_dict())
    return ours.to(device), reference


def each_alone(reference, sequences):
    return torch.cat([reference(x[None])[0][0] for x in sequences if len(x)])


def gradients(out, layer, x, upstream):
    names, parameters = zip(*layer.named_parameters(), strict=True)
    found = torch.autograd.grad(out, [x, *parameters], upstream.to(out))
    return dict(zip(["x", *names], found, strict=True))


def assert_trains_alike(run, ours, reference, lengths):
    """`run` takes all sequences' tokens, one sequence after the other, and gives their outputs."""
    x, upstream = torch.randn(sum(lengths), E, requires_grad=True), torch.randn(sum(lengths), E)
    out, expected = run(x), each_alone(reference, x.split(lengths))
    assert_within(out, expected, BOUNDS[F32])
    actual = gradients(out, ours, x, upstream)
    for key, gradient in gradients(expected, reference, x, upstream).items():
        assert_within(actual[key], gradient, GRADIENT_BOUND, key)


def padded(x, mask):
    """The tokens where the mask keeps them, and NaN elsewhere."""
    return x.new_full((*mask.shape, E), torch.nan).index_put((mask.bool(),), x)


@every_setting
def test_training_on_a_batch(device, name, options):
    ours, reference = layers(name, device, **options)

    def run(x):
        return ours(x.view(2, 7, E).to(device))[0].flatten(0, 1)

    assert_trains_alike(run, ours, reference, [7, 7])


@every_setting
def test_training_with_an_attention_mask(device, name, options):
    ours, reference = layers(name, device, **options)
    mask = torch.tensor([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0]], device=device)

    def run(x):
        out = ours(padded(x.to(device), mask), attention_mask=mask)[0]
        assert not out[mask == 0].any()
        return out[mask == 1]

    assert_trains_alike(run, ours, reference, [3, 3])


@every_layer
def test_training_on_packed_sequences(device, name):
    """Above 64 tokens the layers call their chunked form."""
    ours, reference = layers(name, device, **OPTIONS[name][0])
    offsets = torch.tensor([0, 1, 1, 40, 66], dtype=torch.int32, device=device)

    def run(x):
        return ours(x[None].to(device), cu_seqlens=offsets)[0][0]

    assert_trains_alike(run, ours, reference, [1, 39, 26])


def in_pieces(layer, x, lengths, mask=None, cache=None):
    """As in generation, each call's mask also has the columns of the calls before it."""
    cache, outputs, end = fla.Cache() if cache is None else cache, [], 0
    for piece in x.split(lengths, 1):
        end += piece.size(1)
        so_far = None if mask is None else mask[:, :end]
        outputs.append(layer(piece, so_far, past_key_values=cache, use_cache=True)[0])
    assert cache.get_seq_length(layer.layer_idx) == end
    return torch.cat(outputs, 1)


@every_layer
def test_training_through_a_cache(device, name):
    ours, reference = layers(name, device, **OPTIONS[name][0])

    def run(x):
        return in_pieces(ours, x[None].to(device), [2, 1, 1, 3])[0]

    assert_trains_alike(run, ours, reference, [7])


@every_setting
@torch.inference_mode()
def test_decoding(device, name, options):
    ours, reference = (x.eval() for x in layers(name, device, **options))
    x, pieces = torch.randn(2, 9, E), [1, 3, 1, 1, 2, 1]
    assert_within(in_pieces(ours, x.to(device), pieces), reference(x)[0], BOUNDS[F32])
    # The second sequence starts late, and pauses. The piece of two has no token of the first.
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 0, 0, 1], [0, 0, 0, 1, 1, 0, 1, 1, 1]]).bool()
    out = in_pieces(ours, padded(x[mask], mask).to(device), pieces, mask.to(device)).cpu()
    assert_within(out[mask], each_alone(reference, x[mask].split([7, 5])), BOUNDS[F32])


@every_layer
@torch.no_grad()
def test_decoding_packed_sequences(device, name):
    ours, reference = layers(name, device, **OPTIONS[name][0])
    sequences, cache = torch.randn(9, E).split([3, 6]), fla.Cache()
    for part, offsets in ((slice(None, -1), [0, 2, 7]), (slice(-1, None), [0, 1, 2])):
        x = torch.cat([x[part] for x in sequences])[None].to(device)
        packing = {"cu_seqlens": torch.tensor(offsets, device=device)}
        out = ours.eval()(x, past_key_values=cache, use_cache=True, **packing)[0]
    expected = torch.stack([reference(x[None])[0][0, -1] for x in sequences])
    assert_within(out[0], expected, BOUNDS[F32])


@every_layer
@pytest.mark.parametrize("autocasts", [False, True], ids=["cast", "autocast"])
def test_bfloat16(device, name, autocasts):
    ours, reference = layers(name, device, **OPTIONS[name][0])
    x, dtype = torch.randn(2, 9, E), F32 if autocasts else BF16
    with torch.autocast(device, BF16, enabled=autocasts):
        out = ours.to(dtype)(x.to(device, dtype))[0]
        with torch.no_grad():
            decoded = in_pieces(ours.eval(), x.to(device, dtype), [7, 1, 1])
    for y in (out, decoded):
        assert y.dtype == BF16
        assert_within(y, reference(x)[0], 2 * BOUNDS[BF16])  # the projections round too
    out.sum().backward()
    assert all(x.grad.dtype == dtype and x.grad.isfinite().all() for x in ours.parameters())


@every_layer
@torch.no_grad()
def test_flas_own_cache_serves_too_and_holds_the_same(name):
    layer, x = layers(name, "cpu", **OPTIONS[name][0])[0].eval(), torch.randn(3, 6, E)
    caches = [fla.Cache(), fla_source.with_imports_changed("models/cache_utils.py").Cache()]
    order, outputs = torch.tensor([2, 2, 0]), []
    for cache in caches:
        in_pieces(layer, x[:, :5], [4, 1], cache=cache)
        cache.reorder_cache(order)
        outputs.append(layer(x[order, 5:], past_key_values=cache, use_cache=True)[0])
    assert torch.equal(*outputs)
    assert_within(outputs[0], layer(x)[0][order, 5:], BOUNDS[F32])
    torch.testing.assert_close(*map(list, caches), rtol=0, atol=0)
    for cache in caches:
        cache.reset()
        assert (cache.get_seq_length(1), fla.get_layer_cache(layer, cache)) == (0, None)


@torch.no_grad()
def test_a_layer_and_its_cache_can_be_copied_and_pickled():
    layer = layers("GatedLinearAttention", "cpu", **CONV, feature_map="gelu", gate_fn="silu")[0]
    x, cache = torch.randn(1, 4, E), fla.Cache()
    layer(x[:, :3], past_key_values=cache, use_cache=True)
    stored = pickle.dumps((layer, cache))
    assert not re.search(rb"linattn[\w.]*\._", stored)
    for twin, its_cache in (pickle.loads(stored), copy.deepcopy((layer, cache))):
        out = twin(x[:, 3:], past_key_values=its_cache, use_cache=True)[0]
        assert_within(out, layer(x)[0][:, 3:], BOUNDS[F32])


WITHOUT_THEIR_PACKAGES = """
import importlib, sys
sys.modules.update(dict.fromkeys(["fla", "triton", "transformers"]))  # importing them now fails
import torch
from linattn.compat.fla import Cache

for file, name in (x.split(":") for x in sys.argv[1:]):
    layer = getattr(importlib.import_module(file), name)(hidden_size=16, num_heads=2, layer_idx=0)
    x, mask, cache = torch.randn(2, 66, 16), torch.arange(66) >= torch.tensor([[0], [3]]), Cache()
    out = layer(x, attention_mask=mask)[0]
    out.sum().backward()
    with torch.no_grad():
        layer.eval()(x[:, :-1], mask[:, :-1], past_key_values=cache, use_cache=True)
        last = layer(x[:, -1:], mask, past_key_values=cache, use_cache=True)[0]
    torch.testing.assert_close(last, out[:, -1:], rtol=1e-4, atol=1e-4)
    print(name)
"""


def test_the_manuals_command_frees_the_files_of_fla_and_triton(tmp_path):
    (command,) = re.findall(r"^(sed .*) \S+\.py$", MANUAL.read_text(), re.MULTILINE)
    files = {name: fla_source.package() / fla_source.layer_file(name) for name in OPTIONS}
    for file in files.values():
        shutil.copy(file, tmp_path)
    subprocess.run(f"{command} *.py", shell=True, cwd=tmp_path, check=True)
    for file in files.values():
        lines = zip(*(x.read_text().split("\n") for x in (file, tmp_path / file.name)), strict=True)
        assert all(old == new or old.lstrip().startswith("from fla.") for old, new in lines)
    arguments = [f"{file.stem}:{name}" for name, file in files.items()]
    program = [sys.executable, "-c", WITHOUT_THEIR_PACKAGES, *arguments]
    result = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == list(OPTIONS), result.stderr
