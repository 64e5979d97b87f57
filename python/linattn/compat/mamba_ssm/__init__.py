"""The functions that the layers of ``mamba_ssm`` call, on :mod:`linattn.models`.

Shapes use B for the batch, T for the length, C for the channels, G for the groups and S for the
size of the state. Mamba-2 has H heads of P channels. States are returned in float32, or in float64
for float64 tokens. ``chunk_size`` and ``checkpoint_lvl`` have no effect.
"""

from linattn._pickles import publish
from linattn.compat.mamba_ssm._mamba import mamba_inner_fn, selective_scan_fn
from linattn.compat.mamba_ssm._mamba2 import (
    mamba_chunk_scan_combined,
    mamba_split_conv1d_scan_combined,
)
from linattn.compat.mamba_ssm._update import selective_state_update

__all__ = [
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]

publish(__name__)
