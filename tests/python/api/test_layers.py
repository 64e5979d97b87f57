"""What every causal layer promises: steps, pools of states, pickles and the meta device."""

import pickle
from functools import partial

import pytest
import torch
from contract import BF16, F32, F64, assert_within, short
from layers import LAYERS, E, assert_same, each_layer, in_another_dtype, in_order, used_pool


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
    assert_same(in_order(in_place), state, 1e-10)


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
    assert_same(in_order(pool.select([5, 0])), rows)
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
        faults = [in_another_dtype(y), y[:1], y[..., None], getattr(locked, field)]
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
