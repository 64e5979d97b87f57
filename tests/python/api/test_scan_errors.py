"""What the diagonal scans refuse."""

import pytest
import torch
from descriptions import GATED_SCAN, RWKV4, SELECTIVE_SCAN
from descriptions.scans import SCANS
from refusals import assert_refused

GOOD = {op: op.draw("cpu", (2, 1), channels=6) for op in SCANS}
X, A, B, STATE = (GOOD[SELECTIVE_SCAN][key] for key in ("x", "A", "B", "state"))
BAD_ARGUMENTS = {
    SELECTIVE_SCAN: [
        ({"x": X[0]}, ValueError, "x must have 3 dimensions, [B, T, C], got shape [1, 6]"),
        ({"x": X.int()}, TypeError, "x must be float32, bfloat16, float16 or float64, got int32"),
        ({"dt": X[..., :1]}, ValueError, "dt must have shape [B, T, C] = [2, 1, 6]"),
        ({"z": X[:1]}, ValueError, "z must have shape [B, T, C] = [2, 1, 6]"),
        ({"A": A[:, 0]}, ValueError, "A must have 2 dimensions, [C, S]"),
        ({"A": A[:, :0]}, ValueError, "A's last size must be at least 1, got 0"),
        ({"A": A.cfloat()}, TypeError, "A must be float32, bfloat16, float16 or float64"),
        ({"A": A.to("meta")}, ValueError, "A must be on x's device, cpu, got meta"),
        ({"B": B[:, :, 0]}, ValueError, "B must have 4 dimensions, [B, T, groups, S]"),
        ({"C": B[..., :2]}, ValueError, "C must have shape [B, T, groups, S] = [2, 1, 1, 4]"),
        (dict.fromkeys("BC", B.repeat(1, 1, 4, 1)), ValueError, "divide x's 6 channels, got 4"),
        ({"D": A}, ValueError, "D must have shape [C] = [6]"),
        ({"dt_limit": (1.0, 0.5)}, ValueError, "dt's limits must be in order, got 1 and 0.5"),
        ({"dt_limit": 1.0}, TypeError, "dt_limit must be two numbers, got 1.0"),
        ({"state": STATE.mT}, ValueError, "[N, C, S] = [2, 6, 4], got [2, 4, 6]"),
    ],
    GATED_SCAN: [
        ({"g": X[0, 0]}, ValueError, "g must have shape [B, T, C] = [2, 1, 6], got [6]"),
        ({"g": None}, TypeError, "x and g must be tensors, got None"),
        ({"state": STATE}, ValueError, "state must have shape [N, C] = [2, 6]"),
        ({"key_padding_mask": X[..., 0]}, TypeError, "(True = ignore) must be bool, got float32"),
    ],
    RWKV4: [
        ({"k": X[:1]}, ValueError, "k must have shape [B, T, C] = [2, 1, 6]"),
        ({"w": X}, ValueError, "w must have shape [C] = [6]"),
        ({"state": STATE}, ValueError, "state must have shape [N, 3, C] = [2, 3, 6]"),
    ],
}
IN_PLACE = [
    ({"state": STATE.double()}, TypeError, "must be float32, bfloat16 or float16, got float64"),
    ({"state": STATE[:1].expand_as(STATE)}, ValueError, "must not overlap itself"),
    ({"A": STATE[0]}, ValueError, "must not share memory with A"),
    ({"A": A.clone().requires_grad_()}, RuntimeError, "but A requires a gradient"),
    ({"slots": torch.tensor([1, 1])}, ValueError, "slots"),
    ({"slots": torch.tensor([0, 2])}, ValueError, "slots"),
]


@pytest.mark.parametrize(
    ("op", "run", "changes", "error", "message"),
    [(op, run, *row) for op in SCANS for run in (op.call, op.step) for row in BAD_ARGUMENTS[op]]
    + [(SELECTIVE_SCAN, SELECTIVE_SCAN.step, *row) for row in IN_PLACE],
)
def test_bad_arguments_are_refused_and_change_nothing(op, run, changes, error, message):
    assert_refused(run, GOOD[op], changes, error, message)
