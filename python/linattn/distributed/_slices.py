"""Where a rank's tokens lie in the whole row, and which ranks share a sequence with it."""

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from linattn.distributed._ranks import gather


class Slice(NamedTuple):
    """This rank's tokens. Its first sequence may continue one of earlier ranks, and later ranks
    may continue its last."""

    group: Any
    earlier: tuple[int, int]  # the range of ranks whose states reach this one
    later: tuple[int, int]  # the range of ranks that this one's state reaches
    start: int = 0  # the first token that is handed on; T if no later rank needs any
    is_crossed: bool = True  # whether the state of earlier ranks passes through to later ones
    cu_seqlens: Tensor | None = None  # the offsets of the sequences within this rank's tokens

    @classmethod
    def of_one_sequence(cls, group: Any) -> "Slice":
        """A slice that is described without knowing any lengths, and hands on all its tokens."""
        rank = dist.get_rank(group)
        return cls(group, (0, rank), (rank + 1, dist.get_world_size(group)))

    def handed_on(self, x: Any, dim: int = 1) -> Any:
        """The tokens of the sequence that later ranks continue. None, and a tensor without
        that dimension, stay as they are."""
        if x is None or x.dim() <= dim or self.start == 0:
            return x
        return x.narrow(dim, self.start, x.size(dim) - self.start)

    def crossed(self, x: Any) -> Any:
        """The tokens of ``[B, T, ...]`` that an earlier state crosses on its way to later ranks:
        all or none. None, and a tensor without tokens, stay as they are."""
        return x if x is None or x.dim() < 2 or self.is_crossed else x[:, :0]

    def with_later_sequences(self, state: Tensor) -> Tensor:
        """The first sequence's state, followed by zeros for this rank's other packed sequences."""
        if self.cu_seqlens is None:
            return state
        return torch.cat([state, state.new_zeros(self.cu_seqlens.size(0) - 2, *state.shape[1:])])


def locate(x: Tensor, cu_seqlens: Tensor | None, group: Any) -> Slice:
    """The slice of x, ``[B, T, E]``. It waits for a GPU.

    ``cu_seqlens`` must be the same on every rank, so that all refuse wrong offsets together.
    """
    rank = dist.get_rank(group)
    lengths = gather(torch.full([], x.size(1), device=x.device), group).tolist()
    bounds = [0, *accumulate(lengths)]
    offsets = [0, bounds[-1]] if cu_seqlens is None else cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] > bounds[-1] or any(a > b for a, b in pairwise(offsets)):
        raise ValueError(
            "linattn: cu_seqlens must start at 0, never decrease, and end within the "
            f"{bounds[-1]} tokens of all ranks, got {cu_seqlens}"
        )
    # The sequence of the token at each bound. Tokens past the last offset count as one more.
    sequences = [bisect_right(offsets, bound) - 1 for bound in bounds]
    first, last, begin = sequences[rank], sequences[rank + 1], bounds[rank]
    earlier = (min(max(bisect_left(sequences, first) - 1, 0), rank), rank)
    later = (rank + 1, min(bisect_right(sequences, last), len(lengths)))
    is_continued = last < len(offsets) - 1
    start = max(offsets[last] - begin, 0) if is_continued else lengths[rank]
    if cu_seqlens is not None:
        ends = [min(end - begin, lengths[rank]) for end in offsets[first + 1 : last + 2]]
        cu_seqlens = cu_seqlens.new_tensor([0, *(ends or [0])])
    is_crossed = is_continued and first == last and rank > 0
    return Slice(group, earlier, later, start, is_crossed, cu_seqlens)
