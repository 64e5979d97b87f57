"""Documents that are packed into the rows of a batch.

The operators take packed sequences only in a batch of one. So a caller with several packed rows
lays them end to end, and passes the documents' offsets as ``cu_seqlens``.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Documents(NamedTuple):
    """The documents of a ``[B, T]`` batch. Padding belongs to the document before it."""

    numbers: Tensor  # [B, T]: each token's document, counted through all rows
    offsets: Tensor  # [N + 1]: where the documents start, with the rows laid end to end

    @classmethod
    def starting_at(cls, starts: Tensor) -> "Documents":
        """``starts`` is bool ``[B, T]``. Each row's first token starts a document in any case."""
        firsts = (starts | (torch.arange(starts.size(1), device=starts.device) == 0)).flatten()
        offsets = torch.cat([firsts.nonzero()[:, 0], torch.ones_like(firsts).sum(0, keepdim=True)])
        return cls(firsts.cumsum(0).view(starts.shape) - 1, offsets)

    def positions(self, padding: Tensor | None) -> Tensor:
        """``[B, T]``: how many tokens of its document precede each token."""
        counts = torch.ones_like(self.numbers) if padding is None else (~padding).long()
        before = counts.flatten().cumsum(0) - counts.flatten()
        return before.view_as(counts) - before[self.offsets[self.numbers]]

    def keywords(self, padding: Tensor | None) -> dict[str, Tensor | None]:
        """Those of an operator whose tokens are laid :func:`end_to_end`."""
        mask = None if padding is None else end_to_end(padding)
        return {"key_padding_mask": mask, "cu_seqlens": self.offsets}


def end_to_end(x: Tensor) -> Tensor:
    """``[B, T, ...]`` as ``[1, B·T, ...]``."""
    return x.flatten(0, 1)[None]
