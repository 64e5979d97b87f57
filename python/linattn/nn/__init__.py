"""Attention layers, and the whole blocks of Gated DeltaNet, Mamba-2 and Mamba-3."""

from linattn._ops.mamba3_states import Mamba3LayerState
from linattn._ops.states import LayerState
from linattn._pickles import publish
from linattn.nn._convolution import ShortConvolution
from linattn.nn._from_layer import from_layer
from linattn.nn._gated_delta_net import GatedDeltaNet
from linattn.nn._linear_attention import LinearAttention
from linattn.nn._mamba2 import Mamba2
from linattn.nn._mamba3 import Mamba3
from linattn.nn._multihead import MultiheadLinearAttention, convert
from linattn.nn._norm import GatedRMSNorm
from linattn.nn._serving import Pending
from linattn.nn._windowed_attention import WindowedAttention

__all__ = [
    "GatedDeltaNet",
    "GatedRMSNorm",
    "LayerState",
    "LinearAttention",
    "Mamba2",
    "Mamba3",
    "Mamba3LayerState",
    "MultiheadLinearAttention",
    "Pending",
    "ShortConvolution",
    "WindowedAttention",
    "convert",
    "from_layer",
]

publish(__name__)
