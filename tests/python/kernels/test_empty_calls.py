"""A call with a size of 0 returns at once, however large its other sizes are."""

import pytest
import torch
from descriptions import ATTENTION, CONV, GATED_SCAN, OPERATORS, RWKV4, SELECTIVE_SCAN, WINDOW
from descriptions.arguments import as_leaves, floating, parts, without

from linattn import models

pytestmark = pytest.mark.usefixtures("fresh_memory_holds_nan")

HUGE = 2**40
each_operator = pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)


def resized(op, inputs, batch, length):
    """The call without a state, on B,T tokens that take no memory."""

    def resize(x):
        sizes = [batch, *x.shape[1:]]
        sizes[op.time_axis] = length
        return op.at(x[:1], slice(1)).expand(sizes)

    return op.on_tokens(resize, without(inputs, "state"))


def check_is_empty(op, inputs):
    """The output has no elements, and each gradient has its tensor's shape and is 0."""
    inputs = as_leaves(inputs)
    out, leaves = op.call(inputs)[0], [*floating(inputs).values()]
    assert out.numel() == 0
    for leaf, grad in zip(leaves, torch.autograd.grad(out.sum(), leaves), strict=True):
        assert grad.shape == leaf.shape
        assert not grad.any()


@each_operator
@pytest.mark.parametrize("shape", [(HUGE, 0), (0, HUGE)], ids=["no tokens", "no sequences"])
def test_no_tokens(device, op, shape):
    check_is_empty(op, resized(op, op.draw(device, (1, 1)), *shape))


@pytest.mark.parametrize("options", [{"is_causal": False}, {"rule": "delta+channel"}], ids=str)
def test_no_tokens_under_attentions_options(device, options):
    inputs = ATTENTION.draw(device, (1, 1), rule=options.get("rule", "plain"))
    check_is_empty(ATTENTION, resized(ATTENTION, inputs | without(options, "rule"), HUGE, 0))


@pytest.mark.parametrize("shape", [(HUGE, 0), (0, HUGE)], ids=["no tokens", "no sequences"])
def test_no_tokens_in_the_named_models(device, shape):
    x, gate, weight = (
        torch.zeros(size, device=device, requires_grad=True)
        for size in ((*shape, 2, 4), (*shape, 2), (2, 4))
    )
    for out in (
        models.retention(x, x, x)[0],
        models.gla(x, x, x, x)[0],
        models.kda(x, x, x, x, gate)[0],
        models.rwkv6(x, x, x, x, weight)[0],
        models.ssd(x, gate, weight[:, 0], x, x, D=weight),
    ):
        assert out.shape == x.shape
        out.sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("op", [CONV, GATED_SCAN, RWKV4], ids=lambda op: op.name)
@pytest.mark.parametrize("shape", [(HUGE, 1), (1, HUGE)], ids=["sequences", "tokens"])
def test_no_channels(device, op, shape):
    inputs = resized(op, op.draw(device, (1, 1), channels=0), *shape)
    check_is_empty(op, inputs)
    state = op.call(inputs | {"state": None})[1]
    assert state.size(0) == shape[0]
    assert op.step(op.cut(inputs, slice(1)) | {"state": state}).shape == (shape[0], 1, 0)


def test_no_channels_in_many_groups(device):
    inputs = without(SELECTIVE_SCAN.draw(device, (1, 0), channels=0), "state")
    check_is_empty(SELECTIVE_SCAN, inputs | {x: inputs[x].expand(1, 0, HUGE, 4) for x in "BC"})


@pytest.mark.parametrize("op", [ATTENTION, WINDOW], ids=lambda op: op.name)
def test_many_query_heads_without_tokens_pass_the_state_on(device, op):
    inputs = op.draw(device, (2, 0), heads=1)
    expected = op.evaluate(inputs)
    actual = op.evaluate(inputs | {"query": inputs["query"].expand(-1, HUGE, -1, -1)})
    assert actual["out"].shape[:3] == (2, HUGE, 0)
    for name in parts(inputs["state"]):
        assert torch.equal(actual[name], expected[name])
        assert name == "state.length" or torch.equal(actual["d" + name], expected["d" + name])


@each_operator
def test_offsets_are_checked_even_so(op):
    inputs = without(op.draw("cpu", (1, 0)), "state")
    with pytest.raises(ValueError, match="cu_seqlens must end at or before the length, 0"):
        op.call(inputs | {"cu_seqlens": torch.tensor([0, 1])})
