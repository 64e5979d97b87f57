"""What mamba3 and its step refuse. The step writes three fields, and a refused one writes none."""

import pytest
import torch
from descriptions.mamba3 import MAMBA3 as op
from refusals import assert_refused

from linattn.models import Mamba3State

EMPTY = Mamba3State.zeros(2, 2, 16, 8)
TOKENS = [
    ({"q": torch.ones(2, 3, 2, 1, 16)}, ValueError, "q must be [B, T, heads, D], or q, k and v"),
    ({"q": torch.ones(2, 3, 2, 9)}, ValueError, "q must be a tensor of shape [2, 3, 2, 16]"),
    ({"q": torch.ones(2, 3, 3, 16)}, ValueError, "q's 3 heads must divide v's 2, or be a multiple"),
    ({"k": torch.ones(2, 3, 3, 16)}, ValueError, "k's 3 heads must divide v's 2"),
    ({"k": torch.ones(2, 4, 2, 16)}, ValueError, "k must be a tensor of shape [2, 3, 2, 16]"),
    ({"v": torch.ones(2, 3, 2, 1025)}, ValueError, "v must have heads of 1 to 1024 channels"),
    ({"g": None}, TypeError, "g must be a tensor, got NoneType"),
    ({"g": torch.ones(2, 3, 2, device="meta")}, ValueError, "g must be on cpu, got meta"),
    ({"dt": torch.ones(2, 3, 1)}, ValueError, "dt must be a tensor of shape [2, 3, 2]"),
    ({"lam": torch.ones(2, 3, 2).long()}, TypeError, "lam must have a floating dtype"),
    ({"scale": "1"}, TypeError, "scale must be a float, got str"),
    ({"key_padding_mask": torch.ones(2, 3)}, TypeError, "key_padding_mask"),
    ({"cu_seqlens": torch.tensor([0, 1, 3])}, ValueError, "cu_seqlens"),
    ({"state": EMPTY.kv}, TypeError, "state must be a Mamba3State or a tuple (kv, key, value)"),
    ({"state": EMPTY._replace(value=None)}, TypeError, "state.value must be a tensor"),
    ({"state": EMPTY.select([0])}, ValueError, "state.kv must be a tensor of shape [2, 2, 16, 8]"),
    ({"state": Mamba3State.zeros(2, 2, 16, 8, rank=2)}, ValueError, "state.key must be a tensor"),
]
SERVING = [
    ({"lam": torch.ones(2, 3, 2, requires_grad=True)}, RuntimeError, "lam requires a gradient"),
    ({"slot": [0, 1]}, TypeError, "unexpected keyword argument 'slot'"),
    ({"slots": [1, 1]}, ValueError, "slots must not repeat, got 1 twice"),
    ({"accepted": [4, 0]}, ValueError, "accepted must be from 0 to the length, 3, got 4"),
    ({"accepted": [1, 0], "dry_run": True}, ValueError, "dry_run"),
]


@pytest.mark.parametrize("call", [op.call, op.step])
def test_wrong_arguments_are_named(call):
    for changes, error, message in TOKENS + SERVING * (call == op.step):
        assert_refused(call, op.draw("cpu", (2, 3)), changes, error, message)


@pytest.mark.parametrize("field", Mamba3State._fields)
def test_a_field_that_a_step_cannot_write_leaves_the_others_alone(field):
    inputs = op.draw("cpu", (2, 3))
    state, x = inputs["state"], getattr(inputs["state"], field)
    for fault, error in [(x.double(), TypeError), (x[:1].expand_as(x), ValueError)]:
        changes = {"state": state._replace(**{field: fault})}
        assert_refused(op.step, inputs, changes, error, f"state.{field}")


def test_the_operator_refuses_a_packed_sequence_that_ends_within_a_token():
    x, gate = torch.ones(1, 8, 1, 2), torch.ones(1, 8, 1)
    options = {"cu_seqlens": torch.tensor([0, 6, 8]), "own_weight": gate, "rank": 4}
    with pytest.raises(ValueError, match="cu_seqlens must be multiples of the rank, 4, got 6"):
        torch.ops.linattn.weighted_attention(x, x, x, gate, gate, **options)
