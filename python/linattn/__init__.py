"""Linear attention for PyTorch: time linear in length, constant cost per generated token."""

from linattn import nn, reference
from linattn._functional import decode_step, linear_attention, linear_attention_with_state
from linattn._library import build_info
from linattn._state import State

__all__ = [
    "State",
    "build_info",
    "decode_step",
    "linear_attention",
    "linear_attention_with_state",
    "nn",
    "reference",
]
