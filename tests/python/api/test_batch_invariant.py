"""linattn.batch_invariant(): whole layers, and the functions of torch that it replaces."""

import copy
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from contract import BF16, BOUNDS, F16, F32, F64, assert_within, short
from layers import LAYERS, E, assert_same, in_order
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import linattn
from linattn import batch_invariant
from linattn.feature_maps import RandomFeatures
from linattn.nn import LinearAttention, Mamba2

WHOLE_LAYERS = LAYERS | {
    "random": lambda: LinearAttention(E, 4, is_causal=True, feature_map=RandomFeatures(6, 10)),
    "unaligned": lambda: Mamba2(E, head_dim=16, state_size=8),  # in_proj's rows have 115 channels
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, F32) for name in WHOLE_LAYERS]
    + [("delta", F16), ("kda", BF16), ("unaligned", BF16), ("window", BF16), ("mamba2", F64)],
    ids=short,
)
@torch.no_grad()
def test_a_layer_gives_a_sequence_the_same_bits_in_any_call(device, threads, name, dtype):
    layer, x = WHOLE_LAYERS[name]().to(device, dtype), torch.randn(3, 129, E).to(device, dtype)
    usual, row = layer(x[1:2]), x.flatten(0, 1)[None, 124:270]
    offsets = torch.tensor([0, 5, 134, 140], device=device)
    with batch_invariant():
        threads(1)
        expected, state = layer.step(x[1:2])
        threads(3)
        outs = [layer(x[1:2]), layer(x)[1:2], layer(row, None, offsets)[:, 5:134]]
        pool = layer.init_state(5)
        snapshots = {"snapshot_at": [-1, 128, -1], "snapshot_slots": [-1, 3, -1]}
        outs.append(layer.step_(row, pool, None, [1, 2, 0], offsets, **snapshots)[:, 5:134])
        pieces = [layer.step_(y, pool, slots=[4]) for y in x[1:2].split(64, 1)]
        last, pending = layer.verify(x[1:, 128:], pool, [3, 0])
        layer.commit_(pending, pool, [1, 0], [3, 0])
        outs += [torch.cat(pieces, 1), torch.cat([*pieces[:2], last[:1]], 1)]
    assert [torch.equal(y, expected) for y in outs] == [True] * len(outs)
    for slot in (2, 3, 4):
        assert all(map(torch.equal, in_order(pool.select(slot)), state))
    assert_within(expected, usual, 3 * BOUNDS[dtype])


class Function(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList([torch.randn(shape)] * bool(shape))

    def forward(self, x):
        return self.function(x, *self.weights)


C = 203
COVERED = {
    "linear": lambda: nn.Linear(C, 77),
    "matmul": lambda: Function(lambda x, w: x @ w, C, 77),
    "matmul by head": lambda: Function(lambda x, w: (x.view(-1, 7, 1, 29) @ w)[:, :, 0], 7, 29, 5),
    "layer_norm": lambda: nn.LayerNorm(C),
    "rms_norm": lambda: nn.RMSNorm(C),
    "norm by hand": lambda: Function(lambda x: x * (x * x).mean(-1, keepdim=True).rsqrt()),
    "sum": lambda: Function(lambda x: torch.sum(x, dim=[1])),
    "softmax": lambda: nn.Softmax(-1),
    "log_softmax": lambda: Function(lambda x: x.log_softmax(-1, F64)),
    "silu": nn.SiLU,
    "silu in place": lambda: Function(lambda x: functional.silu(x * 2, inplace=True)),
    "gelu": nn.GELU,
    "gelu by tanh": lambda: nn.GELU("tanh"),
    "elu": lambda: nn.ELU(0.5),
    "softplus": lambda: nn.Softplus(2, 5),
    "sigmoid": nn.Sigmoid,
    "sin and cos": lambda: Function(lambda x: x.sin() + torch.cos(x)),
    "tanh, exp and log": lambda: Function(lambda x: (x.tanh().exp() + (x * 1).exp_()).log()),
}


@pytest.mark.parametrize("name", COVERED)
@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=short)
def test_torchs_functions_give_a_row_the_same_bits_and_keep_their_gradients(
    device, threads, name, dtype
):
    module, x = COVERED[name]().to(device, dtype), torch.randn(331, C).to(device, dtype)
    exact = copy.deepcopy(module).double()
    usual, expected = module(x.requires_grad_()), exact(x.double())
    with batch_invariant():
        threads(3)
        out = module(x)
        threads(1)
        with torch.no_grad():
            parts = [module(y) for y in x.split([1, 2, 1, 7, 65, 255])]
    assert torch.equal(torch.cat(parts), out)
    assert out.dtype == usual.dtype
    grad = torch.randn_like(out)
    results = [
        [y, *torch.autograd.grad(y, [x, *owner.parameters()], grad.to(y.dtype))]
        for y, owner in ((out, module), (expected, exact))
    ]
    assert_same(*results, 2 * BOUNDS[dtype])


