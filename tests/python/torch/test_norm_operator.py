"""gated_rms_norm under opcheck, torch.compile, torch.export and torch.func."""

from functools import partial

import pytest
import torch
from contract import BF16, F64, assert_within
from programs import exported
from torch._dynamo.testing import CompileCounterWithBackend

import linattn
from linattn import gated_rms_norm
from linattn.nn import GatedRMSNorm


def test_opcheck(device):
    x, gate = torch.randn(2, 3, 5, 8, device=device).transpose(1, 2)
    weight = torch.randn(8, device=device)
    x, gate, weight = (y.requires_grad_() for y in (x, gate.to(BF16), weight))
    for arguments in [(x, gate, weight, 0.1, 4, "sigmoid", True), (x,)]:
        report = torch.library.opcheck(torch.ops.linattn.gated_rms_norm.default, arguments)
        assert set(report.values()) == {"SUCCESS"}


def test_one_compilation_and_one_export_serve_every_length(device):
    torch.compiler.reset()
    norm = GatedRMSNorm(8, group_size=4, device=device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(norm, backend=counter, fullgraph=True)
    example = tuple(torch.randn(2, 5, 8, device=device) for _ in "xz")
    length = {1: torch.export.Dim("T")}
    program = exported(norm, example, dynamic_shapes=(length, length))
    assert "linattn.gated_rms_norm.default" in str(program.graph)
    for tokens in (5, 11, 12):
        x, gate = (torch.randn(2, tokens, 8, device=device, requires_grad=True) for _ in "xz")
        outs = [f(x, gate) for f in (compiled, norm)]
        grads = [torch.autograd.grad(out.square().sum(), (x, gate, norm.weight)) for out in outs]
        assert all(map(torch.equal, (outs[0], *grads[0]), (outs[1], *grads[1])))
        assert torch.equal(program.module()(x, gate), outs[1])
    assert counter.frame_count == 2  # torch compiles the first length as a constant


@pytest.mark.parametrize("dims", [(0, 0, None), (1, None, 0), (None, 0, None)], ids=str)
@pytest.mark.parametrize("has_weight", [True, False])
@pytest.mark.parametrize("shape", [(3, 8), (3, 3, 8)], ids=str)
def test_gradients_for_each_sample(device, dims, has_weight, shape):
    def loss(function, x, gate, weight):
        return function(x, gate, weight if has_weight else None, group_size=4).sin().sum()

    inputs = [torch.randn(size, dtype=F64, device=device) for size in (shape, shape, (3, 8))]
    inputs = [
        x[0] if dim is None else x.movedim(0, dim) for x, dim in zip(inputs, dims, strict=True)
    ]
    actual, expected = (
        torch.vmap(torch.func.grad(partial(loss, f), (0, 1, 2)), dims)(*inputs)
        for f in (gated_rms_norm, linattn.reference.gated_rms_norm)
    )
    for x, exact in zip(actual, expected, strict=True):
        assert_within(x, exact, 1e-10)


def test_a_second_derivative_is_refused():
    x = torch.randn(8, requires_grad=True)
    (grad,) = torch.autograd.grad(gated_rms_norm(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        grad.sum().backward()
