"""What the layers' ``step_``, ``verify`` and ``commit_`` share. docs/serving.md explains them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from linattn._core.kinds import check_tensors
from linattn._core.serving import as_vector, read_serving
from linattn._core.torch_private import name_for_export
from linattn._core.torchscript import scripted_as

#: An int32 or int64 vector on the tokens' device, or a list of ints, as TorchScript spells it.
Vector = Tensor | list[int]


class Pending(NamedTuple):
    """The drafts that a layer's ``verify`` has projected, for the same layer's ``commit_``."""

    tokens: tuple[Tensor, ...]
    key_padding_mask: Tensor | None


name_for_export(Pending, "linattn.nn.Pending")


def _scriptable_vector(name: str, numbers: Vector | None, x: Tensor) -> Tensor | None:
    if numbers is None:
        return None
    if isinstance(numbers, Tensor):
        return numbers
    return torch.tensor(numbers, dtype=torch.int64, device=x.device)


@scripted_as(_scriptable_vector)
def vector(name: str, numbers: Vector | None, x: Tensor) -> Tensor | None:
    """A list as a tensor on x's device."""
    return None if numbers is None else as_vector(name, numbers, x)


def given_vectors(
    x: Tensor,
    slots: Vector | None,
    cu_seqlens: Vector | None = None,
    read_slots: Vector | None = None,
    snapshot_at: Vector | None = None,
    snapshot_slots: Vector | None = None,
) -> dict[str, Any]:
    """A step's keywords for those that are not None, with lists as tensors on x's device."""
    given = {} if slots is None else {"slots": as_vector("slots", slots, x)}
    if cu_seqlens is None and read_slots is None and snapshot_at is None and snapshot_slots is None:
        return given  # spares plain decoding a microsecond
    sources = {"cu_seqlens": cu_seqlens, "read_slots": read_slots}
    snapshots = {"snapshot_at": snapshot_at, "snapshot_slots": snapshot_slots}
    return given | read_serving(sources | snapshots, x)


def read_pending(
    pending: Pending, count: int, accepted: Vector, slots: Vector | None
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """The ``count`` tensors that ``verify`` kept, and the keywords of a step that commits them."""
    if not isinstance(pending, Pending) or len(pending.tokens) != count:
        given = "another layer's" if isinstance(pending, Pending) else type(pending).__name__
        raise TypeError(f"linattn: pending must come from this layer's verify, got {given}")
    x = pending.tokens[0]
    accepted = as_vector("accepted", accepted, x)
    check_tensors(accepted=accepted)
    options = {"key_padding_mask": pending.key_padding_mask, "accepted": accepted}
    return pending.tokens, options | given_vectors(x, slots)
