"""Linear attention for PyTorch: time linear in length, constant cost per generated token."""

from linattn import (
    compat,
    distributed,
    feature_maps,
    integrations,
    models,
    nn,
    onnx,
    parity,
    reference,
)
from linattn._core.library import build_info, cmake_prefix_path
from linattn._ops.attention import decode_step, linear_attention, linear_attention_with_state
from linattn._ops.convolution import causal_conv1d, causal_conv1d_step, causal_conv1d_with_state
from linattn._ops.invariance.mode import batch_invariant
from linattn._ops.norm import gated_rms_norm
from linattn._ops.states import State, WindowState
from linattn._ops.window import (
    windowed_attention,
    windowed_attention_with_state,
    windowed_decode_step,
)
from linattn._pickles import publish

__version__ = "0.2.0"  # pyproject.toml and CMakeLists.txt read it here

__all__ = [
    "State",
    "WindowState",
    "batch_invariant",
    "build_info",
    "causal_conv1d",
    "causal_conv1d_step",
    "causal_conv1d_with_state",
    "cmake_prefix_path",
    "compat",
    "decode_step",
    "distributed",
    "feature_maps",
    "gated_rms_norm",
    "integrations",
    "linear_attention",
    "linear_attention_with_state",
    "models",
    "nn",
    "onnx",
    "parity",
    "reference",
    "windowed_attention",
    "windowed_attention_with_state",
    "windowed_decode_step",
]

publish(__name__)
