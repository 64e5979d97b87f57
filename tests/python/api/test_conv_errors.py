"""What the short convolution refuses."""

import pytest
import torch
from descriptions import CONV
from descriptions.arguments import tensors
from refusals import assert_refused

GOOD = CONV.draw("cpu", (2, 1), channels=4, taps=3, activation=None)
X, WEIGHT, BIAS, STATE = tensors(GOOD).values()
BAD_ARGUMENTS = [
    ({"x": X[0]}, ValueError, "x must have 3 dimensions, [B, T, C], got shape [1, 4]"),
    ({"x": X.int()}, TypeError, "x must be float32, bfloat16, float16 or float64, got int32"),
    ({"weight": None}, TypeError, "x and weight must be tensors, got None"),
    ({"weight": WEIGHT[:, None]}, ValueError, "weight must have 2 dimensions, [C, W]"),
    ({"weight": WEIGHT.T}, ValueError, "weight must have shape [C, W] = [4, 4], got [3, 4]"),
    ({"weight": WEIGHT[:, :0]}, ValueError, "weight's last size must be at least 1, got 0"),
    ({"weight": WEIGHT.half()}, TypeError, "weight must be float32, got float16"),
    ({"weight": WEIGHT.to("meta")}, ValueError, "weight must be on x's device, cpu, got meta"),
    ({"bias": BIAS[:1]}, ValueError, "bias must have shape [C] = [4], got [1]"),
    ({"bias": BIAS.double()}, TypeError, "bias must be float32, got float64"),
    ({"state": STATE.mT}, ValueError, "[N, C, W - 1] = [2, 4, 2], got [2, 2, 4]"),
    ({"activation": "gelu"}, ValueError, "activation must be None or 'silu', got 'gelu'"),
    ({"key_padding_mask": X[..., 0]}, TypeError, "(True = ignore) must be bool, got float32"),
    ({"key_padding_mask": X[0] > 0}, ValueError, "key_padding_mask must have shape [B, T]"),
    ({"cu_seqlens": torch.tensor([0, 1])}, ValueError, "cu_seqlens needs a batch of 1"),
]
WHOLE = [({"state": STATE.half()}, TypeError, "state must be float32, got float16")]
IN_PLACE = [
    ({"state": STATE.double()}, TypeError, "must be float32, bfloat16 or float16, got float64"),
    ({"state": None}, ValueError, "state must be a tensor, got None"),
    ({"state": STATE[:1].expand_as(STATE)}, ValueError, "must not overlap itself"),
    ({"bias": STATE.flatten()[:4]}, ValueError, "must not share memory with bias"),
    ({"weight": WEIGHT.clone().requires_grad_()}, RuntimeError, "but weight requires a gradient"),
]


@pytest.mark.parametrize(
    ("run", "changes", "error", "message"),
    [(CONV.call, *row) for row in BAD_ARGUMENTS + WHOLE]
    + [(CONV.step, *row) for row in BAD_ARGUMENTS + IN_PLACE],
)
def test_bad_arguments_are_refused_and_change_nothing(run, changes, error, message):
    assert_refused(run, GOOD, changes, error, message)
