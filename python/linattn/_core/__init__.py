"""The base layer: the compiled library, and what all operators share. It imports nothing else
of linattn. Importing it registers the operators and their rules under ``torch.func``."""

from linattn._core import library, transforms  # noqa: F401
