"""What Gated DeltaNet and Mamba-2 share: a short convolution, and then a decaying recurrence."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from linattn._core.checks import check_counts, describe
from linattn._core.dtypes import autocast_dtype, state_dtype
from linattn._core.in_place import check_writable, needs_gradient
from linattn._core.limits import MAX_CONV_SIZE
from linattn._core.padding import ignored_tokens, skipped_tokens, zeroed
from linattn._ops.convolution import causal_conv1d, causal_conv1d_step, causal_conv1d_with_state
from linattn._ops.states import LayerState
from linattn.models._attend import Result


class Block(nn.Module, ABC):
    """``_project``, the convolution with SiLU, the recurrence, and ``_finish``.

    ``conv1d`` and ``norm`` only hold parameters, under the names and shapes of the published
    checkpoints. Their ``forward`` is not called.
    """

    embed_dim: int
    conv1d: nn.Conv1d
    norm: nn.RMSNorm
    A_log: nn.Parameter
    dt_bias: nn.Parameter

    def forward(
        self, x: Tensor, key_padding_mask: Tensor | None = None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """Run over ``x``, causally.

        Args:
            x: ``[B, T, E]``, as is the output.
            key_padding_mask: bool ``[B, T]``, True for the tokens to ignore. Whatever they hold,
                the others pass over them, and their own output and gradient are 0.
            cu_seqlens: ``[N + 1]`` offsets of N sequences packed into a batch of one.
        """
        self._check_input(x)
        options: Any = {"key_padding_mask": key_padding_mask, "cu_seqlens": cu_seqlens}
        mixed, z, gates = self._project(zeroed(x, ignored_tokens(x, **options)))
        mixed = causal_conv1d(mixed, *self._taps(), activation="silu", **options)
        return self._finish(self._recur(mixed, z, gates, None, False, **options)[0], z)

    def step(
        self,
        x: Tensor,
        state: LayerState | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, LayerState]:
        """Continue from ``state`` over any number of tokens; return the output and a new state.

        Args:
            x, key_padding_mask, cu_seqlens: as for :meth:`forward`.
            state: of B sequences, or of the packed ones. None is the state before any token.
        """
        self._check_input(x)
        options: Any = {"key_padding_mask": key_padding_mask, "cu_seqlens": cu_seqlens}
        conv, kv = (None, None) if state is None else self._checked(state, x)
        mixed, z, gates = self._project(zeroed(x, ignored_tokens(x, **options)))
        mixed, conv = causal_conv1d_with_state(
            mixed, *self._taps(), conv, activation="silu", **options
        )
        out, kv = self._recur(mixed, z, gates, kv, True, **options)
        assert kv is not None
        return self._finish(out, z), LayerState(conv, kv)

    def step_(
        self,
        x: Tensor,
        state: LayerState,
        key_padding_mask: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        """Take one token, and update ``state`` in place. Not differentiable.

        Args:
            x: ``[B, 1, E]``, as is the output.
            state: of B sequences, or with ``slots`` of any number.
            key_padding_mask: bool ``[B, 1]``, True where the state is to stay as it is.
            slots: int32 or int64 ``[B]``, each sequence's row of the state. A negative slot skips
                the sequence, whose output is 0.
        """
        # The convolution writes first, so what the recurrence would refuse is refused here.
        self._check_input(x)
        if x.size(1) != 1:
            raise ValueError(
                f"linattn: step_ takes one token, got {x.size(1)} in x; step takes any number"
            )
        conv, kv = self._checked(state, x)
        check_writable("state.kv", kv)
        # Grad mode is tested first, so that a step under no_grad does not walk the parameters.
        if torch.is_grad_enabled() and needs_gradient(x, kv, *self.parameters()):
            raise RuntimeError(
                "linattn: step_ is not differentiable; call it under torch.no_grad()"
            )
        options: Any = {"key_padding_mask": key_padding_mask, "slots": slots}
        mixed, z, gates = self._project(x)
        mixed = causal_conv1d_step(mixed, *self._taps(), conv, activation="silu", **options)
        out = self._finish(self._recur_step(mixed, z, gates, kv, **options), z)
        return zeroed(out, skipped_tokens(key_padding_mask, slots))

    def init_state(self, n: int) -> LayerState:
        """The state of ``n`` sequences before any token, on the layer's device."""
        if n < 0:
            raise ValueError(f"linattn: n must not be negative, got {n}")
        weight = self.conv1d.weight
        return LayerState.zeros(
            n,
            *self._kv_shape(),
            channels=weight.size(0),
            conv_size=weight.size(2),
            dtype=torch.promote_types(weight.dtype, autocast_dtype(weight)),
            device=weight.device,
        )

    @abstractmethod
    def _kv_shape(self) -> tuple[int, int, int]:
        """H, K and V."""

    @abstractmethod
    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """The convolution's input, the output gate z, and the gates of the recurrence."""

    @abstractmethod
    def _recur(
        self,
        mixed: Tensor,
        z: Tensor,
        gates: tuple[Tensor, ...],
        kv: Tensor | None,
        returns_state: bool,
        **options: Any,
    ) -> Result:
        """The recurrence on the convolution's output: ``[B, T, H, V]``, and the final ``kv``."""

    @abstractmethod
    def _recur_step(
        self, mixed: Tensor, z: Tensor, gates: tuple[Tensor, ...], kv: Tensor, **options: Any
    ) -> Tensor:
        """The same for one token, in place."""

    @abstractmethod
    def _finish(self, out: Tensor, z: Tensor) -> Tensor:
        """The norm and the output projection."""

    def _taps(self) -> tuple[Tensor, Tensor | None]:
        conv = self.conv1d
        return conv.weight.squeeze(1), conv.bias

    def _check_input(self, x: Tensor) -> None:
        if not isinstance(x, Tensor) or x.dim() != 3 or x.size(2) != self.embed_dim:
            raise ValueError(
                f"linattn: x must have shape [B, T, {self.embed_dim}], got {describe(x)}"
            )

    def _checked(self, state: LayerState, x: Tensor) -> tuple[Tensor, Tensor]:
        """The fields. The convolution checks its own, and ``kv`` must have as many rows."""
        if not isinstance(state, LayerState):
            raise TypeError(f"linattn: state must be a LayerState, got {type(state).__name__}")
        conv, kv = state
        shape = (*conv.shape[:1], *self._kv_shape())
        if kv.shape != shape or kv.device != x.device:
            raise ValueError(
                f"linattn: state.kv must have shape {list(shape)} on {x.device}, got {describe(kv)}"
            )
        if kv.dtype != state_dtype(x.dtype):
            raise TypeError(f"linattn: state.kv must be {state_dtype(x.dtype)}, got {kv.dtype}")
        return conv, kv

    @torch.no_grad()
    def _reset(self, smallest_rate: float) -> None:
        """torch's own initialisation for the submodules, and Mamba-2's for the log decay,
        ``-exp(A_log)·softplus(a + dt_bias)``: the rate is uniform up to 16, and at a = 0 the step
        is log-uniform from 0.001 to 0.1."""
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv1d | nn.RMSNorm):
                module.reset_parameters()
        fraction = torch.rand_like(self.A_log, dtype=torch.float32)  # below 1, so the rate is not 0
        self.A_log.copy_((16 - (16 - smallest_rate) * fraction).log())
        log_step = torch.empty_like(self.dt_bias, dtype=torch.float32)
        step = log_step.uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_bias.copy_(step.expm1().log())  # the inverse of softplus


def short_convolution(channels: int, conv_size: int, *, bias: bool, **like: Any) -> nn.Conv1d:
    check_counts(most=MAX_CONV_SIZE, conv_size=conv_size)
    return nn.Conv1d(
        channels, channels, conv_size, padding=conv_size - 1, groups=channels, bias=bias, **like
    )
