"""The module ``ShortConvolution`` of ``fla.modules``."""

from typing import Any

import torch
from torch import Tensor, nn

from linattn._core.checks import check_counts, check_given, check_shape, describe, has_values
from linattn._core.in_place import check_writable
from linattn._core.kinds import check_tensors
from linattn._core.padding import zeroed
from linattn.compat._checks import check_dims, refuse
from linattn.compat._convolution import check_activation
from linattn.compat.fla._conv import causal_conv1d, causal_conv1d_update
from linattn.models._attend import Result


class ShortConvolution(nn.Conv1d):
    """:func:`causal_conv1d` with learned taps, from ``[B, T, hidden_size]`` to the same.

    Its parameters are those of a depthwise ``nn.Conv1d``. ``backend`` and ``use_fast_conv1d`` have
    no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str = "triton",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        use_fast_conv1d: bool | None = None,
    ) -> None:
        check_counts(hidden_size=hidden_size, kernel_size=kernel_size)
        check_activation(activation)
        options: Any = {"groups": hidden_size, "bias": bias, "device": device, "dtype": dtype}
        super().__init__(hidden_size, hidden_size, kernel_size, padding=kernel_size - 1, **options)
        self.hidden_size = hidden_size
        self.activation = activation
        self.backend = backend

    @property
    def state_size(self) -> int:
        """How many numbers the cache holds for a sequence."""
        return self.hidden_size * self.kernel_size[0]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        *,
        cu_seqlens_cpu: Tensor | None = None,
        cp_context: object = None,
        seq_idx: Tensor | None = None,
    ) -> Result:
        """Return the output plus ``residual``, and with ``output_final_state`` the new cache.

        Args:
            mask: ``[B, T]``, 0 for padding. Those inputs count as zeros, and x is left as it was.
            cache: the last inputs of N sequences, ``[N, hidden_size, kernel_size]``. Without
                gradients, a call with one token for each sequence updates it in place.
        """
        refuse(cp_context=cp_context, seq_idx=seq_idx)
        sequences = self._count_sequences(x, cache, cu_seqlens)
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("linattn: give mask or cu_seqlens, not both")
            check_shape(x.shape[:2], mask=mask)
            x = zeroed(x, mask == 0) * mask[..., None].to(x.dtype)
        if not torch.is_grad_enabled() and x.size(0) * x.size(1) == sequences:
            return self.step(x, residual, cache, output_final_state, cu_seqlens)
        return self._convolve(x, residual, cache, output_final_state, cu_seqlens)

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> Result:
        """:meth:`forward` on one token for each sequence. It updates ``cache`` in place."""
        sequences = self._count_sequences(x, cache, cu_seqlens)
        if x.size(0) * x.size(1) != sequences:
            raise ValueError(
                f"linattn: step takes one token for each of {sequences} sequences, "
                f"got x of {describe(x)}"
            )
        if cache is None:
            return self._convolve(x, residual, None, output_final_state, cu_seqlens)
        if cu_seqlens is not None:
            # N tokens in N sequences may also be several in one and none in another.
            singles = torch.arange(sequences + 1, device=cu_seqlens.device)
            is_one_each = (cu_seqlens == singles).all()
            if not (is_one_each.is_cpu and has_values(is_one_each) and is_one_each):
                check_writable("cache", cache)
                y, final = self._convolve(x, residual, cache.clone(), True, cu_seqlens)
                assert final is not None
                cache.copy_(final.where(is_one_each, cache))  # a branch would wait for a GPU
                return y, final if output_final_state else None
        taps = self.weight.squeeze(1)
        y, cache = causal_conv1d_update(x, cache, residual, taps, self.bias, self.activation)
        return y, cache if output_final_state else None

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, {self.kernel_size[0]}, bias={self.bias is not None}, "
            f"activation={self.activation!r}"
        )

    def _convolve(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        returns_cache: bool,
        cu_seqlens: Tensor | None,
    ) -> Result:
        operands = (x, self.weight.squeeze(1), self.bias, residual, cache)
        return causal_conv1d(*operands, returns_cache, self.activation, cu_seqlens=cu_seqlens)

    def _count_sequences(self, x: Tensor, cache: Tensor | None, cu_seqlens: Tensor | None) -> int:
        """The call's number of sequences, N, after a check of the shapes that depend on it."""
        check_dims("x", x, "B, T, C")
        sequences = x.size(0)
        if cu_seqlens is not None:
            check_tensors(cu_seqlens=cu_seqlens)
            check_dims("cu_seqlens", cu_seqlens, "N + 1")
            if sequences != 1:
                raise ValueError(f"linattn: cu_seqlens needs a batch of 1, got {sequences}")
            sequences = cu_seqlens.size(0) - 1
        check_given((sequences, self.hidden_size, self.kernel_size[0]), cache=cache)
        return sequences
