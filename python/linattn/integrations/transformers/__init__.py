"""Runs models from ``transformers`` on linattn's kernels.

:func:`accelerate` is for a model with recurrent layers. Most layers keep their code, and only their
convolution and their recurrence are replaced. :func:`compare`, :func:`linearize`, :func:`fit` and
:func:`load` are for a softmax model. Nothing changes for other models in the process.
"""

from linattn._pickles import publish

from ._accelerate import accelerate
from ._accelerate.old_pickles import _empty_layer  # noqa: F401  (pickles name it here)
from ._linearize import compare, fit, linearize, load

__all__ = ["accelerate", "compare", "fit", "linearize", "load"]

publish(__name__)