@pytest.mark.parametrize("name", ["linear", "layer_norm", "sum", "softmax", "silu"])
def test_autocast_gives_its_usual_dtypes(device, name):
    module, x = COVERED[name]().to(device), torch.randn(70, C).to(device, BF16)
    with torch.autocast(device, BF16):
        usual = module(x)
        with batch_invariant():
            out, row = module(x), module(x[-1:])
    assert out.dtype == usual.dtype
    assert torch.equal(row, out[-1:])
    assert_within(out, usual, BOUNDS[BF16])


def test_other_calls_stay_torchs():
    x = torch.randn(4, 6)
    calls = [
        partial(torch.sum, x),
        partial(torch.sum, x, 0),
        partial(torch.sum, x, 1, dtype=F64),
        partial(torch.sum, x > 0, 1),
        partial(torch.matmul, x, x[0]),
        partial(torch.exp, x, out=torch.empty(4, 6)),
        partial(functional.linear, x[:0], x),
        partial(functional.linear, x, x, x[:, :4]),
        partial(functional.layer_norm, x, (4, 6)),
    ]
    usual = [call().clone() for call in calls]
    with batch_invariant():
        assert all(torch.equal(call(), y) for call, y in zip(calls, usual, strict=True))
        for weight in (x.mT, x.double()):
            with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|same dtype"):
                functional.linear(x, weight)
        assert torch.tensor([100.0], requires_grad=True).exp().isposinf()


def model():
    mlp = [nn.Linear(E, 70), nn.GELU(), nn.Linear(70, E)]
    return nn.Sequential(nn.LayerNorm(E), LAYERS["delta"](), *mlp, nn.LogSoftmax(-1))


def gradients(out, module):
    return torch.autograd.grad(out.square().sum(), list(module.parameters()))


def test_gradients_by_autograd_checkpoints_and_torch_func(device):
    module, x = model().to(device, F64), torch.randn(2, 70, E, dtype=F64).to(device)
    expected = gradients(module(x), module)

    def loss(parameters):
        return torch.func.functional_call(module, parameters, (x,)).square().sum()

    with batch_invariant():
        assert_same(gradients(module(x), module), expected, 1e-9)
        assert_same(torch.func.grad(loss)(dict(module.named_parameters())).values(), expected, 1e-9)
        contexts = lambda: (nullcontext(), batch_invariant())  # noqa: E731
        out = checkpoint(module, x, use_reentrant=False, context_fn=contexts)
    assert_same(gradients(out, module), expected, 1e-9)


def test_a_compiled_model_follows_the_mode():
    torch.compiler.reset()
    module, x = model().append(nn.Unflatten(2, (2, -1))), torch.randn(2, 70, E)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    usual = compiled(x)
    with batch_invariant():
        out, expected = compiled(x), module(x)
    assert not torch.equal(usual, expected)
    assert torch.equal(out, expected)
    assert_same(gradients(out, module), gradients(expected, module), 1e-4)
    assert torch.equal(compiled(x), usual)


def test_a_compiled_function_may_enter_the_mode():
    torch.compiler.reset()
    module, x = nn.Linear(C, 77), torch.randn(9, C)

    def run():
        with batch_invariant():
            return module(x)

    assert not torch.equal(run(), module(x))
    assert torch.equal(torch.compile(run, backend="aot_eager")(), run())
    assert not linattn._C.is_batch_invariant()


@torch.no_grad()
def test_a_captured_graph_keeps_the_mode(device):
    if device == "cpu":
        pytest.skip("only a GPU has graphs")
    module, x = model().to(device), torch.randn(2, 70, E).to(device)
    graph = torch.cuda.CUDAGraph()
    with batch_invariant():
        module(x)
        with torch.cuda.graph(graph):
            out = module(x)
        expected = module(x.normal_()[1:])
    graph.replay()
    assert torch.equal(out[1:], expected)


def test_the_mode_nests_ends_with_an_error_and_belongs_to_its_thread():
    seen = []

    def look():
        seen.append(linattn._C.is_batch_invariant())

    @batch_invariant()
    def fail():
        with batch_invariant():
            look()
        look()
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        fail()
    look()
    assert seen == [True, True, False, False]
