"""The functions of ``fla.layers.utils`` that pack a padded batch, and pad it again.

An ``attention_mask`` is ``[B, T]``, and 0 for padding. The number of tokens that it keeps is a
shape, so on a GPU reading it waits for the device.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from linattn._core.checks import describe
from linattn.compat._checks import check_dims


def get_unpad_indices_and_cu(
    attention_mask: Tensor, q_len: int | None = None
) -> tuple[Tensor, Tensor]:
    """The kept tokens' indices in the flattened batch, and their ``cu_seqlens``.

    With ``q_len`` only the mask's last ``q_len`` columns count.
    """
    check_dims("attention_mask", attention_mask, "B, T")
    if q_len is not None:
        attention_mask = attention_mask[:, max(attention_mask.size(1) - q_len, 0) :]
    kept = attention_mask != 0
    return kept.flatten().nonzero()[:, 0], pad(kept.sum(1).cumsum(0, dtype=torch.int32), (1, 0))


def get_unpad_data(attention_mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """:func:`get_unpad_indices_and_cu`, and the length of the longest sequence."""
    indices, cu_seqlens = get_unpad_indices_and_cu(attention_mask)
    return indices, cu_seqlens, max(cu_seqlens.diff().tolist(), default=0)


def index_first_axis(x: Tensor, indices: Tensor) -> Tensor:
    """``x[indices]``."""
    return x.index_select(0, indices)


def pad_input(hidden_states: Tensor, indices: Tensor, batch_size: int, seq_len: int) -> Tensor:
    """Put packed tokens, ``[tokens, ...]``, at ``indices`` of zeros, ``[B, T, ...]``."""
    zeros = hidden_states.new_zeros(batch_size * seq_len, *hidden_states.shape[1:])
    return zeros.index_put_((indices,), hidden_states).unflatten(0, (batch_size, seq_len))


def unpad_hidden_states(
    hidden_states: Tensor, cu_seqlens: Tensor | None, attention_mask: Tensor | None, q_len: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The kept tokens of ``[B, q_len, ...]`` as a batch of one, their indices and ``cu_seqlens``.

    The mask may start with the columns of earlier calls. Without a mask, or with ``cu_seqlens``,
    the tokens are returned as they are, and the indices are None.
    """
    if attention_mask is None or cu_seqlens is not None:
        return hidden_states, None, cu_seqlens
    indices, cu_seqlens = get_unpad_indices_and_cu(attention_mask, q_len)
    batch = hidden_states.size(0)
    if attention_mask.size(0) != batch or attention_mask.size(1) < q_len:
        raise ValueError(
            f"linattn: attention_mask must have {batch} rows of at least {q_len} tokens, "
            f"got {describe(attention_mask)}"
        )
    return index_first_axis(hidden_states.flatten(0, 1), indices)[None], indices, cu_seqlens


def repad_hidden_states(
    hidden_states: Tensor, indices: Tensor | None, batch_size: int, q_len: int
) -> Tensor:
    """Undo :func:`unpad_hidden_states`, with zeros for the padding."""
    if indices is None:
        return hidden_states
    return pad_input(hidden_states.squeeze(0), indices, batch_size, q_len)
