"""Refuses a call for the values of its masks and marks."""

from typing import Any

import torch
from torch import Tensor

from linattn._core.checks import is_capturing, may_be_any, refuse_if


def may_be_replayed(tokens: Tensor, cache: Any) -> bool:
    """Whether the call may become a CUDA graph, as ``generate`` makes for a static cache."""
    if tokens.is_cpu or cache is None:
        return False
    is_static = getattr(cache, "is_compileable", False)
    return is_capturing(tokens) or (torch.compiler.is_compiling() and is_static)


class Refusals:
    """Raises at once, unless the call is replayed. A CUDA graph can neither wait for a value nor
    raise, so there the conditions are gathered, and the model's output becomes NaN."""

    def __init__(self, is_replayed: bool) -> None:
        self.is_replayed = is_replayed
        self.gathered: Tensor | None = None

    def check(self, condition: Tensor, message: str) -> None:
        """Refuse the call if any element of ``condition`` is True."""
        if not self.is_replayed:
            if may_be_any(condition):  # which is quicker than the operator
                refuse_if(condition, message)
        elif self.gathered is None:
            self.gathered = condition.any()
        else:
            self.gathered = self.gathered | condition.any()
