"""The window's operators, in the part of Python that TorchScript compiles.

``attend``, ``attend_with_state`` and ``step`` stand in for the public functions there. Their φ is a
name. ``features`` may give other tensors for it to act on, in place of the query, the key and the
state's keys. A callable φ arrives that way: already applied, under the name ``"identity"``.
"""

import torch
from torch import Tensor

from linattn._core.dtypes import widen
from linattn._core.torch_private import transforms_are_active
from linattn._ops.states import WindowState, ring_turns

Features = tuple[Tensor | None, Tensor | None, Tensor | None]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int,
    feature_map: str | None = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    sinks: int = 0,
    cu_seqlens: Tensor | None = None,
    features: Features = (None, None, None),
) -> Tensor:
    weight, head_weights = split_log_weight(linear_log_weight, query)
    return torch.ops.linattn.windowed_attention(
        query,
        key,
        value,
        window,
        sinks,
        feature_map,
        softmax_scale,
        weight,
        eps,
        key_padding_mask,
        cu_seqlens,
        head_weights,
        features[0],
        features[1],
    )


def attend_with_state(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: WindowState | None = None,
    window: int = -1,  # required, but it follows a default; the operator refuses -1
    feature_map: str | None = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    sinks: int = 0,
    cu_seqlens: Tensor | None = None,
    features: Features = (None, None, None),
) -> tuple[Tensor, WindowState]:
    weight, head_weights = split_log_weight(linear_log_weight, query)
    parts: list[Tensor | None] = [None, None, None, None, None]
    if state is not None:
        parts[0], parts[1], parts[4] = state.kv, state.z, state.length.long()
        parts[2], parts[3] = widen(state.key), widen(state.value)
    out, kv, z, keys, values, length = torch.ops.linattn.windowed_attention_with_state(
        query,
        key,
        value,
        parts[0],
        parts[1],
        parts[2],
        parts[3],
        parts[4],
        window,
        sinks,
        feature_map,
        softmax_scale,
        weight,
        eps,
        key_padding_mask,
        cu_seqlens,
        head_weights,
        features[0],
        features[1],
        features[2],
    )
    if kv.requires_grad and not _needs_gradient([key, value, features[1], features[2]], parts):
        # Only the output depends on the query and the weight. Autograd cannot tell, and a state
        # that held on to this call would fail the next call's backward pass.
        kv, z, keys, values = kv.detach(), z.detach(), keys.detach(), values.detach()
    return out, WindowState(kv, z, keys, values, length)


def step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: WindowState,
    window: int,
    feature_map: str | None = "elu",
    softmax_scale: float | None = None,
    linear_log_weight: float | Tensor = 0.0,
    eps: float = 1e-6,
    key_padding_mask: Tensor | None = None,
    sinks: int = 0,
    slots: Tensor | None = None,
    features: Features = (None, None, None),
    cu_seqlens: Tensor | None = None,
    read_slots: Tensor | None = None,
    snapshot_at: Tensor | None = None,
    snapshot_slots: Tensor | None = None,
    accepted: Tensor | None = None,
    dry_run: bool = False,
) -> Tensor:
    """The last two ``features`` are φ of what :func:`keys_of_step` gives."""
    weight, head_weights = split_log_weight(linear_log_weight, query)
    return torch.ops.linattn.windowed_decode_step(
        query,
        key,
        value,
        state.kv,
        state.z,
        state.key,
        state.value,
        state.length,
        window,
        sinks,
        feature_map,
        softmax_scale,
        weight,
        eps,
        key_padding_mask,
        slots,
        head_weights,
        features[0],
        features[1],
        True,  # ring
        features[2],
        cu_seqlens=cu_seqlens,
        read_slots=read_slots,
        snapshot_at=snapshot_at,
        snapshot_slots=snapshot_slots,
        accepted=accepted,
        dry_run=dry_run,
    )


def _needs_gradient(tokens: list[Tensor | None], state: list[Tensor | None]) -> bool:
    needs = any([x is not None and x.requires_grad for x in tokens + state])  # noqa: C419
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        # Under torch.func, requires_grad does not show an outer transform's need of a gradient.
        needs = needs or transforms_are_active()
    return needs


def split_log_weight(log_weight: float | Tensor, query: Tensor) -> tuple[float, Tensor | None]:
    """The operators have one argument for a float, and another for a tensor of weights by head."""
    if isinstance(log_weight, Tensor):
        weights = (log_weight if log_weight.dim() > 0 else log_weight[None]).to(query.device)
        return 0.0, weights if weights.is_floating_point() else weights.float()
    return log_weight, None


# The functions below give a callable φ its input. They return copies, since φ may work in place
# or return its input. A state of the wrong shape is ignored here, and the operator reports it.


def held_keys(key: Tensor, state: WindowState | None) -> Tensor | None:
    """The state's keys, in the dtype of the new ones."""
    if state is None or not _matches(state.key, key):
        return None
    return state.key.to(key.dtype, copy=True)


def keys_of_step(
    key: Tensor,
    state: WindowState,
    window: int,
    sinks: int,
    slots: Tensor | None,
    read_slots: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The keys that may enter the linear state in a step: the new ones, and those of the row that
    each sequence starts from. One token needs only the key that it evicts."""
    rows = slots if read_slots is None else read_slots
    if not _matches(state.key, key) or (key.size(2) == 1 and cu_seqlens is None):
        return _evicted_key(key, state, window, sinks, rows), None
    held = state.key
    if rows is None or rows.dim() != 1:
        return key, held_keys(key, state)
    if held.size(0) == 0:
        return key, key.new_zeros([rows.size(0), held.size(1), held.size(2), held.size(3)])
    return key, held[_within(rows, held)].to(key.dtype)


def _evicted_key(
    key: Tensor, state: WindowState, window: int, sinks: int, slots: Tensor | None
) -> Tensor:
    """The key that a step evicts from each sequence's window, if that is full."""
    held = state.key
    if window <= 0 or sinks < 0 or not _matches(held, key) or held.size(2) != sinks + window:
        return key
    if state.length.shape != held.shape[:1] or state.length.device != held.device:
        return key
    rows = sinks + ring_turns(state.length.long(), window, sinks)
    if slots is not None and slots.dim() == 1 and held.size(0) > 0:
        sequences = _within(slots, held)
        oldest = held[sequences, :, rows[sequences]].unsqueeze(2)
    else:
        oldest = held.gather(2, rows.view(-1, 1, 1, 1).expand(-1, held.size(1), 1, held.size(3)))
    return oldest.to(key.dtype) if oldest.shape == key.shape else key


def _within(slots: Tensor, pool: Tensor) -> Tensor:
    """The slots as rows of the pool. The operator ignores or reports those that were none."""
    return slots.to(pool.device, torch.long).clamp(0, pool.size(0) - 1)


def _matches(held: Tensor, key: Tensor) -> bool:
    """Whether the state's keys have the new keys' heads, size and device."""
    if held.dim() != 4 or key.dim() != 4 or held.device != key.device:
        return False
    return held.size(1) == key.size(1) and held.size(3) == key.size(3)
