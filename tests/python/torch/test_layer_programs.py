"""Every causal layer under autocast, torch.compile, torch.export, TorchScript and vmap."""

import pytest
import torch
from contract import BF16, BOUNDS, F16, F64, assert_within, script, short
from layers import BLOCKS, LAYERS, SCRIPTABLE, E, assert_same, each_layer, used_pool
from programs import exported

from linattn.feature_maps import Learned, RandomFeatures
from linattn.nn import LinearAttention, WindowedAttention


@each_layer
@pytest.mark.parametrize("dtype", [BF16, F16], ids=short)
@pytest.mark.parametrize("is_made_inside", [False, True])
@torch.no_grad()
def test_a_pool_under_autocast(device, name, dtype, is_made_inside):
    layer, x = LAYERS[name]().to(device), torch.randn(2, 12, E, device=device)
    expected, slots = layer(x), torch.tensor([2, 0], device=device)
    with torch.autocast(device, dtype, enabled=is_made_inside):
        pool = layer.init_state(3)
    with torch.autocast(device, dtype):
        outs = [layer.step_(y, pool, slots=slots) for y in x[:, :2].split(1, 1)]
        out, state = layer.step(x[:, 2:8], pool.select(slots))
        pool.assign_(slots, state)
        outs += [out, *(layer.step_(y, pool, slots=slots) for y in x[:, 8:].split(1, 1))]
    assert {y.dtype for y in outs} == {dtype}
    assert_within(torch.cat(outs, 1), expected, 2 * BOUNDS[dtype])


class Decoder(torch.nn.Module):
    """All that a server calls."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, mask, pool, slots):
        out, state = self.layer.step(x, self.layer.init_state(x.size(0)), mask)
        return out, state, self.layer.step_(x[:, :1], pool, mask[:, :1], slots)


def decoder_arguments(layer, length):
    mask = torch.arange(2 * length).view(2, length) % 3 == 2
    return torch.randn(2, length, E), mask, used_pool(layer, 4), torch.tensor([-1, 2])


@torch.no_grad()
def assert_decodes_alike(program, layer, length):
    x, mask, pool, slots = decoder_arguments(layer, length)
    twin = pool.clone()
    out, state, last = program(x, mask, pool, slots)
    expected = Decoder(layer)(x, mask, twin, slots)
    assert type(state) is type(pool)
    assert_same([out, *state, last, *pool], [expected[0], *expected[1], expected[2], *twin])


@pytest.mark.parametrize("name", ["linear", "window", "kda", "mamba2"])
def test_compiled_steps(name):
    torch.compiler.reset()
    layer = LAYERS[name]()
    assert_decodes_alike(
        torch.compile(Decoder(layer), fullgraph=True, backend="aot_eager"), layer, 7
    )


@pytest.mark.parametrize("name", BLOCKS)
def test_compiled_training_at_any_length(name):
    torch.compiler.reset()
    layer = LAYERS[name]()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for length in (64, 65):
        x = torch.randn(2, length, E)
        torch._dynamo.mark_dynamic(x, 1)
        with torch.compiler.set_stance("default" if length == 64 else "fail_on_recompile"):
            outs = compiled(x), layer(x)
        leaves = list(layer.parameters())
        assert_same(*([y, *torch.autograd.grad(y.square().sum(), leaves)] for y in outs), 5e-5)


@pytest.mark.parametrize("name", ["linear", "window", "delta", "mamba2", "mamba3"])
def test_exported_steps_can_be_saved(name):
    layer = LAYERS[name]()
    with torch.no_grad():
        program = exported(Decoder(layer), decoder_arguments(layer, 7))
    assert_decodes_alike(program.module(), layer, 7)


@pytest.mark.parametrize("name", [*BLOCKS, "mimo"])
def test_a_block_exports_for_any_length(name):
    layer, x = LAYERS[name](), torch.randn(3, 70, E)
    sizes = {0: torch.export.Dim("B"), 1: torch.export.Dim("T")}
    program = torch.export.export(layer, (torch.randn(2, 9, E),), dynamic_shapes=[sizes])
    assert_within(program.module()(x), layer(x), 1e-6)


@pytest.mark.parametrize("name", SCRIPTABLE)
def test_scripted_steps(name):
    layer = LAYERS[name]()
    scripted = script(layer)

    def program(*arguments):
        out, state, last = Decoder(scripted)(*arguments)
        return out, type(arguments[2])(*state), last

    assert_decodes_alike(program, layer, 7)


EXPONENTIAL = {  # a layer, and a size of x at which its features leave float16's range
    "random": (
        lambda: LinearAttention(64, 1, is_causal=True, feature_map=RandomFeatures(64, 64)),
        3,
    ),
    "learned": (lambda: LinearAttention(64, 2, is_causal=True, feature_map=Learned(2, 32, 64)), 12),
    "window": (lambda: WindowedAttention(64, 1, window=0, feature_map=RandomFeatures(64, 64)), 3),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", EXPONENTIAL)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=short)
def test_torchscript_keeps_exponential_features_under_autocast(device, name, dtype):
    make, size = EXPONENTIAL[name]
    layer, x = make().to(device), (size * torch.randn(2, 20, 64)).to(device, dtype).float()
    for projection in (layer.q_proj, layer.k_proj):  # so that autocast rounds no q or k
        torch.nn.init.eye_(projection.weight)
        torch.nn.init.zeros_(projection.bias)
    for module in layer.modules():  # like modules share a graph, which keeps autocast's first dtype
        setattr(module, short(dtype), True)
    expected, scripted = layer(x), script(layer)
    programs = scripted, torch.jit.trace(layer, x[:1, :5], check_trace=False)
    for _ in range(3):  # the third run is optimised
        with torch.autocast(device, dtype):
            outs = [program(x) for program in programs]
            with torch.no_grad():
                first, state = scripted.step(x[:, :-1])
                outs.append(torch.cat([first, scripted.step_(x[:, -1:], state)], 1))
        for out in outs:
            assert out.dtype == dtype
            assert_within(out, expected, BOUNDS[dtype])
    grads = (
        torch.autograd.grad(y.square().sum(), layer.k_proj.weight) for y in (outs[0], expected)
    )
    assert_same(*grads, 6 * BOUNDS[dtype])


def test_a_projection_without_a_weight_only_stops_init_state():
    layer, x = LAYERS["linear"](), torch.randn(1, 3, E)
    layer.k_proj = torch.nn.Sequential(layer.k_proj)
    assert_within(script(layer)(x), layer(x), 1e-6)
    with pytest.raises(RuntimeError, match=r"linattn: init_state needs k_proj\.weight"):
        layer.init_state(1)


@pytest.mark.parametrize("name", [*BLOCKS, "mamba3", "mimo"])
def test_gradients_per_sample(name):
    layer, x = LAYERS[name]().double(), torch.randn(3, 1, 9, E, dtype=F64)

    def loss(parameters, sample):
        return torch.func.functional_call(layer, parameters, (sample,)).square().sum()

    parameters = dict(layer.named_parameters())
    grads = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    expected = torch.autograd.grad(loss(parameters, x[1]), list(parameters.values()))
    assert_same([y[1] for y in grads.values()], expected, 1e-10)
