"""flash-linear-attention's own layers on linattn.compat. test_compat_layers.py runs this file.

Their norms, rotations and token shifts are Triton kernels, which run in Triton's interpreter.
"""

import contextlib
import sys
from collections import Counter
from pathlib import Path

import fla.layers
import fla_source
import pytest
import torch
from contract import assert_within
from fla.layers.simple_gla import SimpleGatedLinearAttention
from fla.layers.yoco import YOCOGatedRetention
from fla.models.cache_utils import Cache
from triton.runtime.autotuner import Autotuner

from linattn import compat

OURS = {
    name: getattr(module, name)
    for module in (compat.fla, compat.mamba_ssm, compat.causal_conv1d)
    for name in module.__all__
}
LENGTH = 66  # most layers take their chunked form from 65 tokens on
LAYER = {"hidden_size": 16, "layer_idx": 0}
HEADS = LAYER | {"num_heads": 2}
DELTA = HEADS | {"head_dim": 8}
SHARED = DELTA | {"num_v_heads": 4}
# Each layer's options, and its modes beside the default.
LAYERS = {
    fla.layers.Comba: (SHARED, []),
    fla.layers.DeltaNet: (HEADS, []),
    fla.layers.GatedDeltaNet: (SHARED | {"allow_neg_eigval": True}, []),
    fla.layers.GatedDeltaNet2: (SHARED, []),
    fla.layers.GatedDeltaProduct: (DELTA, []),
    fla.layers.GatedLinearAttention: (HEADS, []),
    fla.layers.HGRNAttention: (LAYER, []),
    fla.layers.HGRN2Attention: (LAYER | {"expand_ratio": 8}, []),
    fla.layers.KimiDeltaAttention: (SHARED | {"safe_gate": True, "lower_bound": -3.0}, []),
    fla.layers.LightNetAttention: (LAYER | {"expand_ratio": 8}, []),
    fla.layers.LinearAttention: (
        HEADS | {"feature_map": "relu", "do_feature_map_norm": True},
        ["fused_chunk"],
    ),
    fla.layers.MomAttention: (DELTA | {"num_memories": 2, "shared_mem": True}, []),
    fla.layers.MultiScaleRetention: (HEADS, ["fused_chunk", "parallel"]),
    fla.layers.PrecondGatedDeltaNet: (SHARED, []),
    fla.layers.PrecondKDA: (DELTA, []),
    fla.layers.RodimusAttention: (LAYER | {"expand_ratio": 8}, []),
    fla.layers.RWKV6Attention: (HEADS, []),
    fla.layers.RWKV7Attention: (LAYER | {"head_dim": 8, "num_hidden_layers": 2}, []),
    SimpleGatedLinearAttention: (HEADS, []),
    YOCOGatedRetention: (HEADS, []),
}
by_name = {"ids": lambda x: getattr(x, "__name__", None)}


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    def untuned(self, *arguments, **options):
        return self.fn.run(*arguments, **options | self.configs[0].all_kwargs())

    for tuner in (Autotuner, *Autotuner.__subclasses__()):
        monkeypatch.setattr(tuner, "run", untuned)
    monkeypatch.setattr(torch.cpu, "device", contextlib.nullcontext, raising=False)


@contextlib.contextmanager
def one_import_changed(kind):
    """Swap our functions in, and check that the layer makes each call that its file has."""
    module, lines = sys.modules[kind.__module__], set()

    def recorded(name):
        def function(*arguments, **options):
            lines.add((name, sys._getframe(1).f_lineno))
            return OURS[name](*arguments, **options)

        return function

    with pytest.MonkeyPatch.context() as patch:
        for name in OURS.keys() & vars(module).keys():
            patch.setattr(module, name, recorded(name))
        for owner in (fla.modules.ShortConvolution.__module__, "fla.modules.causal_conv1d"):
            for name in ("causal_conv1d", "causal_conv1d_update"):
                patch.setattr(sys.modules[owner], name, getattr(compat.fla, name))
        yield lines
    file = Path(module.__file__).stem
    written = {name: n for (own, name), n in fla_source.layer_calls().items() if own == file}
    assert Counter(name for name, _ in lines if name in written) == written


def make(kind, options):
    layer = kind(**options).eval()
    with torch.no_grad():  # some start from zeros
        for parameter in layer.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return layer


def in_pieces(layer, x, lengths):
    cache = Cache()
    pieces = [layer(y, past_key_values=cache, use_cache=True)[0] for y in x.split(lengths, 1)]
    return torch.cat(pieces, 1)


@pytest.mark.parametrize("kind", LAYERS, **by_name)
@torch.no_grad()
def test_modes_caches_and_packing_agree(kind):
    (options, modes), x = LAYERS[kind], torch.randn(1, LENGTH, 16)
    with one_import_changed(kind):
        layer = make(kind, options)
        whole = layer(x)[0]
        assert_within(in_pieces(layer, x, [LENGTH - 3, 2, 1]), whole, 2e-5)
        packed = layer(torch.cat([x[:, :3], x[:, :2]], 1), cu_seqlens=torch.tensor([0, 3, 5]))[0]
        assert_within(packed, torch.cat([whole[:, :3], whole[:, :2]], 1), 2e-5)
        for layer.mode in modes:
            assert_within(layer(x)[0], whole, 2e-5)
        if kind in (fla.layers.GatedLinearAttention, fla.layers.HGRN2Attention):
            layer.mode = "fused_chunk"  # in which they drop cu_seqlens
            with pytest.raises(NotImplementedError, match="linattn: fused_chunk_gla is not"):
                layer(x, cu_seqlens=torch.tensor([0, 3, LENGTH]))


@pytest.mark.parametrize(
    "kind", [fla.layers.BasedLinearAttention, fla.layers.ReBasedLinearAttention], **by_name
)
@torch.no_grad()
def test_the_modes_of_based_agree(kind):
    x = torch.randn(1, 9, 16)
    with one_import_changed(kind):
        # ReBased gives its eps to the parallel mode alone.
        layer = make(
            kind, {"hidden_size": 16, "num_heads": 2, "num_key_value_heads": 2, "eps": 1e-10}
        )
        expected = layer(x)
        for layer.mode in ("chunk", "fused_chunk"):
            assert_within(layer(x), expected, 1e-4)


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize(
    ("kind", "options", "slow", "calls"),
    [
        (fla.layers.Mamba, {"intermediate_size": 24}, "slow_forward", 3),
        (fla.layers.Mamba2, {"head_dim": 8, "chunk_size": 4}, "torch_forward", 3),
    ],
    **by_name,
)
@torch.no_grad()
def test_the_fast_path_of_mamba_equals_the_plain_one(kind, options, slow, calls, backend):
    x = torch.randn(2, 9, 16)
    with one_import_changed(kind) as lines:
        layer = make(kind, LAYER | options | {"state_size": 4, "backend": backend})
        expected = layer(x)[0]
        setattr(layer, slow, layer.cuda_kernels_forward)
        assert_within(in_pieces(layer, x, [7, 1, 1]), expected, 2e-5)
        assert_within(layer.train()(x)[0], expected, 2e-5)
    assert len({name for name, _ in lines} & set(compat.mamba_ssm.__all__)) == calls
