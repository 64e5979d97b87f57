"""What users have stored must open in every later release. Never rewrite a file in stored/."""

from pathlib import Path

import pytest
import torch
from contract import assert_within

from linattn import State, WindowState
from linattn.feature_maps import Learned, RandomFeatures, Taylor
from linattn.nn import LinearAttention, WindowedAttention

LAYERS = {
    "random": lambda: LinearAttention(8, 2, is_causal=True, feature_map=RandomFeatures(4, 6)),
    "taylor": lambda: LinearAttention(8, 2, is_causal=True, feature_map=Taylor(4, 2)),
    "window": lambda: WindowedAttention(8, 2, window=3, feature_map=Learned(2, 4, 6)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_stored_layer_continues_from_its_stored_state(name):
    stored = torch.load(Path(__file__).with_name("stored") / "version_1.pt")[name]
    layer = LAYERS[name]()
    layer.load_state_dict(stored["state_dict"])
    assert type(stored["state"]) is (WindowState if name == "window" else State)
    assert_within(layer.step(stored["x"], stored["state"])[0], stored["y"], 1e-5)
