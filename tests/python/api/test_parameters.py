"""The modules' parameters and buffers: all are initialised, and all can learn in half precision."""

import pickle

import pytest
import torch
from contract import BF16, F16, F32, F64, assert_within, short
from layers import BLOCKS, LAYERS, E

from linattn import feature_maps, nn
from linattn.feature_maps import Learned, RandomFeatures, Taylor

MODULES = {
    "RandomFeatures": lambda **like: RandomFeatures(32, 64, **like),
    "Taylor": lambda **like: Taylor(32, 8, **like),
    "Learned": lambda **like: Learned(2, 32, 16, **like),
    "GatedRMSNorm": lambda **like: nn.GatedRMSNorm(8, **like),
    "ShortConvolution": lambda **like: nn.ShortConvolution(64, **like),
    "GatedDeltaNet": lambda **like: nn.GatedDeltaNet(8, 64, head_dim=2, **like),
    "Mamba2": lambda **like: nn.Mamba2(32, head_dim=1, state_size=2, **like),
    "Mamba3": lambda **like: nn.Mamba3(32, head_dim=1, state_size=4, mimo_rank=2, **like),
    "LinearAttention": lambda **like: nn.LinearAttention(
        64, 2, is_causal=True, feature_map=RandomFeatures(32, 64), **like
    ),
    "WindowedAttention": lambda **like: nn.WindowedAttention(
        64, 2, window=3, linear_log_weight=-2.5, feature_map=Learned(2, 32, 16), **like
    ),
    "MultiheadLinearAttention": lambda **like: nn.MultiheadLinearAttention(
        64, 2, kdim=32, feature_map=torch.nn.Sequential(Taylor(32, 8)), **like
    ),
}
TRAINED = BLOCKS | {"window": lambda **like: nn.WindowedAttention(E, 4, window=3, **like)}
SMALL_STEPS = ("A_log", "dt_bias", "D", "norm.weight", "linear_log_weight")


def test_every_module_is_listed():
    things = {name: getattr(x, name) for x in (nn, feature_maps) for name in x.__all__}
    classes = {name for name, x in things.items() if isinstance(x, type)}
    assert classes - {"LayerState", "Mamba3LayerState", "Pending"} == MODULES.keys()


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("how", ["argument", "context"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
def test_a_module_from_the_meta_device_is_reset_to_a_new_one(device, name, how, dtype):
    with torch.device("meta" if how == "context" else "cpu"):
        module = MODULES[name](dtype=dtype, **{"device": "meta"} if how == "argument" else {})
    module.to_empty(device=device)
    for x in module.state_dict().values():
        x.fill_(torch.nan)
    module.reset_parameters()
    for key, new in MODULES[name](dtype=dtype).state_dict().items():
        x = module.state_dict()[key].cpu()
        assert x.dtype == new.dtype
        if new.eq(new.flatten()[0]).all():
            assert torch.equal(x, new), key
        else:
            assert 0.6 < x.std() / new.std() < 1.6, key
            assert (x.mean() - new.mean()).abs() < new.std(), key


def assigned(make, dtype):
    layer = make(device="meta")
    layer.load_state_dict({k: x.to(dtype) for k, x in make().state_dict().items()}, assign=True)
    return layer


def pickled_in_half(make, dtype):
    layer = make()
    for x in layer.parameters():
        x.data = x.data.to(dtype)
    return pickle.loads(pickle.dumps(layer))


def by_default(make, dtype):
    torch.set_default_dtype(dtype)
    try:
        return make()
    finally:
        torch.set_default_dtype(F32)


WAYS = [
    lambda make, dtype: make(dtype=dtype),
    lambda make, dtype: torch.nn.Sequential(make(dtype=F64)).to(dtype)[0],
    assigned,
    pickled_in_half,
    by_default,
]


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("way", WAYS, ids=["argument", "to", "assign", "pickle", "default"])
def test_every_parameter_learns_in_bfloat16(device, name, way):
    layer = way(TRAINED[name], BF16).to(device)
    before = {key: x.detach().clone() for key, x in layer.named_parameters()}
    out = layer(torch.randn(2, 20, E).to(device, BF16))
    out.square().sum().backward()
    torch.optim.AdamW(layer.parameters(), 1e-3, weight_decay=0).step()
    assert out.dtype == BF16
    for key, x in layer.named_parameters():
        assert x.dtype == (F32 if key in SMALL_STEPS else BF16), key
        assert (x != before[key]).float().mean() > (0.9 if key in SMALL_STEPS else 0), key


@pytest.mark.parametrize("name", TRAINED)
def test_a_cast_rounds_neither_those_parameters_nor_their_gradients(name):
    layer = TRAINED[name]()
    layer(torch.randn(1, 9, E)).sum().backward()
    kept = [x for key, x in layer.named_parameters() if key in SMALL_STEPS]
    before = [(x.detach().clone(), x.grad.clone()) for x in kept]
    for dtype in (F16, F64, BF16):
        layer.to(dtype)
        for x, (value, grad) in zip(kept, before, strict=True):
            assert x.dtype == x.grad.dtype == (F64 if dtype == F64 else F32)
            assert torch.equal(x.float(), value)
            assert torch.equal(x.grad.float(), grad)


@pytest.fixture
def mesh():
    from torch.distributed import HashStore, destroy_process_group, init_process_group

    init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    yield torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    destroy_process_group()


@pytest.mark.filterwarnings("ignore:DTensor random operators")
@pytest.mark.parametrize("name", ["kda", "mamba2", "bare", "window"])
def test_fsdp_initialises_and_trains_a_layer_in_mixed_precision(mesh, name):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    with torch.device("meta"):
        layer = LAYERS[name]()
    fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16))
    layer.to_empty(device="cpu").reset_parameters()
    twin, x = LAYERS[name](), torch.randn(2, 20, E).bfloat16()
    twin.load_state_dict({key: y.full_tensor() for key, y in layer.state_dict().items()})
    out = layer(x)
    assert_within(out, twin(x.float()), 3e-2)
    out.square().sum().backward()
    torch.optim.AdamW(layer.parameters(), 1e-3, weight_decay=0).step()
    for key, y in layer.named_parameters():
        assert not torch.equal(y.full_tensor(), twin.get_parameter(key)), key
