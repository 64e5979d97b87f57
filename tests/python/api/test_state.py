import io
from functools import partial

import numpy as np
import pytest
import torch
from contract import BF16, F32, F64, assert_within
from layers import LAYERS, E, each_layer, used_pool

import linattn


def numbered_state():
    return linattn.State(torch.arange(24.0).view(3, 1, 2, 4), torch.arange(6.0).view(3, 1, 2))


def test_zeros():
    state = linattn.State.zeros(2, 3, 4, 5, dtype=BF16)
    assert (state.kv.shape, state.z.shape, state.kv.dtype) == ((2, 3, 4, 5), (2, 3, 4), F32)
    state = linattn.State.zeros(2, 3, 4, 5, normalize=False, dtype=F64)
    assert (state.z.shape, state.z.dtype) == ((2, 3, 0), F64)


def test_select_and_clone_copy():
    state = numbered_state()
    for indices in (
        [2, 2, 0],
        torch.tensor([2, 2, 0]),
        np.array([2, 2, 0]),
        [*torch.tensor([2, 2, 0])],
    ):
        chosen = state.select(indices)
        assert chosen.z[:, 0, 0].tolist() == [4, 4, 0]
        assert chosen.kv[:, 0, 0, 0].tolist() == [16, 16, 0]
    for x in (*state.select([1]), *state.clone()):
        x.zero_()
    assert all(map(torch.equal, state, numbered_state()))


@pytest.mark.parametrize(
    "state",
    [numbered_state(), linattn.WindowState.zeros(3, 1, 2, 4, window=2)],
    ids=["linear", "window"],
)
@pytest.mark.parametrize(
    "indices",
    [
        [True, False],
        (2, True),
        [0.5],
        np.array([True, False, True]),
        [*torch.tensor([True, False, True])],
        torch.tensor([True, False, True]),
        torch.tensor([1, 0, 1], dtype=torch.uint8),
    ],
    ids=repr,
)
def test_select_refuses_what_is_no_row_number(state, indices):
    with pytest.raises(TypeError, match="linattn: indices must be int"):
        state.select(indices)
    assert [len(x) for x in state.select([])] == [0] * len(state)


def test_detach_and_to():
    state = linattn.State(*(x.requires_grad_() for x in numbered_state()))
    assert not any(x.requires_grad for x in state.detach())
    assert all(x.is_meta for x in state.to("meta"))


@each_layer
@pytest.mark.parametrize("dtype", [BF16, F64])
@torch.no_grad()
def test_a_state_follows_its_layer_to_another_dtype(name, dtype):
    layer, x = LAYERS[name](), torch.randn(2, 1, E)
    state = used_pool(layer, 2)
    expected = layer.step(x, state)[0]
    layer, x = layer.to(dtype), x.to(dtype)
    dtypes = [field.dtype for field in layer.init_state(2)]
    for moved in (
        state.to(dtype),
        state.to(x),
        state.to(dtype=dtype),
        state.to("cpu", dtype, non_blocking=True),
    ):
        assert [field.dtype for field in moved] == dtypes
        assert_within(layer.step_(x, moved.clone()), expected, 0.05 if dtype == BF16 else 1e-5)


def test_what_to_refuses():
    for target, cause in [(torch.int64, "dtype must be torch.float32"), ([0], "device must be")]:
        with pytest.raises(TypeError, match=f"linattn: {cause}"):
            numbered_state().to(target)


def test_a_default_torch_load_opens_it_under_its_permanent_name():
    file = io.BytesIO()
    torch.save(numbered_state(), file)
    assert b"linattn\nState" in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert isinstance(loaded, linattn.State)
    assert all(map(torch.equal, loaded, numbered_state()))


EMPTY = {
    "linear": partial(linattn.State.zeros, num_heads=2, key_dim=3, value_dim=4),
    "window": partial(linattn.WindowState.zeros, num_heads=2, key_dim=3, value_dim=4, window=2),
    "layer": partial(linattn.nn.LayerState.zeros, num_heads=2, key_dim=3, value_dim=4, channels=5),
}


def random_state(kind, rows, device="cpu"):
    state = EMPTY[kind](rows, device=device)
    for x in state:
        x.random_(1000)
    return state


@pytest.mark.parametrize("kind", EMPTY)
@pytest.mark.parametrize(
    "indices", [[3, 0], [], np.array([1]), torch.tensor([2, 3, 1], dtype=torch.int32)], ids=repr
)
def test_assign_is_the_inverse_of_select(device, kind, indices):
    pool, other = random_state(kind, 4, device), random_state(kind, len(indices), device)
    before, fields = pool.clone(), list(pool)
    assert pool.assign_(indices, other) is pool
    assert all(map(torch.equal, type(pool)(*fields).select(indices), other))
    rest = sorted({0, 1, 2, 3} - set(map(int, indices)))
    assert all(map(torch.equal, pool.select(rest), before.select(rest)))


@pytest.mark.parametrize("kind", EMPTY)
@pytest.mark.parametrize(
    ("indices", "rows"),
    [
        (1, [1]),
        (np.array(1), [1]),
        (torch.tensor(1), [1]),
        (range(2), [0, 1]),
        (slice(-2, None), [1, 2]),
        (slice(2, 1), []),
    ],
    ids=repr,
)
def test_other_forms_of_indices(kind, indices, rows):
    pool, other = random_state(kind, 3), random_state(kind, len(rows))
    assert all(map(torch.equal, pool.select(indices), (x[rows] for x in pool)))
    assert all(map(torch.equal, (x[rows] for x in pool.assign_(indices, other)), other))


