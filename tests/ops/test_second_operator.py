"""All that the operator in gain.cpp gets from its table. ctest builds it and runs this file."""

import os
import re

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from linattn._core.transforms import register_rules

torch.ops.load_library(os.environ["LINATTN_SECOND_OPERATOR"])
RULES = register_rules("linattn_test")
OPS = torch.ops.linattn_test


def reference(x, offset, state, gain):
    totals = state[:, None] + (gain * x + offset).cumsum(1)
    return totals, totals[:, -1]


def inputs(*stack, length=5, dtype=torch.float64):
    shapes = [(2, length, 3), (2, length, 3), (2, 3), (3,)]
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*stack, *shape, dtype=dtype, generator=generator) for shape in shapes]


def test_schemas():
    given = "Tensor? offset=None, Tensor? state=None, Tensor? gain=None"
    for name, schema in {
        "gain": "(Tensor x, Tensor? offset=None, Tensor? gain=None, int power=2) -> Tensor",
        "gain_with_state": f"(Tensor x, {given}) -> (Tensor, Tensor)",
        "gain_step": "(Tensor x, Tensor? offset, Tensor(a!) state, Tensor? gain=None) -> Tensor",
        "_gain_forward": (
            f"(Tensor x, bool returns_state, {given}, int power=2) -> (Tensor, Tensor, Tensor)"
        ),
        "_gain_backward": (
            "(Tensor grad_out, Tensor? grad_state, Tensor factor, bool wants_gain_grad, Tensor x, "
            f"{given}, int power=2) -> (Tensor, Tensor, Tensor, Tensor)"
        ),
    }.items():
        assert str(getattr(OPS, name).default._schema) == f"linattn_test::{name}{schema}"


def test_results_and_gradients():
    x, offset, state, gain = given = [x.requires_grad_() for x in inputs()]
    assert_close(OPS.gain_with_state(*given), reference(*given))
    assert_close(OPS.gain(x, None, gain), (gain**2 * x).cumsum(1))
    assert torch.autograd.gradcheck(OPS.gain_with_state, given)
    assert torch.autograd.gradcheck(OPS.gain, (x, None, gain, 3))
    assert torch.autograd.gradcheck(OPS.gain_with_state, (x, offset, state, gain.detach()))


def test_opcheck():
    given = [x.requires_grad_() for x in inputs()]
    for op, arguments in ((OPS.gain_with_state, given), (OPS.gain_step, inputs(length=1))):
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


def test_the_step_updates_the_state_and_its_version():
    given = inputs(length=1)
    expected, version = reference(*given), given[2]._version
    assert_close((OPS.gain_step(*given), given[2]), expected)
    assert given[2]._version > version


@pytest.mark.parametrize("transform", [lambda call: call, vmap])
def test_autocast(transform):
    x, offset, state, gain = inputs(*([4] if transform is vmap else []), dtype=torch.float32)
    call = transform(OPS.gain_with_state)
    with torch.autocast("cpu", torch.bfloat16):
        actual = call(x, offset, state, gain)
    assert_close(actual, call(x.bfloat16(), offset, state, gain), rtol=0, atol=0)


@pytest.mark.parametrize("with_gain", [False, True])  # which vmap cannot fold into the batch
def test_vmap_of_grad(with_gain):
    def gradients(call):
        def loss(*given):
            out, state = call(*given)
            return out.sin().sum() + state.square().sum()

        return vmap(grad(loss, tuple(range(len(stacks)))))(*stacks)

    stacks = inputs(4)[: 4 if with_gain else 3]
    expected = gradients(lambda x, offset, state, gain=1: reference(x, offset, state, gain))
    assert_close(gradients(OPS.gain_with_state), expected)


def freed(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda x: None, "x must be a tensor, got None"),
        ("state", lambda x: None, "state must be a tensor, got None"),
        ("gain", lambda x: x.to("meta"), "gain must be on x's device, cpu, got meta"),
        ("offset", freed, "offset needs 48 bytes of storage, got 0"),
        ("state", lambda x: x[:1].expand(2, 3), "state is updated in place and must not overlap"),
        ("gain", torch.Tensor.requires_grad_, "gain_step is not differentiable, but gain requires"),
    ],
)
def test_checks(name, spoil, message):
    given = dict(zip(("x", "offset", "state", "gain"), inputs(length=1), strict=True))
    given[name] = spoil(given[name])
    with pytest.raises((TypeError, ValueError, RuntimeError), match=re.escape(message)):
        OPS.gain_step(**given)
