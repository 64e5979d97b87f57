"""Every submodule of a layer is called: hooks, replacements and adapters take effect."""

import copy
import io
from itertools import pairwise

import pytest
import torch
from contract import F64, assert_within
from layers import BLOCKS, LAYERS, E, assert_same, each_layer, used_pool
from torch import nn
from torch.nn.functional import conv1d, pad, silu

from linattn.feature_maps import Learned
from linattn.nn import GatedRMSNorm, MultiheadLinearAttention, ShortConvolution

each_block = pytest.mark.parametrize("name", BLOCKS)


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@torch.no_grad()
def three_calls(layer, x):
    state = layer.init_state(x.size(0))
    chunks = []
    for chunk in x.split([1, 0, 2, x.size(1) - 3], 1):
        out, state = layer.step(chunk, state)
        chunks.append(out)
    state = layer.init_state(x.size(0))
    return (
        layer(x),
        torch.cat(chunks, 1),
        torch.cat([layer.step_(y, state) for y in x.split(1, 1)], 1),
    )


def assert_changed_alike(layer, x, before, what=""):
    whole, *others = three_calls(layer, x)
    assert (whole - before).norm() > 1e-3 * before.norm(), what
    assert_same(others, [whole, whole], 1e-10)


@each_layer
@pytest.mark.parametrize("hook", ["forward", "pre"])
def test_a_hook_on_any_submodule_acts_in_all_three_calls(name, hook):
    layer, x = LAYERS[name]().double(), torch.randn(2, 9, E, dtype=F64)
    before = layer(x)
    for key, module in list(layer.named_modules())[1:]:
        if hook == "forward":
            handle = module.register_forward_hook(lambda _, args, out: out.flip(-1).tanh())
        else:
            handle = module.register_forward_pre_hook(lambda _, args: (args[0].flip(-1), *args[1:]))
        with handle:
            assert_changed_alike(layer, x, before, key)


def test_the_multihead_layer_calls_its_submodules():
    layer, x = MultiheadLinearAttention(E, 4, feature_map=Learned(4, 6, 8)), torch.randn(5, E)
    before = layer(x, x, x)[0]
    for module in layer.children():
        with module.register_forward_hook(lambda _, args, out: out.square()):
            assert (layer(x, x, x)[0] - before).norm() > 1e-3 * before.norm()


@each_block
@pytest.mark.parametrize("part", ["norm", "conv1d"])
def test_a_wrapper_that_passes_its_call_on_changes_nothing(device, name, part):
    """With masks, packing, states, slots and all gradients."""
    layer = BLOCKS[name](device=device, dtype=F64)
    twin = copy.deepcopy(layer)
    setattr(twin, part, Wrapped(getattr(twin, part)))
    pool = layer.step(torch.randn(4, 2, E, dtype=F64).to(device))[1].detach()
    x, mask = torch.randn(4, 6, E, dtype=F64).to(device), (torch.rand(4, 6) < 0.4).to(device)
    x[mask] = torch.nan
    offsets = torch.tensor([0, 2, 2, 9, 21], dtype=torch.int32, device=device)
    slots = torch.tensor([3, -1, 0, 1], device=device)

    def results(block):
        tokens, *fields = leaves = [y.clone().requires_grad_() for y in (x, *pool)]
        start, row, row_mask = type(pool)(*fields), tokens.view(1, 24, E), mask.view(1, 24)
        padded, packed = block.step(tokens, start, mask), block.step(row, start, row_mask, offsets)
        outs = [block(row, row_mask, offsets), padded[0], *padded[1], packed[0], *packed[1]]
        loss = sum(y.square().sum() for y in outs)
        grads = torch.autograd.grad(loss, [*leaves, *block.parameters()])
        with torch.no_grad():
            last = block.step_(x[:, :1], state := pool.clone(), mask[:, :1], slots)
        return *outs, *grads, last, *state

    assert_same(results(twin), results(layer), 1e-10)


@each_block
@pytest.mark.parametrize(
    "options",
    [{"padding": 3}, {"padding": "valid"}, {"padding": 1, "dilation": 2}, {"groups": 2}],
    ids=str,
)
def test_torchs_convolution_may_take_conv1ds_place(name, options):
    layer, x = BLOCKS[name](dtype=F64), torch.randn(2, 9, E, dtype=F64)
    channels = layer.conv1d.in_channels
    theirs = nn.Conv1d(channels, channels, 4, dtype=F64, **{"groups": channels} | options)

    def by_definition(_, args, out):
        padded = pad(args[0].mT, (3 * theirs.dilation[0], 0))
        return silu(conv1d(padded, *theirs.parameters(), 1, 0, theirs.dilation, theirs.groups)).mT

    with layer.conv1d.register_forward_hook(by_definition):
        expected = layer(x)
    layer.conv1d = theirs
    assert_same(three_calls(layer, x), [expected] * 3, 1e-10)


