"""The methods of every block, around the part that mixes its tokens."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from linattn._core.checks import describe
from linattn._core.in_place import needs_gradient
from linattn._core.padding import ignored_tokens, skipped_tokens, zeroed
from linattn._ops.linear import project
from linattn.nn._parameters import WithGates, reset_submodules
from linattn.nn._serving import Pending, Vector, given_vectors, read_pending

StateT = TypeVar("StateT", bound=tuple[Tensor, ...])


class Mixer(WithGates, ABC, Generic[StateT]):
    """Checks a call, mixes its tokens, applies ``out_proj``, and blanks the ignored tokens.

    A block writes the four ``_mix`` methods. Each takes x and the call's keywords, and returns the
    input of ``out_proj``.
    """

    _draft_tensors: ClassVar[int]  # how many ``_mix_draft`` keeps
    embed_dim: int
    out_proj: nn.Module

    def forward(
        self,
        x: Tensor,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        state: StateT | None = None,
    ) -> Tensor | tuple[Tensor, StateT]:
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
        return self._project_back(self._mix(zeroed(x, ignored), **options), ignored)

    def step(
        self,
        x: Tensor,
        state: StateT | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, StateT]:
        """Continue from ``state`` over any number of tokens; return the output and a new state.

        Args:
            x, key_padding_mask, cu_seqlens: as for :meth:`forward`.
            state: of B sequences, or of the packed ones. None is the state before any token.
        """
        self._check_input(x)
        options: Any = {"key_padding_mask": key_padding_mask, "cu_seqlens": cu_seqlens}
        if state is not None:
            self._check_state(state, x, is_pool=False)
        ignored = ignored_tokens(x, **options)
        out, state = self._mix_from(zeroed(x, ignored), state, **options)
        return self._project_back(out, ignored), state

    def step_(
        self,
        x: Tensor,
        state: StateT,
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
        self._check_for_step(state, x)
        vectors = given_vectors(x, slots, cu_seqlens, read_slots, snapshot_at, snapshot_slots)
        out = self._mix_step(x, state, key_padding_mask=key_padding_mask, **vectors)
        slots, offsets = vectors.get("slots"), vectors.get("cu_seqlens")
        return self._project_back(out, skipped_tokens(x, key_padding_mask, slots, offsets))

    def verify(
        self,
        x: Tensor,
        state: StateT,
        slots: Vector | None = None,
        *,
        key_padding_mask: Tensor | None = None,
    ) -> tuple[Tensor, Pending]:
        """The output of :meth:`step_` without its update, and what :meth:`commit_` needs.

        x is ``[B, T, E]``. Slots may repeat, since nothing is written.
        """
        self._check_input(x)
        self._check_for_step(state, x)
        options = given_vectors(x, slots) | {"key_padding_mask": key_padding_mask}
        out, tokens = self._mix_draft(x, state, **options)
        skipped = skipped_tokens(x, key_padding_mask, options.get("slots"), None)
        return self._project_back(out, skipped), Pending(tokens, key_padding_mask)

    def commit_(
        self, pending: Pending, state: StateT, accepted: Vector, slots: Vector | None = None
    ) -> None:
        """Advance sequence b's state by the first ``accepted[b]`` tokens of :meth:`verify`."""
        tokens, options = read_pending(pending, self._draft_tensors, accepted, slots)
        self._check_for_step(state, tokens[0])
        self._commit(tokens, state, **options)

    def reset_parameters(self) -> None:
        """Draw every parameter anew, those of the submodules too."""
        reset_submodules(self)
        self.reset_gates()

    @abstractmethod
    def reset_gates(self) -> None:
        """Draw the gates' parameters anew, and leave the submodules alone."""

    @abstractmethod
    def _mix(self, x: Tensor, **options: Any) -> Tensor:
        """Whole sequences."""

    @abstractmethod
    def _mix_from(self, x: Tensor, state: StateT | None, **options: Any) -> tuple[Tensor, StateT]:
        """From a state, with the new one."""

    @abstractmethod
    def _mix_step(self, x: Tensor, state: StateT, **options: Any) -> Tensor:
        """In place."""

    @abstractmethod
    def _mix_draft(
        self, x: Tensor, state: StateT, **options: Any
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Without an update, and with the tensors for ``_commit``."""

    @abstractmethod
    def _commit(self, tokens: tuple[Tensor, ...], state: StateT, **options: Any) -> None:
        """Advance the state by the accepted tokens."""

    @abstractmethod
    def _check_state(self, state: StateT, x: Tensor, *, is_pool: bool) -> None:
        """Refuse a state that does not fit x. A step writes a pool's fields one after another, so
        this refuses whatever the later writes would."""

    def _project_back(self, out: Tensor, ignored: Tensor | None) -> Tensor:
        return zeroed(project(self.out_proj, out), ignored)

    def _check_input(self, x: Tensor) -> None:
        if not isinstance(x, Tensor) or x.dim() != 3 or x.shape[2] != self.embed_dim:
            raise ValueError(
                f"linattn: x must have shape [B, T, {self.embed_dim}], got {describe(x)}"
            )

    def _check_for_step(self, state: StateT, x: Tensor) -> None:
        self._check_state(state, x, is_pool=True)
        # Grad mode is tested first, so that a step under no_grad does not walk the parameters.
        if torch.is_grad_enabled() and needs_gradient(x, *state, *self.parameters()):
            raise RuntimeError(
                "linattn: step_, verify and commit_ are not differentiable; "
                "call them under torch.no_grad()"
            )
