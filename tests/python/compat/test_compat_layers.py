"""Each call that flash-linear-attention's layers make, from their source on linattn.compat."""

import contextlib
import re
import sys
from collections import Counter
from pathlib import Path

import fla_source
import pytest
import torch
from contract import assert_within

from linattn import compat

pytestmark = pytest.mark.filterwarnings("ignore:According to Bo", "ignore:The correction_factor")
MANUAL = (Path(__file__).parents[3] / "docs" / "compat.md").read_text()
LENGTH = 66  # most layers take their chunked form from 65 tokens on
LAYER = {"hidden_size": 16, "layer_idx": 0}
HEADS = LAYER | {"num_heads": 2}
DELTA = HEADS | {"head_dim": 8}
SHARED = DELTA | {"num_v_heads": 4}
# Each layer's options, and its modes beside the default.
LAYERS = {
    "Comba": (SHARED, []),
    "DeltaNet": (HEADS, []),
    "GatedDeltaNet": (SHARED | {"allow_neg_eigval": True}, []),
    "GatedDeltaNet2": (SHARED, []),
    "GatedDeltaProduct": (DELTA, []),
    "GatedLinearAttention": (HEADS, []),
    "HGRNAttention": (LAYER, []),
    "HGRN2Attention": (LAYER | {"expand_ratio": 8}, []),
    "KimiDeltaAttention": (SHARED | {"safe_gate": True, "lower_bound": -3.0}, []),
    "LightNetAttention": (LAYER | {"expand_ratio": 8}, []),
    "LinearAttention": (
        HEADS | {"feature_map": "relu", "do_feature_map_norm": True},
        ["fused_chunk"],
    ),
    "MomAttention": (DELTA | {"num_memories": 2, "shared_mem": True}, []),
    "MultiScaleRetention": (HEADS, ["fused_chunk", "parallel"]),
    "PrecondGatedDeltaNet": (SHARED, []),
    "PrecondKDA": (DELTA, []),
    "RodimusAttention": (LAYER | {"expand_ratio": 8}, []),
    "RWKV6Attention": (HEADS, []),
    "RWKV7Attention": (LAYER | {"head_dim": 8, "num_hidden_layers": 2}, []),
    "SimpleGatedLinearAttention": (HEADS, []),
    "YOCOGatedRetention": (HEADS, []),
}
# These import something else that linattn lacks, such as a rotation or a feature map.
WITH_STAND_INS = {"BasedLinearAttention", "LinearAttention", "MomAttention", "MultiScaleRetention"}
WITH_STAND_INS |= {"PrecondGatedDeltaNet", "ReBasedLinearAttention", "RodimusAttention"}
WITH_STAND_INS |= {"RWKV6Attention", "RWKV7Attention", "YOCOGatedRetention"}


@contextlib.contextmanager
def making_every_call(name):
    """Gives the layer's class and the calls so far, and checks that it makes all of its file's."""
    kind = fla_source.layer(
        name, "fla_stand_ins" if name in WITH_STAND_INS else compat.fla.__name__
    )
    module, lines = sys.modules[kind.__module__], set()
    file = Path(module.__file__).stem
    written = {name: n for (own, name), n in fla_source.layer_calls().items() if own == file}

    def recorded(name, function):
        def call(*arguments, **options):
            lines.add((name, sys._getframe(1).f_lineno))
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in {*written, *compat.mamba_ssm.__all__} & vars(module).keys():
            patch.setattr(module, name, recorded(name, getattr(module, name)))
        yield kind, lines
    assert Counter(name for name, _ in lines if name in written) == written


def make(kind, options):
    layer = kind(**options).eval()
    with torch.no_grad():  # some start from zeros
        for parameter in layer.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return layer


def in_pieces(layer, x, lengths):
    cache = compat.fla.Cache()
    pieces = [layer(y, past_key_values=cache, use_cache=True)[0] for y in x.split(lengths, 1)]
    return torch.cat(pieces, 1)


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_modes_caches_and_packing_agree(name):
    (options, modes), x = LAYERS[name], torch.randn(1, LENGTH, 16)
    with making_every_call(name) as (kind, _):
        layer = make(kind, options)
        whole = layer(x)[0]
        assert_within(in_pieces(layer, x, [LENGTH - 3, 2, 1]), whole, 2e-5)
        packed = layer(torch.cat([x[:, :3], x[:, :2]], 1), cu_seqlens=torch.tensor([0, 3, 5]))[0]
        assert_within(packed, torch.cat([whole[:, :3], whole[:, :2]], 1), 2e-5)
        for layer.mode in modes:
            assert_within(layer(x)[0], whole, 2e-5)
        if name in ("GatedLinearAttention", "HGRN2Attention"):
            layer.mode = "fused_chunk"  # in which they drop cu_seqlens
            with pytest.raises(NotImplementedError, match="linattn: fused_chunk_gla is not"):
                layer(x, cu_seqlens=torch.tensor([0, 3, LENGTH]))


@pytest.mark.parametrize("name", ["BasedLinearAttention", "ReBasedLinearAttention"])
@torch.no_grad()
def test_the_modes_of_based_agree(name):
    x = torch.randn(1, 9, 16)
    with making_every_call(name) as (kind, _):
        # ReBased gives its eps to the parallel mode alone.
        layer = make(
            kind, {"hidden_size": 16, "num_heads": 2, "num_key_value_heads": 2, "eps": 1e-10}
        )
        expected = layer(x)
        for layer.mode in ("chunk", "fused_chunk"):
            assert_within(layer(x), expected, 1e-4)


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize(
    ("name", "options", "slow", "calls"),
    [
        ("Mamba", {"intermediate_size": 24}, "slow_forward", 3),
        ("Mamba2", {"head_dim": 8, "chunk_size": 4}, "torch_forward", 3),
    ],
)
@torch.no_grad()
def test_the_fast_path_of_mamba_equals_the_plain_one(name, options, slow, calls, backend):
    x = torch.randn(2, 9, 16)
    with making_every_call(name) as (kind, lines):
        layer = make(kind, LAYER | options | {"state_size": 4, "backend": backend})
        expected = layer(x)[0]
        setattr(layer, slow, layer.cuda_kernels_forward)
        assert_within(in_pieces(layer, x, [7, 1, 1]), expected, 2e-5)
        assert_within(layer.train()(x)[0], expected, 2e-5)
    assert len({name for name, _ in lines} & set(compat.mamba_ssm.__all__)) == calls


def test_the_manual_counts_the_calls_and_names_each_recurrence():
    calls = fla_source.layer_calls()
    running = set(compat.fla.__all__) - {"fused_chunk_gla"}
    accepted = sum(count for (_, name), count in calls.items() if name in running)
    assert f"{accepted} of the {calls.total()} calls" in MANUAL
    covered, refused = MANUAL.split("## What is refused")
    for name in {name for _, name in calls} | set(compat.fla.__all__):
        stem = re.sub(r"^(fused_)?(mul_)?(chunk|recurrent|parallel)_", "", name)
        assert f"`{stem}`" in (covered if name in compat.fla.__all__ else refused), name
