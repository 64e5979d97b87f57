"""What every causal layer promises: steps, pools of states, and the rest of PyTorch."""

import io
import pickle
from functools import partial

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, script, short
from test_blocks import BLOCKS, E

from linattn.feature_maps import Learned, Taylor
from linattn.nn import LinearAttention, WindowedAttention

SCRIPTABLE = {
    "linear": lambda: LinearAttention(E, 4, is_causal=True, num_kv_heads=2),
    "bare": lambda: LinearAttention(
        E, 4, is_causal=True, feature_map=Taylor(6, 3), normalize=False
    ),
    "window": lambda: WindowedAttention(
        E, 4, window=3, num_kv_heads=2, feature_map=Learned(2, 6, 10), linear_log_weight=0.0
    ),
}
LAYERS = SCRIPTABLE | BLOCKS
each_layer = pytest.mark.parametrize("name", LAYERS)


def assert_same(actual, expected, bound=1e-5):
    for x, wanted in zip(actual, expected, strict=True):
        assert_within(x, wanted, bound)


def used_pool(layer, rows, device="cpu"):
    """Each row has seen another number of tokens."""
    mask = torch.arange(rows, device=device) > torch.arange(rows, device=device)[:, None]
    with torch.no_grad():
        return layer.step(torch.randn(rows, rows, E, device=device), None, mask)[1]


@each_layer
def test_whole_chunks_and_steps_agree(device, name):
    layer = LAYERS[name]().to(device, F64)
    x = torch.randn(2, 20, E, dtype=F64).to(device).requires_grad_()
    whole, outs, state = layer(x), [], layer.init_state(2)
    for chunk in x.split([1, 0, 2, 12, 5], 1):
        out, state = layer.step(chunk, state)
        outs.append(out)
    leaves = [x, *layer.parameters()]
    results = [
        [y, *torch.autograd.grad(y.square().sum(), leaves)] for y in (torch.cat(outs, 1), whole)
    ]
    assert_same(*results, 1e-9)
    in_place = layer.init_state(2)
    with torch.no_grad():
        assert_within(torch.cat([layer.step_(y, in_place) for y in x.split(1, 1)], 1), whole, 1e-10)
    assert_same(in_place, state, 1e-10)


@each_layer
@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=short)
def test_init_state_is_the_state_after_no_tokens(device, name, dtype):
    layer = LAYERS[name]().to(device, dtype)
    out, expected = layer.step(torch.zeros(3, 0, E, dtype=dtype, device=device))
    state = layer.init_state(3)
    assert out.shape == (3, 0, E)
    assert type(state) is type(expected)
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert not any(x.requires_grad for x in state)
    with pytest.raises(ValueError, match="linattn: n must not be negative, got -1"):
        layer.init_state(-1)


@each_layer
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=short)
@torch.no_grad()
def test_slots_choose_rows_of_a_pool(device, name, dtype):
    layer = LAYERS[name]().to(device)
    pool, x = used_pool(layer, 6, device), torch.randn(5, 1, E, device=device)
    before = pool.clone()
    expected, rows = layer.step(x[[1, 3]], pool.select([5, 0]))
    x[[0, 2, 4]] = torch.nan
    slots = torch.tensor([-1, 5, 2, 0, -7], dtype=dtype, device=device)
    out = layer.step_(x, pool, slots[:, None] == 2, slots)
    assert_within(out[[1, 3]], expected, 1e-5)
    assert not out[[0, 4]].any()
    assert_same(pool.select([5, 0]), rows)
    assert all(torch.equal(a[1:5], b[1:5]) for a, b in zip(pool, before, strict=True))


@each_layer
@pytest.mark.parametrize(("batch", "rows"), [(0, 0), (0, 2), (2, 0), (2, 3)])
@torch.no_grad()
def test_a_step_in_which_nothing_happens(device, name, batch, rows):
    layer = LAYERS[name]().to(device)
    pool, x = used_pool(layer, rows, device), torch.randn(batch, 1, E, device=device)
    before = pool.clone()
    out = layer.step_(x, pool, slots=torch.full([batch], -1, device=device))
    assert torch.equal(out, torch.zeros_like(x))
    assert all(map(torch.equal, pool, before))
    assert layer.step_(x, layer.init_state(batch)).shape == x.shape


@each_layer
@pytest.mark.parametrize("shape", [(0, 5, E), (2, 0, E)], ids=short)
def test_empty_input_has_zero_gradients(device, name, shape):
    layer = LAYERS[name]().to(device)
    out = layer(torch.zeros(shape, device=device))
    assert out.shape == shape
    assert not any(x.any() for x in torch.autograd.grad(out.sum(), list(layer.parameters())))


