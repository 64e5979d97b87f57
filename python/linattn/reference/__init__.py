"""The operators in plain PyTorch, for reading and for tests.

It computes in the state's dtype, checks no arguments, and is never used by the library itself.
"""

from linattn._pickles import publish
from linattn.reference._attention import linear_attention, linear_attention_with_state
from linattn.reference._convolution import causal_conv1d, causal_conv1d_with_state
from linattn.reference._delta import gated_delta_product, gated_delta_rule, gdn2
from linattn.reference._mamba3 import mamba3
from linattn.reference._mlstm import mlstm
from linattn.reference._norm import gated_rms_norm
from linattn.reference._rwkv6 import rwkv6
from linattn.reference._rwkv7 import rwkv7
from linattn.reference._scans import gated_scan, rwkv4, selective_scan
from linattn.reference._ssd import ssd
from linattn.reference._window import windowed_attention, windowed_attention_with_state

__all__ = [
    "causal_conv1d",
    "causal_conv1d_with_state",
    "gated_delta_product",
    "gated_delta_rule",
    "gated_rms_norm",
    "gated_scan",
    "gdn2",
    "linear_attention",
    "linear_attention_with_state",
    "mamba3",
    "mlstm",
    "rwkv4",
    "rwkv6",
    "rwkv7",
    "selective_scan",
    "ssd",
    "windowed_attention",
    "windowed_attention_with_state",
]


publish(__name__)
