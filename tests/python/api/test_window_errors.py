"""What windowed attention refuses."""

import re

import pytest
import torch
from contract import F64
from descriptions import WINDOW
from descriptions.arguments import attention_call
from descriptions.window import used_state
from refusals import assert_refused

import linattn
from linattn import WindowState, windowed_attention_with_state

OPS = torch.ops.linattn
SIZES = {"window": 3, "sinks": 2}
X = torch.randn(2, 2, 1, 4)
STATE = used_state([X] * 3, [2, 9], **SIZES)
BAD_ARGUMENTS = [
    ({"sinks": -1}, ValueError, "sinks must not be negative, got -1"),
    ({"sinks": 2.0}, TypeError, "sinks must be an int, got 2.0"),
    ({"sinks": 1}, ValueError, "state.key must have shape [2, 2, 4, 4], which is [N, Hk, sinks +"),
    ({"softmax_scale": float("nan")}, ValueError, "softmax_scale must be finite, got nan"),
    ({"eps": -1.0}, ValueError, "eps must be finite and not negative, got -1"),
    ({"key": X.double()}, TypeError, "key must"),
    ({"value": X[:1]}, ValueError, "value must have shape [B, H, T, V] = [2, 2, 1, 4]"),
    ({"state": STATE._replace(key=STATE.key[..., :3])}, ValueError, "state.key must have shape"),
    ({"state": STATE._replace(key=STATE.key[0])}, ValueError, "state.key must have shape"),
    ({"state": STATE._replace(z=STATE.z[:1])}, ValueError, "state.z must have shape [2, 2, 4]"),
    (
        {"state": STATE._replace(length=STATE.length[:1])},
        ValueError,
        "state.length must have shape",
    ),
    ({"state": STATE[:]}, TypeError, "state must be a WindowState, got tuple"),
    ({"feature_map": None}, ValueError, "state.kv must have shape [2, 2, 0, 4]"),
    ({"feature_map": 3}, TypeError, "feature_map must be a name, a callable or None, got 3"),
    ({"feature_map": lambda x: x[:, :1]}, ValueError, "query_features must have shape"),
]
WHOLE = [({"cu_seqlens": torch.tensor([0, 1])}, ValueError, "cu_seqlens needs a batch of 1")]
IN_PLACE = [
    ({"state": STATE._replace(value=STATE.value.half())}, TypeError, "state.value must be float32"),
    ({"state": STATE._replace(length=STATE.length.int())}, TypeError, "state.length must be int64"),
    ({"read_slots": [0, 2]}, ValueError, "read_slots must be below the state's 2 rows, got 2"),
    ({"state": None}, TypeError, "state must be a WindowState, got NoneType"),
    ({"state": STATE._replace(value=STATE.key)}, ValueError, "state.key is updated in place and"),
    ({"slots": torch.tensor([1, 1])}, ValueError, "slots must not repeat, got 1 twice"),
    ({"slots": torch.tensor([0, 2])}, ValueError, "slots must be below the state's 2 rows, got 2"),
    ({"linear_log_weight": torch.zeros(2, requires_grad=True)}, RuntimeError, "not differentiable"),
]


@pytest.mark.parametrize("feature_map", ["elu", torch.exp], ids=["named", "callable"])
@pytest.mark.parametrize(
    ("run", "changes", "error", "message"),
    [(WINDOW.call, *row) for row in BAD_ARGUMENTS + WHOLE]
    + [(WINDOW.step, *row) for row in BAD_ARGUMENTS + IN_PLACE],
)
def test_bad_arguments_are_refused_and_change_nothing(feature_map, run, changes, error, message):
    good = attention_call([X] * 3, STATE, feature_map=feature_map, **SIZES)
    assert_refused(run, good, changes, error, message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_features": X}, "state_key_features must be given exactly when"),
        ({"state_key_features": STATE.key}, "state_key_features must be given exactly when"),
        ({"query_features": X, "feature_map": None}, "need a feature_map, got None"),
        ({"query_features": X[..., :3]}, "key_features must have shape [B, Hk, T, F]"),
    ],
)
def test_features_must_fit_each_other(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        OPS.windowed_attention_with_state(X, X, X, *STATE, **SIZES, **options)


SIX = torch.zeros(1, 2, 6, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": -1}, "window must not be negative, got -1"),
        ({"window": 2.5}, "window must be an int, got 2.5"),
        ({"eps": torch.ones((), requires_grad=True)}, "eps is a constant, but got a tensor"),
        ({"query": SIX[:, :, :5]}, "query must have key's length"),
        ({"key": SIX[0]}, "key must have 4 dimensions"),
        ({"key": SIX.to("meta")}, "key must be on query's device"),
        ({"feature_map": "l2norm"}, "needs non-negative features"),
        ({"linear_log_weight": torch.zeros(3)}, r"must have shape \[2\], got \[3\]"),
        ({"key_padding_mask": torch.zeros(1, 6)}, "must be bool"),
        (
            {"state": WindowState.zeros(1, 2, 8, 8, window=3)},
            r"state.key must have shape \[1, 2, 4, 8\]",
        ),
        (
            {"state": WindowState.zeros(1, 2, 8, 8, window=4, num_features=3)},
            "state.kv must have shape",
        ),
        (
            {"state": WindowState.zeros(1, 2, 8, 8, window=4, dtype=F64)},
            "state must be float32 for these inputs, got float64",
        ),
        ({"state": linattn.State.zeros(1, 2, 8, 8)}, "state must be a WindowState, got State"),
    ],
)
def test_bad_arguments_of_a_longer_call(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        windowed_attention_with_state(
            **({"query": SIX, "key": SIX, "value": SIX, "window": 4} | changes)
        )
