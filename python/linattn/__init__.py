"""Linear attention for PyTorch: time linear in length, constant cost per generated token."""

from linattn import _transforms, distributed, nn, reference  # noqa: F401
from linattn._functional import decode_step, linear_attention, linear_attention_with_state
from linattn._library import build_info, cmake_prefix_path
from linattn._state import State

__all__ = [
    "State",
    "build_info",
    "cmake_prefix_path",
    "decode_step",
    "distributed",
    "linear_attention",
    "linear_attention_with_state",
    "nn",
    "reference",
]
