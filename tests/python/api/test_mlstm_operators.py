"""The operators that mlstm is composed of, and what mlstm refuses before it calls them."""

import pytest
import torch
from contract import BF16, F16, F32, assert_equal, random_mask
from descriptions import MLSTM
from descriptions.arguments import on_state, on_tensors, parts, replace
from refusals import assert_refused
from torch.utils._python_dispatch import TorchDispatchMode

from linattn.models import MLSTMState

OPS = torch.ops.linattn


def test_opcheck(device):
    def leaf(*shape, dtype=F32):
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)

    i, f, m = leaf(1, 9, 2), leaf(1, 9, 2, dtype=BF16), leaf(2, 2)
    packing = random_mask((1, 9), 0.3, device), torch.tensor([0, 4, 9], device=device)
    slots = torch.tensor([1], device=device)
    for operator, arguments in [
        (OPS.mlstm_gates_with_state, (i, f, m, *packing)),
        (OPS.mlstm_gates_step, (i.detach(), f.detach(), m.detach().clone(), None, slots)),
        (OPS.mlstm_divisor, (f, i)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


class Calls(TorchDispatchMode):
    """Lists linattn's operators that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.all = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "linattn":
            self.all.append((func, args))
        return func(*args, **kwargs or {})


def test_xlstms_heads_stay_on_tensor_cores_in_bfloat16():
    """Only the gated kernels save checkpoints, whose size is the same without a GPU."""
    inputs = MLSTM.draw("meta", (1, 100), BF16, key_dim=256, value_dim=512)
    with Calls() as calls:
        MLSTM.call(inputs), MLSTM.step(inputs)
    attended = [arguments[:5] for func, arguments in calls.all if "attention" in func.name()]
    assert len(attended) == 4
    for operands in attended:
        assert OPS._weighted_attention_forward(*operands, False, saves=True)[2].numel() > 0


def test_a_plain_tuple_is_a_state_and_zeros_are_the_empty_one():
    inputs = MLSTM.draw("cpu", (2, 5))
    zeros = MLSTMState.zeros(2, 2, 16, 8)
    expected = MLSTM.results(inputs | {"state": None})
    assert_equal(MLSTM.results(inputs | {"state": tuple(zeros)}), expected)
    out = MLSTM.step(inputs | {"state": tuple(zeros)})
    assert_equal({"out": out} | parts(zeros), expected)


def test_mixed_dtypes_are_rounded_only_after_the_division():
    inputs = MLSTM.draw("cpu", (2, 5), F16)
    wide = on_tensors(torch.Tensor.float, inputs)
    mixed = inputs | {"q": wide["q"], "f": inputs["f"].double()}
    mixed = on_state(torch.Tensor.double, mixed)
    expected = MLSTM.results(wide)
    assert_equal(MLSTM.results(mixed), expected | {"out": expected["out"].half()})


def changed(name, change):
    return lambda x: replace(x, {name: change((x | parts(x["state"]))[name])})


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (changed("i", lambda x: x[..., :1]), ValueError, "i must be a tensor of shape"),
        (changed("f", torch.Tensor.long), TypeError, "f must have a floating dtype"),
        (changed("k", lambda x: x[..., :3]), ValueError, "k must have shape"),
        (changed("q", lambda x: x.clone().requires_grad_()), RuntimeError, "not differentiable"),
        (changed("state.kv", lambda x: x[..., :3]), ValueError, "state.kv must be a tensor"),
        (changed("state.kv", torch.Tensor.double), TypeError, "state.kv must be"),
        (changed("v", lambda x: x.clone().requires_grad_()), RuntimeError, "v requires a gradient"),
        (changed("v", lambda x: x[..., :0]), ValueError, "v's last size must be from 1"),
        (changed("state.z", lambda x: x[..., :3]), ValueError, "state.z must be a tensor"),
        (changed("state.z", torch.Tensor.double), TypeError, "state.z must be"),
        (changed("state.z", lambda x: x[:1].expand_as(x)), ValueError, "must not overlap"),
        (changed("state.z", lambda x: x.clone().requires_grad_()), RuntimeError, "state.z"),
        (changed("state.m", lambda x: x[..., None]), ValueError, "state.m must be a tensor"),
        (changed("state.m", torch.Tensor.bfloat16), TypeError, "state.m must be float32"),
        (lambda x: {"state": x["state"].kv}, TypeError, "state must be an MLSTMState"),
        (lambda x: {"eps": -1.0}, ValueError, "eps must not be negative"),
        (lambda x: {"eps": None}, TypeError, "eps must be a float"),
        (lambda x: {"scale": float("nan")}, ValueError, "scale must be"),
    ],
)
def test_a_refused_step_changes_no_part_of_the_state(spoil, error, message):
    inputs = MLSTM.draw("cpu", (2, 3))
    inputs["i"] += 5  # so that m would change
    assert_refused(MLSTM.step, inputs, spoil(inputs), error, message)
