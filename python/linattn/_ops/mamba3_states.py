"""The states of Mamba-3's recurrence and of its block."""

from typing import NamedTuple

import torch
from torch import Tensor

from linattn._core.checks import check_counts
from linattn._core.kinds import check_sizes
from linattn._ops.states import State, _register, _Rows


class _Fields(NamedTuple):
    kv: Tensor
    key: Tensor
    value: Tensor


class Mamba3State(_Rows, _Fields):
    """All that :func:`mamba3` remembers of N sequences, in float32 (float64 for float64 tokens).

    ``kv`` is S, ``[N, H, K, V]``. ``key`` and ``value`` are the last token's k and v, which the
    next token writes again: ``[N, Hk, K]`` and ``[N, H, V]``, or ``[N, R, heads, D]`` in the MIMO
    form.
    """

    __slots__ = ()

    @classmethod
    def zeros(
        cls,
        batch_size: int,
        num_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        num_key_heads: int | None = None,
        rank: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> "Mamba3State":
        """The state before any token, for tokens of ``dtype``. ``rank`` is the MIMO form's R."""
        sizes = (batch_size, num_heads, key_dim, value_dim)
        kv, _ = State.zeros(*sizes, normalize=False, dtype=dtype, device=device)
        key_heads = num_heads if num_key_heads is None else num_key_heads
        check_sizes(num_key_heads=key_heads)
        if rank is not None:
            check_counts(rank=rank)
        ranks = () if rank is None else (rank,)
        key = kv.new_zeros(batch_size, *ranks, key_heads, key_dim)
        return cls(kv, key, kv.new_zeros(batch_size, *ranks, num_heads, value_dim))


class _LayerFields(NamedTuple):
    kv: Tensor
    key: Tensor
    value: Tensor
    turns: Tensor


class Mamba3LayerState(_Rows, _LayerFields):
    """All that a :class:`Mamba3` remembers of N sequences.

    The first three fields are a :class:`linattn.models.Mamba3State`. ``turns`` is the angle of each
    rotating pair over 2π, ``[N, H·pairs]``. It sums all tokens, so it is always float64.
    """

    __slots__ = ()

    @classmethod
    def zeros(
        cls,
        batch_size: int,
        num_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        pairs: int,
        rank: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> "Mamba3LayerState":
        """The state before any token, for tokens of ``dtype``. ``init_state`` knows the sizes."""
        check_sizes(pairs=pairs)
        sizes = (batch_size, num_heads, key_dim, value_dim)
        kv, key, value = Mamba3State.zeros(*sizes, rank=rank, dtype=dtype, device=device)
        return cls(kv, key, value, kv.new_zeros(batch_size, num_heads * pairs, dtype=torch.float64))


_register(Mamba3State, "linattn.models")
_register(Mamba3LayerState, "linattn.nn")
