"""gated_rms_norm against its reference. It has no state, which the shared tests need."""

import math

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, every_dtype, short, single_and_half
from layouts import LAYOUTS

import linattn
from linattn import gated_rms_norm

pytestmark = pytest.mark.usefixtures("fresh_memory_holds_nan")

OPTIONS = [{}, {"activation": "sigmoid", "eps": 0.5}, {"gate_first": True}, {"group_size": 8}]
OPTIONS += [{"gate_first": True, "group_size": 8}]


def results(function, inputs, upstream, **options):
    """The output, and the gradients of the inputs that are given."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    out = function(*leaves, **options)
    return out, *torch.autograd.grad(out, [x for x in leaves if x is not None], upstream)


def check(x, gate, weight, upstream=None, **options):
    inputs = (x, gate, weight)
    upstream = torch.randn(x.shape).to(x) if upstream is None else upstream
    actual = results(gated_rms_norm, inputs, upstream, **options)
    exact = [None if y is None else y.double() for y in inputs]
    expected = results(linattn.reference.gated_rms_norm, exact, upstream.double(), **options)
    arithmetic = BOUNDS[torch.promote_types(x.dtype, F32)]
    given = [y for y in inputs if y is not None]
    for y, wanted, like in zip(actual, expected, [x, *given], strict=True):
        assert (y.dtype, y.shape) == (like.dtype, like.shape)
        assert_within(y, wanted, max(arithmetic, BOUNDS[y.dtype]))
    return actual


def draw(device, *shape, dtype=F32):
    return [torch.randn(size).to(device, dtype) for size in (shape, shape, shape[-1:])]


@every_dtype
@pytest.mark.parametrize("options", OPTIONS, ids=short)
def test_outputs_and_gradients_keep_the_bounds(device, dtype, options):
    x, gate, upstream = torch.randn(3, 2, 24, 9).to(device, dtype).mT
    leaves = [y.requires_grad_() for y in (x, gate, torch.randn(24, device=device).to(dtype))]
    exact = [y.detach().double().requires_grad_() for y in leaves]
    out = gated_rms_norm(*leaves, **options)
    expected = linattn.reference.gated_rms_norm(*exact, **options)
    assert out.dtype == dtype
    actual = out, *torch.autograd.grad(out, leaves, upstream)
    wanted = expected, *torch.autograd.grad(expected, exact, upstream.double())
    for y, each in zip(actual, wanted, strict=True):
        assert_within(y, each, BOUNDS[dtype])
    with torch.no_grad():
        assert torch.equal(gated_rms_norm(*leaves, **options), out)
    assert all(torch.equal(y.double(), before) for y, before in zip(leaves, exact, strict=True))


@pytest.mark.parametrize("options", OPTIONS, ids=short)
@pytest.mark.parametrize("dtype", [F16, F32], ids=short)
def test_only_the_result_must_fit_float16(device, options, dtype):
    x, gate = (1000 * torch.randn(2, 5, 24, device=device)).half()
    expected = linattn.reference.gated_rms_norm(x.double(), gate.double(), None, **options)
    with torch.autocast(device, F16):
        out = gated_rms_norm(x.to(dtype), gate, None, **options)
    assert out.dtype == dtype
    assert_within(out, expected, BOUNDS[dtype])


@pytest.mark.parametrize(
    "dtypes",
    [(BF16, BF16, F32), (F32, F16, F16), (F16, F32, BF16), (F32, F64, F64), (F64, BF16, F32)],
    ids=short,
)
def test_each_tensor_has_a_dtype_of_its_own(device, dtypes):
    inputs = [x.to(dtype) for x, dtype in zip(draw(device, 5, 80), dtypes, strict=True)]
    check(*inputs)
    check(*inputs, gate_first=True, group_size=20)


@pytest.mark.parametrize("gate_first", [False, True])
def test_the_gate_and_the_weight_may_be_absent(device, gate_first):
    x, gate, weight = draw(device, 3, 40)
    for given in [(None, weight), (gate, None), (None, None)]:
        check(x, *given, gate_first=gate_first, group_size=8)
    check(x[0], gate[0], weight, gate_first=gate_first)


@single_and_half
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_do_not_matter(device, layout, dtype):
    x, gate, weight = draw(device, 2, 3, 4, 16, dtype=dtype)
    strided = LAYOUTS[layout]
    check(strided(x), gate, strided(weight))
    check(x, strided(gate), weight, upstream=strided(torch.randn_like(x)), group_size=8)


def test_more_strided_dimensions_than_the_kernels_take_and_the_gradient_of_a_sum(device):
    x, gate, weight = draw(device, 3, 3, 3, 3, 3, 8)
    check(x[:2, :2, :2, :2, :2], gate[1:, 1:, 1:, 1:, 1:].transpose(0, 3), weight)
    check(x, gate, weight, upstream=x.new_ones(()).expand_as(x))


def test_slices_of_a_projection_are_not_copied(device):
    gate = torch.randn(2, 5, 80, device=device, dtype=BF16)[..., 16:64].unflatten(2, (3, 16))
    x = torch.randn(2, 3, 5, 16, device=device).transpose(1, 2)
    weight = torch.randn(16, device=device, dtype=F16)
    with torch.profiler.profile(acc_events=True) as profile:
        gated_rms_norm(x, gate, weight)
    names = {event.name for event in profile.events()}
    assert "linattn::gated_rms_norm" in names
    assert "aten::copy_" not in names


@pytest.mark.parametrize("shape", [(0, 8), (2**40, 0, 8), (3, 0), (0,)], ids=short)
def test_a_call_without_elements(device, shape):
    inputs = [torch.ones(size, device=device) for size in (shape, shape, shape[-1:])]
    out, *grads = results(gated_rms_norm, inputs, inputs[0], group_size=4)
    assert [x.shape for x in (out, *grads)] == [shape, shape, shape, shape[-1:]]
    assert not grads[2].any()


@pytest.mark.parametrize("size", [5, 16])
def test_a_nan_stays_in_its_group(device, size):
    x, gate, weight = draw(device, 40, 3 * size)
    options = {"upstream": torch.randn_like(x), "group_size": size, "gate_first": True}
    clean = results(gated_rms_norm, (x, gate, weight), **options)
    x[7, size] = gate[20, 2 * size - 1] = math.nan
    spoiled = results(gated_rms_norm, (x, gate, weight), **options)
    for y, before in zip(spoiled[:3], clean, strict=False):
        expected = before.detach().clone()
        expected[[7, 20], size : 2 * size] = math.nan
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [F32, F64], ids=short)
def test_extreme_gates_and_tiny_values(device, dtype):
    x, gate, weight = draw(device, 3, 16, dtype=dtype)
    gate[:, :6] = torch.tensor([-1e4, -800, -88.5, 88.5, 800, 1e4])
    check(x, gate, weight)
    check(1e-15 * x, gate, weight, eps=0.0, activation="sigmoid")
    gate[:, :2] = torch.tensor([-math.inf, math.inf])
    assert all(y.isfinite().all() for y in check(x, gate, weight, activation="sigmoid"))


def test_the_bits_do_not_depend_on_the_run_or_the_threads(device, threads):
    inputs, upstream = draw(device, 700, 64), torch.randn(700, 64, device=device)
    threads(1)
    first = check(*inputs, upstream)
    threads(3)
    assert all(map(torch.equal, results(gated_rms_norm, inputs, upstream), first))
