"""A check of a tensor's values holds however the call is recorded or transformed."""

import pytest
import torch
from programs import exported, packaged, saved_and_loaded
from torch._subclasses import FakeTensorMode
from torch.func import functionalize, grad

import linattn
from linattn._core.checks import may_be_any, refuse_if


class Checked(torch.nn.Module):
    def forward(self, x):
        refuse_if(x < 0, "linattn: x must not be negative")
        return (x.clamp(max=2) if may_be_any(x > 2) else x).square().sum()


def traced(module, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    program = saved_and_loaded(torch.jit.trace(module.eval(), x), torch.jit.save, torch.jit.load)
    return torch.jit.freeze(program)


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def by_rows(function):
    return lambda x: torch.stack([function(row) for row in x])


# For each mode, a function of the module and an example: the call in that mode, and in eager.
MODES = {
    "eager": lambda f, x: (f, f),
    "compile": lambda f, x: (compiled(f), f),
    "inductor": lambda f, x: (compiled(f, "inductor"), f),
    "export": lambda f, x: (exported(f, (x,)).run_decompositions().module(), f),
    "strict export": lambda f, x: (exported(f, (x,), strict=True).module(), f),
    "trace": lambda f, x: (traced(f, x), f),
    "functionalize": lambda f, x: (functionalize(f), f),
    "vmap": lambda f, x: (torch.vmap(f), by_rows(f)),
    "vmap(vmap)": lambda f, x: (torch.vmap(torch.vmap(f)), by_rows(by_rows(f))),
    "vmap(grad)": lambda f, x: (torch.vmap(grad(f)), by_rows(grad(f))),
    "compile(vmap(grad))": lambda f, x: (compiled(torch.vmap(grad(f))), by_rows(grad(f))),
}


@pytest.mark.parametrize(
    "mode", [pytest.param(x, marks=pytest.mark.extended) if x == "inductor" else x for x in MODES]
)
def test_a_refusal_and_a_branch_hold_for_other_values_than_the_example(mode, device):
    x = torch.ones(2, 3, device=device)
    run, eager = MODES[mode](Checked(), x)
    assert torch.equal(run(x), eager(x))
    x[1, 1] = -1
    with pytest.raises((ValueError, RuntimeError), match="linattn: x must not be negative"):
        run(x)
    x[1, 1] = 5
    assert torch.equal(run(x), eager(x))


@pytest.mark.extended
def test_an_aot_inductor_package_raises(device, tmp_path, monkeypatch):
    x = torch.ones(2, 3, device=device)
    run = packaged(torch.export.export(Checked(), (x,)), tmp_path, monkeypatch)
    assert torch.equal(run(x), Checked()(x))
    with pytest.raises(RuntimeError):
        run(-x)


def test_a_check_does_not_break_a_compiled_graph():
    torch.compiler.reset()
    assert torch._dynamo.explain(Checked())(torch.ones(3)).graph_count == 1


def test_a_tensor_without_values_is_not_refused():
    assert Checked()(torch.ones(2, device="meta")).is_meta
    with FakeTensorMode():
        assert Checked()(torch.ones(2)).shape == ()


class Scaled(torch.nn.Module):
    def forward(self, x, scale):
        return linattn.linear_attention(x, x, x, normalize=False, scale=scale)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_refuses_another_scale_than_it_has_kept():
    x, scale = torch.randn(1, 2, 5, 4), torch.tensor(0.3)
    program = traced(Scaled(), (x, scale))
    assert torch.equal(program(x + 1, scale), Scaled()(x + 1, scale))
    with pytest.raises(RuntimeError, match=r"scale is a constant, and was traced as 0\.3"):
        program(x, 2 * scale)
