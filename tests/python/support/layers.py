"""A small instance of every causal layer."""

import pytest
import torch
from contract import assert_within

from linattn.feature_maps import Learned, Taylor
from linattn.nn import GatedDeltaNet, LinearAttention, Mamba2, Mamba3, WindowedAttention

E = 24
DELTA = {"head_dim": 8, "num_value_heads": 4, "value_head_dim": 12}
BLOCKS = {
    "delta": lambda **more: GatedDeltaNet(E, 2, **DELTA | more),
    "kda": lambda **more: GatedDeltaNet(E, 2, decay="channel", **DELTA | more),
    "mamba2": lambda **more: Mamba2(E, **{"head_dim": 12, "state_size": 8, "num_groups": 2} | more),
}
SCRIPTABLE = {
    "linear": lambda: LinearAttention(E, 4, is_causal=True, num_kv_heads=2),
    "bare": lambda: LinearAttention(
        E, 4, is_causal=True, feature_map=Taylor(6, 3), normalize=False
    ),
    "window": lambda: WindowedAttention(
        E, 4, window=3, num_kv_heads=2, feature_map=Learned(2, 6, 10), linear_log_weight=0.0
    ),
}
MAMBA3 = {"head_dim": 12, "state_size": 8, "num_groups": 2}
MIMO = {"mimo_rank": 2, "output_norm": True}
UNCONVOLVED = {
    "mamba3": lambda **more: Mamba3(E, **MAMBA3 | more),
    "mimo": lambda **more: Mamba3(E, **MAMBA3 | MIMO | more),
}
LAYERS = SCRIPTABLE | BLOCKS | UNCONVOLVED
each_layer = pytest.mark.parametrize("name", LAYERS)


def in_order(state):
    """A state that steps have updated, in the form in which a whole call returns it."""
    return state.in_order() if hasattr(state, "in_order") else state


def in_another_dtype(field):
    return field.float() if field.dtype == torch.float64 else field.double()


def assert_same(actual, expected, bound=1e-5):
    for x, wanted in zip(actual, expected, strict=True):
        assert_within(x, wanted, bound)


def used_pool(layer, rows, device="cpu", dtype=None):
    """Each row has seen another number of tokens."""
    mask = torch.arange(rows, device=device) > torch.arange(rows, device=device)[:, None]
    with torch.no_grad():
        return layer.step(torch.randn(rows, rows, E, device=device, dtype=dtype), None, mask)[1]