@each_layer
def test_a_refused_step_changes_nothing(name):
    layer = LAYERS[name]()
    state, x = used_pool(layer, 2), torch.randn(2, 1, E)
    before = state.clone()
    with torch.inference_mode():
        locked = state.clone()
    calls = [
        partial(layer.step_, x.repeat(1, 2, 1), state),
        partial(layer.step_, x[:1], state),
        partial(layer.step_, x, None),
        partial(layer.step_, x, state, torch.zeros(2, 1)),
        partial(layer.step_, x, state, torch.zeros(2, 1), torch.tensor([0, 1])),
        *(
            partial(layer.step_, x, state, slots=torch.tensor(slots))
            for slots in ([1, 1], [0, 2], [0], [0.0, 1.0], [True, False])
        ),
    ]
    for field, y in state._asdict().items():
        faults = [y.double(), y[:1], y[..., None], getattr(locked, field)]
        for fault in faults + [y[:1].expand_as(y)] * (y.numel() > 0):
            for slots in (None, torch.tensor([1, 0])):
                calls.append(partial(layer.step_, x, state._replace(**{field: fault}), None, slots))
    for call in calls:
        with torch.no_grad(), pytest.raises((TypeError, ValueError, RuntimeError), match="linattn"):
            call()
        assert all(map(torch.equal, state, before))


@each_layer
def test_a_step_that_would_need_a_gradient_changes_nothing(name):
    layer = LAYERS[name]().requires_grad_(False)
    state, x = used_pool(layer, 2), torch.randn(2, 1, E)
    before = state.clone()
    for key, parameter in layer.named_parameters():
        if not key.startswith("out_proj"):  # which comes after the step
            parameter.requires_grad_()
            with pytest.raises(RuntimeError, match=r"linattn: .*no_grad"):
                layer.step_(x, state)
            parameter.requires_grad_(False)
    assert all(map(torch.equal, state, before))
    layer.step_(x, state)
    assert not all(map(torch.equal, state, before))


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


@pytest.mark.parametrize("name", ["linear", "window", "delta", "mamba2"])
def test_exported_steps_can_be_saved(name):
    layer, file = LAYERS[name](), io.BytesIO()
    with torch.no_grad():
        program = torch.export.export(Decoder(layer), decoder_arguments(layer, 7))
    torch.export.save(program, file)
    assert_decodes_alike(torch.export.load(io.BytesIO(file.getvalue())).module(), layer, 7)


@pytest.mark.parametrize("name", BLOCKS)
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


def test_a_projection_without_a_weight_only_stops_init_state():
    layer, x = LAYERS["linear"](), torch.randn(1, 3, E)
    layer.k_proj = torch.nn.Sequential(layer.k_proj)
    assert_within(script(layer)(x), layer(x), 1e-6)
    with pytest.raises(RuntimeError, match=r"linattn: init_state needs k_proj\.weight"):
        layer.init_state(1)


@each_layer
def test_pickles_name_nothing_private(name):
    layer, x = LAYERS[name](), torch.randn(2, 5, E)
    stored = pickle.dumps((layer, used_pool(layer, 2)))
    assert b"linattn.nn._" not in stored
    twin, state = pickle.loads(stored)
    assert torch.equal(twin.step(x, state)[0], layer.step(x, state)[0])


@each_layer
@torch.no_grad()
def test_the_meta_device(name):
    layer, x = LAYERS[name]().to("meta"), torch.zeros(2, 5, E, device="meta")
    out, state = layer.step(x)
    pool = layer.init_state(3).assign_([2, 0], state)
    last = layer.step_(x[:, :1], pool, slots=torch.tensor([2, 0], device="meta"))
    assert all(y.is_meta for y in (out, last, *pool))
    assert (layer(x).shape, out.shape, last.shape) == (x.shape, x.shape, (2, 1, E))


@pytest.mark.parametrize("name", BLOCKS)
def test_gradients_per_sample(name):
    layer, x = LAYERS[name]().double(), torch.randn(3, 1, 9, E, dtype=F64)

    def loss(parameters, sample):
        return torch.func.functional_call(layer, parameters, (sample,)).square().sum()

    parameters = dict(layer.named_parameters())
    grads = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    expected = torch.autograd.grad(loss(parameters, x[1]), list(parameters.values()))
    assert_same([y[1] for y in grads.values()], expected, 1e-10)
