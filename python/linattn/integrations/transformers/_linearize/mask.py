"""The mask function of converted and of observed models, which builds nothing in advance."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from linattn._core.checks import has_values, refuse_if
from linattn._core.documents import Documents

_OTHER_PATTERN = "linattn: is_causal must hold, with no mask_function but the causal one"


class Mask:
    """Stands for the ``[B, 1, T, keys]`` mask, which is built only if a softmax layer needs it."""

    def __init__(
        self,
        *,
        mask_function: Callable[..., Tensor],
        allow_is_causal_skip: bool = True,
        **arguments: Any,
    ) -> None:
        # transformers clears this flag for packed documents, which our hook finds itself, and for
        # any pattern that is not plainly causal, which must be refused.
        if not allow_is_causal_skip:
            _check_causal(mask_function, arguments)
        self._arguments = arguments
        self._is_built = False
        self._dense: Tensor | None = None

    def dense(self, device: torch.device, documents: Documents | None = None) -> Tensor | None:
        """None where SDPA's ``is_causal`` is enough."""
        if not self._is_built:
            self._dense, self._is_built = self._build(documents), True
        return None if self._dense is None else self._dense.to(device)

    def _build(self, documents: Documents | None) -> Tensor | None:
        rule = masking_utils.causal_mask_function
        if (width := self._arguments.get("local_size")) is not None:
            rule = masking_utils.sliding_window_causal_mask_function(width)
        if documents is not None:
            numbers = documents.numbers.to(self._arguments["device"])
            apart = masking_utils.packed_sequence_mask_function(numbers)
            rule = masking_utils.and_masks(rule, apart)
        mask = self._arguments.get("attention_mask")
        may_skip = documents is None and (mask is None or has_values(mask))
        return masking_utils.sdpa_mask(
            **self._arguments, mask_function=rule, allow_is_causal_skip=may_skip
        )


def _check_causal(mask_function: Callable[..., Tensor], arguments: dict[str, Any]) -> None:
    """Refuse an overlay, and any pattern in which a token sees the next one."""
    if arguments.get("use_vmap"):
        raise ValueError(_OTHER_PATTERN)
    rows = torch.arange(arguments["batch_size"], device=arguments["device"])[:, None]
    queries = torch.arange(arguments["q_length"] - 1, device=rows.device) + arguments["q_offset"]
    refuse_if(mask_function(rows, 0, queries, queries + 1).any(), _OTHER_PATTERN)
