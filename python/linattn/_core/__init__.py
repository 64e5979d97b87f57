"""The base layer: the compiled library, and what all operators share. It imports nothing else
of linattn. Importing it registers the operators and their rules under ``torch.func``. Those for
DTensors and for the FLOP counter follow when these are imported."""

from linattn._core import library, transforms  # noqa: F401
from linattn._core.deferred import import_after

import_after("torch.distributed.tensor", "linattn._core.sharding")
import_after("torch.utils.flop_counter", "linattn._core.flops")
