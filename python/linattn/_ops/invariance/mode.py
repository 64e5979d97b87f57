"""The context manager, and the mode by which it replaces torch's functions."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from linattn._core.library import set_batch_invariant
from linattn._ops.invariance.functions import REPLACEMENTS


class _Thread(threading.local):
    """A copy of the library's flag, which ``torch.compile`` can read and guard on."""

    is_invariant = False


_thread = _Thread()


class _Replacing(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in REPLACEMENTS:
            replacement, keywords = REPLACEMENTS[func]
            if all(name in keywords for name in kwargs):
                out = replacement(*args, **kwargs)
                if out is not None:
                    return out
        if func is torch.Tensor.unflatten:  # which torch.compile cannot trace from inside a mode
            return torch.unflatten(*args, **kwargs)
        return func(*args, **kwargs)


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Make a sequence's results the same to the bit, whatever else its call holds.

    They then depend on neither the batch, its packing, the number of threads, nor cuts between
    calls at multiples of 64 tokens. That holds for linattn's operators and layers, and for torch's
    linear layers, norms and common activations, which docs/serving.md lists. Gradients work, but
    are not invariant. The mode is slower, and belongs to the calling thread::

        with linattn.batch_invariant():
            assert torch.equal(model(x)[:1], model(x[:1]))
    """
    in_library, in_python = set_batch_invariant(True), _thread.is_invariant
    _thread.is_invariant = True
    try:
        with _Replacing():
            yield
    finally:
        set_batch_invariant(in_library)
        _thread.is_invariant = in_python


def is_batch_invariant() -> bool:
    return _thread.is_invariant