class WithResidual(nn.Module):
    def forward(self, x, residual=None):
        return x.tanh() if residual is None else x.tanh() + residual


@each_block
@pytest.mark.parametrize(
    "make", [nn.Identity, nn.LayerNorm, nn.RMSNorm, lambda _: WithResidual()], ids=range(4)
)
def test_a_norm_without_a_gate_is_gated_by_the_block(name, make):
    layer, x = BLOCKS[name](dtype=F64), torch.randn(2, 9, E, dtype=F64)
    other = make(len(layer.norm.weight)).double()

    def by_definition(_, args, out):
        y, z = args
        gate = z.sigmoid() if name == "kda" else silu(z)
        return other(y * gate) if name == "mamba2" else other(y) * gate

    with layer.norm.register_forward_hook(by_definition):
        expected = layer(x)
    layer.norm = other
    assert_same(three_calls(layer, x), [expected] * 3, 1e-10)


@each_block
def test_other_instances_of_the_two_modules_are_used(name):
    layer, x = BLOCKS[name](dtype=F64), torch.randn(2, 9, E, dtype=F64)
    for part, other in (
        ("norm", GatedRMSNorm(len(layer.norm.weight), group_size=3)),
        ("conv1d", ShortConvolution(layer.conv1d.in_channels, 6)),
    ):
        before = layer(x)
        setattr(layer, part, other.double())
        assert_changed_alike(layer, x, before, part)


@pytest.mark.filterwarnings("ignore:.*(groups > 1|Unsupported layer type)")
@pytest.mark.parametrize("name", ["delta", "mamba2"])
@pytest.mark.parametrize("how", ["module", "parameter", "saved"])
def test_pefts_adapters_act_and_learn(name, how):
    peft = pytest.importorskip("peft")
    layer, x = BLOCKS[name](dtype=F64), torch.randn(1, 12, E, dtype=F64)
    before = layer(x)
    options = {
        "module": {"target_modules": ["conv1d"], "r": layer.conv1d.groups},
        "parameter": {"target_modules": [], "target_parameters": ["conv1d.weight"], "r": 1},
        "saved": {"target_modules": ["out_proj"], "modules_to_save": ["conv1d", "norm"]},
    }
    model = peft.get_peft_model(layer, peft.LoraConfig(**options[how]))
    assert_within(model(x), before, 1e-10)
    trained = [y for key, y in model.named_parameters() if y.requires_grad and "_proj" not in key]
    for y in trained:
        nn.init.normal_(y)
    assert_changed_alike(layer, x, before)
    offsets = [0, 2, 7, 12]
    packed = model(x, cu_seqlens=torch.tensor(offsets))
    assert_within(packed, torch.cat([model(x[:, a:b]) for a, b in pairwise(offsets)], 1), 1e-10)
    assert all(y.any() for y in torch.autograd.grad(packed.square().sum(), trained))
    if how == "module":
        torch.save(layer, file := io.BytesIO())
        assert b"linattn.nn._" not in file.getvalue()
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), layer(x))


def test_a_block_with_other_submodules_compiles_whole():
    torch.compiler.reset()
    layer, x = BLOCKS["mamba2"](), torch.randn(1, 9, E)
    layer.conv1d, layer.norm = Wrapped(layer.conv1d), nn.RMSNorm(2 * E)
    options = {"cu_seqlens": torch.tensor([0, 4, 9])}
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_within(compiled(x, **options), layer(x, **options), 1e-6)


@pytest.mark.parametrize(
    ("make", "slots", "message"),
    [
        (lambda c: nn.Conv1d(c, c, 4, stride=2), None, "conv1d must have a stride of 1, got 2"),
        (lambda c: nn.Linear(c, 3), None, "conv1d, a Linear, must return its input's shape"),
        (nn.Identity, torch.tensor([0, 2]), ".*slots"),
        (nn.Identity, torch.tensor([0.0, 1.0]), ".*slots"),
    ],
)
@torch.no_grad()
def test_a_refused_step_on_another_convolution_changes_nothing(make, slots, message):
    layer = BLOCKS["delta"]()
    state = used_pool(layer, 2)
    before, layer.conv1d = state.clone(), make(layer.conv1d.in_channels)
    with pytest.raises((TypeError, ValueError), match=f"linattn: {message}"):
        layer.step_(torch.randn(2, 1, E), state, slots=slots)
    assert all(map(torch.equal, state, before))
