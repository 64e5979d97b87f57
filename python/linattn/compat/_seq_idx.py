"""``seq_idx``, each token's sequence number, as the offsets that linattn takes."""

import torch
from torch import Tensor

from linattn._core.documents import Documents
from linattn.compat._checks import check_indices


def find_sequences(seq_idx: Tensor | None, tokens: Tensor) -> Documents | None:
    """Each run of equal numbers in a row of ``[B, T, ...]`` tokens is one sequence."""
    if seq_idx is None:
        return None
    check_indices("seq_idx", seq_idx, tokens.shape[:2], tokens.device)
    return Documents.starting_at(seq_idx != seq_idx.roll(1, 1)) if seq_idx.numel() else None


def for_first_sequences(states: Tensor, sequences: Documents) -> Tensor:
    """A state for each sequence: that of its row if it comes first there, and otherwise zeros."""
    count = sequences.offsets.size(0) - 1
    zeros = torch.zeros(count, *states.shape[1:], dtype=states.dtype, device=states.device)
    return zeros.index_copy(0, sequences.numbers[:, 0], states)
