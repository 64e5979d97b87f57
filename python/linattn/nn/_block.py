"""What Gated DeltaNet and Mamba-2 share: a short convolution, and then a decaying recurrence."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from linattn._core.checks import describe
from linattn._core.dtypes import (
    autocast_dtype,
    cast,
    may_store,
    pool_dtype,
    scan_precision,
    state_dtype,
)
from linattn._core.in_place import check_writable, needs_gradient
from linattn._core.kinds import check_sizes
from linattn._core.padding import ignored_tokens, skipped_tokens, zeroed
from linattn._ops.linear import project
from linattn._ops.norm import apply_gate
from linattn._ops.states import LayerState
from linattn.models._attend import Result
from linattn.nn._convolution import CausalConv1d, ShortConvolution, keep_inputs_
from linattn.nn._norm import GatedRMSNorm, takes_gate
from linattn.nn._other_convolution import OtherConvolution, count_taps
from linattn.nn._parameters import WithGates, reset_submodules
from linattn.nn._serving import Pending, Vector, given_vectors, read_pending


class Gating(NamedTuple):
    """A block's options of :func:`linattn.gated_rms_norm`."""

    activation: str
    gate_first: bool = False
    group_size: int | None = None


class Block(WithGates, ABC):
    """``_project``, ``conv1d`` with SiLU, the recurrence, ``norm`` and ``out_proj``.

    The parameters have the names and shapes of the published checkpoints. In float16 the norm is
    given float32, since only it brings the recurrence's output back into float16's range.
    """

    _float32_names = ("A_log", "dt_bias", "D")
    embed_dim: int
    conv_size: int
    conv1d: nn.Module
    norm: nn.Module
    out_proj: nn.Module
    A_log: nn.Parameter
    dt_bias: nn.Parameter

    def forward(
        self,
        x: Tensor,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        state: LayerState | None = None,
    ) -> Tensor | tuple[Tensor, LayerState]:
        """Run over ``x``, causally.

        Args:
            x: ``[B, T, E]``, as is the output.
            key_padding_mask: bool ``[B, T]``, True for the tokens to ignore. Whatever they hold,
                the others pass over them, and their own output and gradient are 0.
            cu_seqlens: ``[N + 1]`` offsets of N sequences packed into a batch of one.
            state: as for :meth:`step`. With one, the result is ``(y, new_state)``.
        """
        if state is not None:
            return self.step(x, state, key_padding_mask, cu_seqlens)
        self._check_input(x)
        options: Any = {"key_padding_mask": key_padding_mask, "cu_seqlens": cu_seqlens}
        ignored = ignored_tokens(x, **options)
        mixed, z, gates = self._project(zeroed(x, ignored))
        mixed = self._convolution()(mixed, activation="silu", **options)
        out = self._recur_in_range(mixed, gates, None, False, **options)[0]
        return self._project_back(self._normalize(out, z), ignored)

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
        ignored = ignored_tokens(x, **options)
        mixed, z, gates = self._project(zeroed(x, ignored))
        mixed, conv = self._convolution().step(mixed, conv, activation="silu", **options)
        out, kv = self._recur_in_range(mixed, gates, kv, True, **options)
        assert kv is not None
        return self._project_back(self._normalize(out, z), ignored), LayerState(conv, kv)

    def step_(
        self,
        x: Tensor,
        state: LayerState,
        key_padding_mask: Tensor | None = None,
        slots: Vector | None = None,
        cu_seqlens: Vector | None = None,
        read_slots: Vector | None = None,
        snapshot_at: Vector | None = None,
        snapshot_slots: Vector | None = None,
    ) -> Tensor:
        """Take any number of tokens, and update ``state`` in place. Not differentiable.

        Args:
            x, key_padding_mask, cu_seqlens: as for :meth:`forward`.
            state: of B sequences or the packed ones, or with ``slots`` of any number.
            slots: each sequence's row of the state. A negative slot skips the sequence, whose
                output is 0.
            read_slots, snapshot_at, snapshot_slots: as for :func:`linattn.decode_step`. These,
                ``slots`` and ``cu_seqlens`` are int32 or int64 tensors, or lists.
        """
        self._check_input(x)
        conv, kv = self._checked_for_step(state, x)
        vectors = given_vectors(x, slots, cu_seqlens, read_slots, snapshot_at, snapshot_slots)
        out = self._mix_step(x, conv, kv, key_padding_mask=key_padding_mask, **vectors)
        slots, offsets = vectors.get("slots"), vectors.get("cu_seqlens")
        return self._project_back(out, skipped_tokens(x, key_padding_mask, slots, offsets))

    def verify(
        self,
        x: Tensor,
        state: LayerState,
        slots: Vector | None = None,
        *,
        key_padding_mask: Tensor | None = None,
    ) -> tuple[Tensor, Pending]:
        """The output of :meth:`step_` without its update, and what :meth:`commit_` needs.

        x is ``[B, T, E]``. Slots may repeat, since nothing is written.
        """
        self._check_input(x)
        conv, kv = self._checked_for_step(state, x)
        options = given_vectors(x, slots) | {"key_padding_mask": key_padding_mask}
        mixed, z, gates = self._project(x)
        mixed, inputs = self._convolution().verify(mixed, conv, activation="silu", **options)
        out = self._normalize(self._step_in_range(mixed, gates, kv, dry_run=True, **options), z)
        skipped = skipped_tokens(x, key_padding_mask, options.get("slots"), None)
        pending = Pending((*inputs.tokens, mixed, *gates), key_padding_mask)
        return self._project_back(out, skipped), pending

    def commit_(
        self, pending: Pending, state: LayerState, accepted: Vector, slots: Vector | None = None
    ) -> None:
        """Advance sequence b's state by the first ``accepted[b]`` tokens of :meth:`verify`."""
        (inputs, mixed, *gates), options = read_pending(pending, 4, accepted, slots)
        conv, kv = self._checked_for_step(state, mixed)
        size = count_taps(self.conv1d, self.conv_size)
        # A step on no tokens refuses what the convolution would, before the recurrence writes.
        keep_inputs_(inputs[:, :0], conv, size, slots=options.get("slots"))
        self._step_in_range(mixed, tuple(gates), kv, **options)
        keep_inputs_(inputs, conv, size, **options)

    def init_state(self, n: int, dtype: torch.dtype | None = None) -> LayerState:
        """The state of ``n`` sequences before any token, on the layer's device.

        ``dtype`` is that of ``kv``. bfloat16 or float16 makes a pool for the in-place calls only.
        """
        check_sizes(n=n)
        weight = next(self.conv1d.parameters(), self.A_log)
        conv, kv = LayerState.zeros(
            n,
            *self._kv_shape(),
            channels=self._count_channels(),
            conv_size=count_taps(self.conv1d, self.conv_size),
            dtype=torch.promote_types(weight.dtype, autocast_dtype(weight)),
            device=weight.device,
        )
        return LayerState(conv, kv.to(pool_dtype(kv.dtype, dtype)))

    def reset_parameters(self) -> None:
        """Draw every parameter anew, those of the submodules too."""
        reset_submodules(self)
        self.reset_gates()

    @abstractmethod
    def reset_gates(self) -> None:
        """Draw the gates' parameters anew, and leave the submodules alone."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "conv_size" not in state:
            self._upgrade_submodules()

    @abstractmethod
    def _count_channels(self) -> int:
        """The convolution's channels."""

    @abstractmethod
    def _gating(self) -> Gating:
        """How z gates the output."""

    @abstractmethod
    def _kv_shape(self) -> tuple[int, int, int]:
        """H, K and V."""

    @abstractmethod
    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """The convolution's input, the gate z in the norm's shape, and the recurrence's gates."""

    @abstractmethod
    def _recur(
        self,
        mixed: Tensor,
        gates: tuple[Tensor, ...],
        kv: Tensor | None,
        returns_state: bool,
        **options: Any,
    ) -> Result:
        """The recurrence on the convolution's output: the norm's input, and the final ``kv``."""

    @abstractmethod
    def _recur_step(
        self, mixed: Tensor, gates: tuple[Tensor, ...], kv: Tensor, **options: Any
    ) -> Tensor:
        """The same in place. It gives only the norm's input."""

    def _mix_step(self, x: Tensor, conv: Tensor, kv: Tensor, **options: Any) -> Tensor:
        """All of :meth:`step_` before ``out_proj``."""
        return self._mix_projected(*self._project(x), conv, kv, **options)

    def _mix_projected(
        self,
        mixed: Tensor,
        z: Tensor,
        gates: tuple[Tensor, ...],
        conv: Tensor,
        kv: Tensor,
        **options: Any,
    ) -> Tensor:
        """The steps of the convolution and the recurrence, and then the norm."""
        mixed = self._convolution().step_(mixed, conv, activation="silu", **options)
        return self._normalize(self._step_in_range(mixed, gates, kv, **options), z)

    def _step_in_range(
        self, mixed: Tensor, gates: tuple[Tensor, ...], kv: Tensor, **options: Any
    ) -> Tensor:
        """``_recur_step``, with an output that does not overflow float16."""
        (mixed,), precision = scan_precision(mixed)
        with precision:
            return self._recur_step(mixed, gates, kv, **options)

    def _recur_in_range(
        self,
        mixed: Tensor,
        gates: tuple[Tensor, ...],
        kv: Tensor | None,
        returns_state: bool,
        **options: Any,
    ) -> Result:
        """``_recur``, with an output that does not overflow float16."""
        (mixed,), precision = scan_precision(mixed)
        with precision:
            return self._recur(mixed, gates, kv, returns_state, **options)

    def _convolution(self) -> ShortConvolution | OtherConvolution:
        conv = self.conv1d
        if isinstance(conv, ShortConvolution):
            return conv
        return OtherConvolution(conv, count_taps(conv, self.conv_size))

    def _normalize(self, out: Tensor, z: Tensor) -> Tensor:
        """The norm and the gate, as ``[B, T, channels]`` in z's dtype."""
        norm = self.norm
        if takes_gate(norm):
            out = norm(out, z)
        elif (gating := self._gating()).gate_first:
            out = norm(apply_gate(out, z, gating.activation))
        else:
            out = apply_gate(norm(out), z, gating.activation)
        return cast(out.flatten(2), z.dtype)

    def _project_back(self, out: Tensor, ignored: Tensor | None) -> Tensor:
        return zeroed(project(self.out_proj, out), ignored)

    def _upgrade_submodules(self) -> None:
        """Give the convolution and the norm of a block pickled by 0.2.0, which were torch's, their
        classes. Their parameters and hooks stay the same objects."""
        self.conv_size = count_taps(self.conv1d, 1)
        for x in self.conv1d.modules():
            if type(x) is nn.Conv1d:
                is_depthwise = x.groups == x.in_channels == x.out_channels
                x.__class__ = ShortConvolution if is_depthwise else CausalConv1d
        for x in self.norm.modules():
            if type(x) is nn.RMSNorm:
                x.__class__ = GatedRMSNorm
                x.__setstate__(self._gating()._asdict())

    def _check_input(self, x: Tensor) -> None:
        if not isinstance(x, Tensor) or x.dim() != 3 or x.shape[2] != self.embed_dim:
            raise ValueError(
                f"linattn: x must have shape [B, T, {self.embed_dim}], got {describe(x)}"
            )

    def _checked_for_step(self, state: LayerState, x: Tensor) -> tuple[Tensor, Tensor]:
        """The fields. The convolution writes first, so this refuses what the recurrence would."""
        conv, kv = self._checked(state, x, is_pool=True)
        check_writable("state.kv", kv)
        # Grad mode is tested first, so that a step under no_grad does not walk the parameters.
        if torch.is_grad_enabled() and needs_gradient(x, kv, *self.parameters()):
            raise RuntimeError(
                "linattn: step_, verify and commit_ are not differentiable; "
                "call them under torch.no_grad()"
            )
        return conv, kv

    def _checked(
        self, state: LayerState, x: Tensor, is_pool: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The fields. The convolution checks its own, and ``kv`` must have as many rows."""
        if not isinstance(state, LayerState):
            raise TypeError(f"linattn: state must be a LayerState, got {type(state).__name__}")
        conv, kv = state
        shape = (*conv.shape[:1], *self._kv_shape())
        if kv.shape != shape or kv.device != x.device:
            raise ValueError(
                f"linattn: state.kv must have shape {list(shape)} on {x.device}, got {describe(kv)}"
            )
        sums = state_dtype(x.dtype)
        if kv.dtype != sums and not (is_pool and may_store(sums, kv.dtype)):
            raise TypeError(f"linattn: state.kv must be {sums}, got {kv.dtype}")
        return conv, kv
