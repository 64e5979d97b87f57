"""Other packages' function names, argument orders, keywords and defaults, on linattn's kernels.

None of these modules needs the package that it is named after.
"""

from linattn.compat import causal_conv1d, fla, mamba_ssm

__all__ = ["causal_conv1d", "fla", "mamba_ssm"]
