"""The product of the layers' projections and `accelerate`'s linear layers equals torch's."""

import math

import pytest
import torch
from contract import assert_within
from fast_products import FEW, MANY, ON_MANY, STREAMED, fast_products
from fast_products import small_layers_gain as small_layers_gain
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import linattn
from linattn._ops import linear as module
from linattn._ops.linear import Limits, limits_for, linear, project

small = pytest.mark.usefixtures("small_layers_gain")
each_product = pytest.mark.parametrize("rows", [FEW, MANY])
ROUNDING = {torch.float32: 1e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def operands(rows, dtype=torch.float32, **options):
    shapes = (2, rows // 2, 37), (21, 37), (21,)
    return [torch.randn(shape, dtype=dtype, **options) for shape in shapes]


def exact(*tensors):
    return functional.linear(*(x.double() for x in tensors))


@small
@each_product
@pytest.mark.parametrize("dtype", ROUNDING)
def test_any_strides(rows, dtype):
    x, weight, bias = dense = operands(rows, dtype)
    expected = {STREAMED} if rows == FEW else ON_MANY if dtype == torch.float32 else set()
    assert fast_products(lambda: linear(*dense)) == expected
    for arguments in (
        dense,
        (x[0, 0], weight),
        (x[:0], weight, bias),
        (x.mT.contiguous().mT, weight, bias.repeat_interleave(2)[::2]),
        (x[:1].expand_as(x), weight.mT.contiguous().mT, bias[:1].expand(21)),
        (x[..., :30], weight[:, :30], bias),
        (x, weight, bias[:1]),
    ):
        out = linear(*arguments)
        assert out.dtype == dtype
        assert_within(out, exact(*arguments), ROUNDING[dtype])


@pytest.mark.parametrize("dtype", ROUNDING)
def test_a_row_of_the_kernel_depends_on_nothing_else(dtype, threads):
    x, weight = torch.randn(7, 261, dtype=dtype), torch.randn(515, 261, dtype=dtype)
    x[5, -7], weight[3, -7] = math.nan, math.inf  # in lanes that are read twice
    threads(3)
    together = torch.ops.linattn._streamed_linear(x, weight, None)
    threads(1)
    alone = torch.stack([torch.ops.linattn._streamed_linear(row, weight, None) for row in x])
    torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(
        together, exact(x, weight).to(dtype), atol=1e-4, rtol=1e-2, equal_nan=True
    )


def test_the_kernel_refuses_what_it_cannot_read():
    x, weight, bias = operands(FEW)
    freed = weight.clone()
    freed.untyped_storage().resize_(0)
    for arguments in (
        (x.double(), weight.double(), None),
        (x.long(), weight.long(), None),
        (x, weight.half(), None),
        (x, weight, bias.half()),
        (x, weight, bias[1:]),
        (x, weight[0], None),
        (x, weight[:0], None),
        (x, freed, None),
        (x[..., 1:], weight, None),
        (x[..., 1:], weight[:, 1:], None),
        (x[0, 0, 0], weight, None),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError), match="linattn: "):
            torch.ops.linattn._streamed_linear(*arguments)


@small
@each_product
def test_wrong_arguments_get_torchs_errors(rows):
    x, weight, bias = operands(rows)
    for arguments in ((x[..., 1:], weight), (x.half(), weight), (x, weight, bias[1:])):
        with pytest.raises(RuntimeError) as expected:
            functional.linear(*arguments)
        with pytest.raises(RuntimeError) as error:
            linear(*arguments)
        assert str(error.value) == str(expected.value)


@small
@each_product
@pytest.mark.parametrize("learned", [(0, 1, 2), (0,), (1,)])
def test_first_second_and_batched_gradients(rows, learned):
    tensors = operands(rows)
    leaves = [tensors[i].requires_grad_() for i in learned]
    directions = torch.randn(3, 2, rows // 2, 21)

    def gradients(function):
        out = function(*tensors).mul_(0.1)
        batched = torch.autograd.grad(out, leaves, directions, True, is_grads_batched=True)
        first = torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)
        return *batched, *first, *torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    assert fast_products(lambda: linear(*tensors)) == ({STREAMED} if rows == FEW else ON_MANY)
    for actual, expected in zip(gradients(linear), gradients(functional.linear), strict=True):
        assert_within(actual, expected, 1e-5)


def dual(function, x, *others):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x), *others)).tangent