@pytest.mark.parametrize("kind", EMPTY)
@pytest.mark.parametrize(
    "indices",
    [
        -1,
        [0, -1],
        [3],
        [2**70],
        torch.tensor([-1]),
        torch.tensor([[0]]),
        [[0]],
        None,
        "0",
        [np.nan],
    ],
    ids=repr,
)
def test_indices_that_name_no_row_are_refused(kind, indices):
    pool = random_state(kind, 3)
    for call in (pool.select, partial(pool.assign_, other=random_state(kind, 1))):
        with pytest.raises((TypeError, ValueError), match="linattn: indices must"):
            call(indices)


@pytest.mark.parametrize("kind", EMPTY)
def test_a_bad_index_that_cannot_be_read_selects_nan(device, kind):
    pool = random_state(kind, 3, device)
    select = type(pool).select
    if device == "cpu":
        select = torch.compile(select, backend="aot_eager", fullgraph=True)
    chosen = select(pool, torch.tensor([-1, 2, 3], device=device))
    for x, field in zip(chosen, pool, strict=True):
        assert torch.equal(x[1], field[2])
        assert x[::2].isnan().all() == x.is_floating_point()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_traced_selection_fits_other_pools():
    def select(kv, z, rows):
        return linattn.State(kv, z).select(rows).kv

    traced = torch.jit.trace(select, (*random_state("linear", 2), torch.tensor([1])))
    pool = random_state("linear", 5)
    assert torch.equal(traced(*pool, torch.tensor([4, 0])), pool.kv[[4, 0]])


@pytest.mark.parametrize("kind", EMPTY)
def test_a_pool_can_be_assigned_its_own_rows(kind):
    pool = random_state(kind, 3)
    expected = pool.select([2, 0, 1])
    assert all(map(torch.equal, pool.assign_([1, 2, 0], pool), expected))


@pytest.mark.parametrize("kind", EMPTY)
def test_a_refused_assignment_changes_nothing(kind):
    pool, other = random_state(kind, 3), random_state(kind, 2)
    before, name, last = pool.clone(), pool._fields[-1], other[-1]
    with torch.inference_mode():
        locked = pool[-1].clone()

    def changed(state, field):
        return state._replace(**{name: field})

    for target, indices, source, message in [
        (pool, [1, 1], other, "indices must not repeat, got 1 twice"),
        (pool, [0, 3], other, "indices must be rows of a state with 3, got 3"),
        (pool, torch.tensor([0, -1]), other, "indices must be rows of a state with 3, got -1"),
        (pool, [True, False], other, "indices must be integers"),
        (pool, torch.tensor([True, False, True]), other, "indices must be int32 or int64"),
        (pool, torch.tensor([[0, 1]]), other, "indices must have one dimension"),
        (pool, [0], other, r"other\.\w+ must have shape \[1, "),
        (pool, [0, 1], other[0], f"other must be a {type(pool).__name__}, got Tensor"),
        (pool, [0, 1], random_state("layer" if kind == "linear" else "linear", 2), "other must"),
        (pool, [0, 1], changed(other, None), f"other.{name} must be a tensor"),
        (pool, [0, 1], changed(other, last[..., None]), f"other.{name} must have shape"),
        (pool, [0, 1], changed(other, last.half()), f"other.{name} must be torch.*, got .*float16"),
        (pool, [0, 1], changed(other, last.to("meta")), f"other.{name} must be on cpu, got meta"),
        (changed(pool, last[:1].expand_as(pool[-1])), [0, 1], other, ".* must not overlap itself"),
        (changed(pool, locked), [0, 1], other, f"state.{name} was made in inference mode"),
        (pool._replace(kv=pool.kv.clone().requires_grad_()), [0, 1], other, ".* not be a leaf"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=f"linattn: {message}"):
            target.assign_(indices, source)
        assert all(map(torch.equal, pool, before))


def test_only_a_wider_pool_takes_another_dtype_of_convolution_state():
    pool, half = random_state("layer", 2), EMPTY["layer"](2, dtype=BF16)
    half.conv.normal_()
    assert torch.equal(pool.assign_([0, 1], half).conv, half.conv.float())
    with pytest.raises(TypeError, match=r"other\.conv must be torch\.bfloat16, got torch\.float32"):
        half.assign_([0, 1], pool)


def test_gradients_pass_through_an_assignment():
    other = linattn.State(*(x.requires_grad_() for x in random_state("linear", 1)))
    EMPTY["linear"](3).assign_([2], other).kv[2].sum().backward()
    assert other.kv.grad.eq(1).all()


def test_a_layers_state_has_the_same_methods_and_a_permanent_name():
    state, file = random_state("layer", 2), io.BytesIO()
    torch.save(state, file)
    assert b"linattn.nn\nLayerState" in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert type(loaded) is type(state)
    assert all(map(torch.equal, loaded, state))
    assert all(x.is_meta for x in state.to("meta"))
    assert not any(x.requires_grad for x in type(state)(*map(torch.nn.Parameter, state)).detach())
