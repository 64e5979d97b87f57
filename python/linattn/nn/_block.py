"""What Gated DeltaNet and Mamba-2 share: a short convolution, and then a decaying recurrence."""

from abc import abstractmethod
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
from linattn._core.in_place import check_writable
from linattn._core.kinds import check_sizes
from linattn._ops.norm import apply_gate
from linattn._ops.states import LayerState
from linattn.models._attend import Result
from linattn.nn._convolution import CausalConv1d, ShortConvolution, keep_inputs_
from linattn.nn._mixer import Mixer
from linattn.nn._norm import GatedRMSNorm, takes_gate
from linattn.nn._other_convolution import OtherConvolution, count_taps


class Gating(NamedTuple):
    """A block's options of :func:`linattn.gated_rms_norm`."""

    activation: str
    gate_first: bool = False
    group_size: int | None = None


class Block(Mixer[LayerState]):
    """``_project``, ``conv1d`` with SiLU, the recurrence, ``norm`` and ``out_proj``.

    The parameters have the names and shapes of the published checkpoints. In float16 the norm is
    given float32, since only it brings the recurrence's output back into float16's range.
    """

    _float32_names = ("A_log", "dt_bias", "D")
    _draft_tensors = 4
    conv_size: int
    conv1d: nn.Module
    norm: nn.Module
    A_log: nn.Parameter
    dt_bias: nn.Parameter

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

    def _mix(self, x: Tensor, **options: Any) -> Tensor:
        mixed, z, gates = self._project(x)
        mixed = self._convolution()(mixed, activation="silu", **options)
        return self._normalize(self._recur_in_range(mixed, gates, None, False, **options)[0], z)

    def _mix_from(
        self, x: Tensor, state: LayerState | None, **options: Any
    ) -> tuple[Tensor, LayerState]:
        conv, kv = (None, None) if state is None else state
        mixed, z, gates = self._project(x)
        mixed, conv = self._convolution().step(mixed, conv, activation="silu", **options)
        out, kv = self._recur_in_range(mixed, gates, kv, True, **options)
        assert kv is not None
        return self._normalize(out, z), LayerState(conv, kv)

    def _mix_step(self, x: Tensor, state: LayerState, **options: Any) -> Tensor:
        return self._mix_projected(*self._project(x), *state, **options)

    def _mix_draft(
        self, x: Tensor, state: LayerState, **options: Any
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        mixed, z, gates = self._project(x)
        mixed, inputs = self._convolution().verify(mixed, state.conv, activation="silu", **options)
        out = self._step_in_range(mixed, gates, state.kv, dry_run=True, **options)
        return self._normalize(out, z), (*inputs.tokens, mixed, *gates)

    def _commit(self, tokens: tuple[Tensor, ...], state: LayerState, **options: Any) -> None:
        inputs, mixed, *gates = tokens
        size = count_taps(self.conv1d, self.conv_size)
        # A step on no tokens refuses what the convolution would, before the recurrence writes.
        keep_inputs_(inputs[:, :0], state.conv, size, slots=options.get("slots"))
        self._step_in_range(mixed, tuple(gates), state.kv, **options)
        keep_inputs_(inputs, state.conv, size, **options)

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

    def _check_state(self, state: LayerState, x: Tensor, *, is_pool: bool) -> None:
        """The convolution checks its own field, and ``kv`` must have as many rows."""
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
        if is_pool:
            check_writable("state.kv", kv)
