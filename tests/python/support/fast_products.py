"""Lets tests reach each product of `_ops.linear` with small layers, on any processor."""

import pytest
import torch

from linattn._core.torch_private import onednn_takes
from linattn._ops import linear

STREAMED, ONEDNN = "linattn::_streamed_linear", "mkldnn::_linear_pointwise"
FEW, MANY = 4, 12  # rows
ON_MANY = {ONEDNN} if onednn_takes(torch.float32) else set()


@pytest.fixture
def small_layers_gain(monkeypatch):
    for name in ("FEWEST_WEIGHTS", "FEWEST_OUTPUTS", "FEWEST_INPUTS", "FEWEST_ONEDNN_INPUTS"):
        monkeypatch.setattr(linear, f"_{name}", 1)
    monkeypatch.setattr(linear, "_LARGE", 0)
    limits = dict.fromkeys([torch.bfloat16, torch.float16], linear.Limits(FEW))
    limits[torch.float32] = linear.Limits(FEW, bool(ON_MANY))
    monkeypatch.setattr(linear, "_limits", lambda dtype: limits.get(dtype, linear.Limits()))


def fast_products(run):
    """Which of the two products other than torch's own `run` calls."""
    with torch.profiler.profile(acc_events=True) as profile:
        run()
    return {x.name for x in profile.events()} & {STREAMED, ONEDNN}