def counted(function, *tensors):
    with torch.inference_mode(), FlopCounterMode(display=False) as counter:
        function(*tensors)
    return torch.tensor(counter.get_total_flops())


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs)
        return 2 * out if function is functional.linear else out


SETTINGS = {
    "autocast": lambda f, *tensors: torch.autocast("cpu")(f)(*tensors),
    "vmap": lambda f, x, *others: torch.vmap(lambda row: f(row, *others))(x),
    "grad": lambda f, x, *others: torch.func.grad(lambda x: f(x, *others).sum())(x),
    "forward AD": dual,
    "dispatch mode": counted,
    "subclass": lambda f, x, weight, bias: f(x, weight.as_subclass(Doubling), bias),
    "sparse": lambda f, x, weight, _: f(x[0].to_sparse(), weight),
    "sparse weight": lambda f, x, weight, _: f(x[0], weight.to_sparse_csr()),
    "nested": lambda f, x, *others: f(torch.nested.nested_tensor(list(x)), *others).unbind()[0],
    "no rows": lambda f, x, weight, _: f(x[:0].double(), weight.double()),
    "float64": lambda f, *tensors: f(*(x.double() for x in tensors)),
}


@small
@each_product
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_a_call_that_is_more_than_a_product_is_torchs(name, rows):
    run, tensors = SETTINGS[name], operands(rows)
    assert fast_products(lambda: run(linear, *tensors)) == set()
    assert torch.equal(run(linear, *tensors), run(functional.linear, *tensors))


@small
def test_torchs_switches_are_obeyed(monkeypatch):
    tensors = operands(MANY)
    for owner, name, value in (
        (torch.backends.mkldnn, "enabled", False),
        (functional, "linear", lambda *_: None),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert fast_products(lambda: linear(*tensors)) == set()
        assert fast_products(lambda: linear(*tensors)) == ON_MANY
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert fast_products(lambda: linear(*tensors)) == set()
    finally:
        matmul.fp32_precision = before


def test_torch_keeps_the_products_that_it_is_good_at(monkeypatch):
    assert limits_for(torch.float32, "avx512_bf16", False, True) == Limits()
    assert limits_for(torch.float64, "avx512_bf16", True, False) == Limits()
    assert limits_for(torch.bfloat16, "portable", False, False) == Limits()
    assert not limits_for(torch.float32, "avx2", True, True).onednn
    monkeypatch.setattr(module, "_limits", lambda x: limits_for(x, "avx512", True, True))

    def chosen(rows, outputs, inputs):
        return fast_products(lambda: linear(torch.ones(rows, inputs), torch.ones(outputs, inputs)))

    assert chosen(1, 512, 512) == {STREAMED}
    assert chosen(1, 128, 128) == chosen(1, 8, 1 << 15) == chosen(100, 512, 512) == set()


LAYERS = {
    "GatedDeltaNet": lambda: linattn.nn.GatedDeltaNet(16, 2),
    "Mamba2": lambda: linattn.nn.Mamba2(16, head_dim=8, state_size=4),
    "LinearAttention": lambda: linattn.nn.LinearAttention(16, 2, is_causal=True),
    "MultiheadLinearAttention": lambda: linattn.nn.MultiheadLinearAttention(16, 2),
}


@small
@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_projections_gain(name):
    layer, x = LAYERS[name](), torch.randn(1, FEW, 16)

    def run(x):
        return layer(x, x, x)[0] if name.startswith("Multihead") else layer(x)

    with torch.profiler.profile(acc_events=True) as profile:
        out = run(x)
    called = {x.name for x in profile.events()}
    assert STREAMED in called
    assert "aten::linear" not in called
    layer.double()
    assert_within(out, run(x.double()), 1e-5)


@small
def test_a_projection_that_is_observed_is_called():
    layer, x = nn.Linear(8, 8), torch.randn(FEW, 8)
    expected = 2 * layer(x)
    for register in (layer.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda _, __, out: 2 * out):
            assert torch.equal(project(layer, x), expected)
    layer.forward = lambda x: expected
    assert project(layer, x) is expected
