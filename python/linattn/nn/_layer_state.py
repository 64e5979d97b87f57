"""What a layer with a short convolution before its recurrence remembers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from linattn._rows import assign_rows, select_rows
from linattn._state import publish, state_dtype


class LayerState(NamedTuple):
    """All that a :class:`GatedDeltaNet` or a :class:`Mamba2` remembers of N sequences.

    ``conv`` is the convolution's last inputs, ``[N, C, conv_size - 1]``, oldest first, in the
    tokens' dtype or float32. ``kv`` is the recurrence's state, ``[N, H, K, V]``, in float32
    (float64 for float64 tokens). In Mamba-2, K is ``state_size`` and V ``head_dim``, so its h is
    ``kv.mT``.
    """

    conv: Tensor
    kv: Tensor

    @classmethod
    def zeros(
        cls,
        batch_size: int,
        num_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        channels: int,
        conv_size: int = 4,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> "LayerState":
        """The state before any token, for tokens of ``dtype``. ``init_state`` knows the sizes."""
        conv = torch.zeros(batch_size, channels, conv_size - 1, dtype=dtype, device=device)
        shape = (batch_size, num_heads, key_dim, value_dim)
        return cls(conv, conv.new_zeros(shape, dtype=state_dtype(dtype)))

    def detach(self) -> "LayerState":
        """The same memory, cut from the autograd graph."""
        return LayerState(self.conv.detach(), self.kv.detach())

    def clone(self) -> "LayerState":
        """A copy, which ``step_`` can update without touching this state."""
        return LayerState(self.conv.clone(), self.kv.clone())

    def to(self, device: torch.device | str | int) -> "LayerState":
        """The state on ``device``. Its dtypes never change."""
        return LayerState(self.conv.to(device=device), self.kv.to(device=device))

    def select(self, indices: Tensor | Sequence[int]) -> "LayerState":
        """A copy of the sequences at ``indices``, which may repeat, as in beam search."""
        return LayerState(select_rows(self.conv, indices), select_rows(self.kv, indices))

    def assign_(self, indices: Tensor | Sequence[int], other: "LayerState") -> "LayerState":
        """As :meth:`linattn.State.assign_`. A half-precision ``conv`` may go into a float32 one."""
        assign_rows(self, indices, other, may_widen="conv")
        return self


publish(LayerState, "linattn.nn")
