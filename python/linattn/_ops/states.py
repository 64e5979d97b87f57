"""The states: named tuples of tensors, each with one row for each of N sequences."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from linattn._core.checks import check_counts
from linattn._core.dtypes import state_dtype
from linattn._core.fsdp import keep_float32_through_casts
from linattn._core.kinds import check_sizes
from linattn._core.torch_private import name_for_export
from linattn._ops.rows import Indices, assign_rows, row_selector
from linattn._ops.sinks import check_sinks, keep_sinks, record_sinks, recorded_sinks

_Self = TypeVar("_Self", bound="_Rows")
_FIXED_DTYPES = {"length": torch.int64, "turns": torch.float64}  # by field, for any tokens


class _Rows:
    """The methods of every state. A ``NamedTuple`` takes no base class, so a state derives from
    this one and from a ``NamedTuple`` of its fields."""

    __slots__ = ()

    def detach(self: _Self) -> _Self:
        """The same memory, cut from the autograd graph."""
        return _map_fields(self, lambda x: x.detach())

    def clone(self: _Self) -> _Self:
        """A copy, which a step can update without touching this state."""
        return _map_fields(self, lambda x: x.clone())

    def to(
        self: _Self,
        device: torch.device | str | int | torch.dtype | Tensor | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> _Self:
        """The state for tokens on ``device`` and of ``dtype``, which may be given as to
        ``Tensor.to``. The sums stay in float32 for half precision, since the operators need that.
        """
        if isinstance(device, Tensor):
            dtype, device = device.dtype, device.device
        elif isinstance(device, torch.dtype):
            device, dtype = None, device
        elif not (device is None or isinstance(device, (torch.device, str, int))):
            raise TypeError(f"linattn: device must be a device or a dtype, got {device!r}")
        dtypes = {} if dtype is None else {"conv": _floating(dtype), **_FIXED_DTYPES}
        sums = None if dtype is None else state_dtype(dtype)
        return _map_named(self, lambda name, x: x.to(device, dtypes.get(name, sums), non_blocking))

    def select(self: _Self, indices: Indices) -> _Self:
        """A copy of the sequences at ``indices``, which may repeat, as in beam search.

        An index that is no row is refused. On a GPU or in a graph, where it cannot be read, it
        gives a row of NaN.
        """
        return _map_fields(self, row_selector(self, indices))

    def assign_(self: _Self, indices: Indices, other: _Self) -> _Self:
        """Overwrite the sequences at ``indices`` with those of ``other``, and return this state.

        It is the inverse of :meth:`select`. The indices must be distinct rows, and ``other`` must
        have one sequence for each, of this state's sizes, dtype and device. A half-precision
        ``conv`` may also go into a float32 one, and the other fields from float32 into a
        half-precision pool.
        """
        check_sinks(other, recorded_sinks(self))
        assign_rows(self, indices, other)
        return self


def _map_fields(state: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return _map_named(state, lambda _, x: function(x))


def _map_named(state: Any, function: Callable[[str, Tensor], Tensor]) -> Any:
    fields = [function(name, x) for name, x in zip(state._fields, state, strict=True)]
    return keep_sinks(type(state)(*fields), state)


def _floating(dtype: torch.dtype | None) -> torch.dtype:
    """The tokens' dtype. None is torch's default."""
    if dtype is None:
        return torch.get_default_dtype()
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise TypeError(
            f"linattn: dtype must be torch.float32, bfloat16, float16 or float64, got {dtype!r}"
        )
    return dtype


class _StateFields(NamedTuple):
    kv: Tensor
    z: Tensor


class State(_Rows, _StateFields):
    """All that attention remembers of N sequences, in float32 (float64 for float64 inputs).

    ``kv`` is ``[N, H, K, V]``, the sum of φ(k)vᵀ. ``z`` is ``[N, H, K]``, the sum of φ(k), or
    ``[N, H, 0]`` with ``normalize=False``.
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
        normalize: bool = True,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> "State":
        """The state before any token, for inputs of ``dtype``. ``key_dim`` is K after φ."""
        check_sizes(
            batch_size=batch_size, num_heads=num_heads, key_dim=key_dim, value_dim=value_dim
        )
        dtype = state_dtype(_floating(dtype))
        kv = torch.zeros(batch_size, num_heads, key_dim, value_dim, dtype=dtype, device=device)
        return cls(kv, kv.new_zeros(batch_size, num_heads, key_dim if normalize else 0))


class _WindowStateFields(NamedTuple):
    kv: Tensor
    z: Tensor
    key: Tensor
    value: Tensor
    length: Tensor


class WindowState(_Rows, _WindowStateFields):
    """The sinks and the window of N sequences, and the linear state of all tokens between them.

    ``kv`` and ``z`` are as in :class:`State`. ``key`` is ``[N, Hk, sinks + window, K]``, before φ,
    and ``value`` is ``[N, H, sinks + window, V]``, both in the dtype of ``kv``. The sinks fill
    their rows from the first on. In a state that is in order, the window's newest token is in the
    last row, and ``length``, int64 ``[N]``, is how many rows of both kinds are filled. A step turns
    the window's rows as a ring, which makes ``length`` negative, and which :meth:`in_order`
    undoes. A call with other ``sinks`` than the state was made with is refused.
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
        window: int,
        sinks: int = 0,
        num_features: int | None = None,
        num_key_heads: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> "WindowState":
        """The state before any token. ``num_features`` is K after φ, if that differs, and 0 for
        ``feature_map=None``."""
        features = key_dim if num_features is None else num_features
        key_heads = num_heads if num_key_heads is None else num_key_heads
        check_sizes(num_heads=num_heads, num_key_heads=key_heads, window=window, sinks=sinks)
        check_sizes(key_dim=key_dim, num_features=features)
        kv, z = State.zeros(batch_size, num_heads, features, value_dim, dtype=dtype, device=device)
        key = kv.new_zeros(batch_size, key_heads, sinks + window, key_dim)
        value = kv.new_zeros(batch_size, num_heads, sinks + window, value_dim)
        length = kv.new_zeros(batch_size, dtype=torch.int64)
        return record_sinks(cls(kv, z, key, value, length), sinks)

    def in_order(self, sinks: int | None = None) -> "WindowState":
        """A copy whose window has its newest token in the last row, and whose ``length`` is the
        number of filled rows. ``sinks`` is needed only if the state does not remember them."""
        check_sinks(self, sinks)
        sinks = recorded_sinks(self) if sinks is None else sinks
        if sinks is None:
            raise ValueError("linattn: this state does not remember its sinks; pass sinks")
        count = self.key.size(2)
        check_counts(0, count, sinks=sinks)
        turns = ring_turns(self.length, count - sinks, sinks)
        rows = torch.arange(count, device=turns.device)
        turned = sinks + (rows - sinks + turns[:, None]) % max(count - sinks, 1)
        rows = rows.where(rows < sinks, turned)[:, None, :, None]
        key, value = (x.gather(2, rows.expand(x.shape)) for x in (self.key, self.value))
        length = (self.length + turns * (count + 1)).clamp(0, count)
        return record_sinks(WindowState(self.kv.clone(), self.z.clone(), key, value, length), sinks)


def ring_turns(length: Tensor, window: int, sinks: int) -> Tensor:
    """How far each window's ring has turned: ``length`` is ``filled - turns·(rows + 1)``."""
    rows = sinks + window
    return ((rows - length) // (rows + 1)).clamp(0, max(window - 1, 0))


class _LayerStateFields(NamedTuple):
    conv: Tensor
    kv: Tensor


class LayerState(_Rows, _LayerStateFields):
    """All that a :class:`GatedDeltaNet` or a :class:`Mamba2` remembers of N sequences.

    ``conv`` is the convolution's last inputs, ``[N, C, conv_size - 1]``, oldest first, in the
    tokens' dtype or float32. ``kv`` is the recurrence's state, ``[N, H, K, V]``, in float32
    (float64 for float64 tokens). In Mamba-2, K is ``state_size`` and V ``head_dim``, so its h is
    ``kv.mT``.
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
        channels: int,
        conv_size: int = 4,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> "LayerState":
        """The state before any token, for tokens of ``dtype``. ``init_state`` knows the sizes."""
        check_sizes(channels=channels)
        check_counts(conv_size=conv_size)
        sizes = (batch_size, num_heads, key_dim, value_dim)
        kv, _ = State.zeros(*sizes, normalize=False, dtype=dtype, device=device)
        return cls(kv.new_zeros(batch_size, channels, conv_size - 1, dtype=_floating(dtype)), kv)


class _MLSTMStateFields(NamedTuple):
    kv: Tensor
    z: Tensor
    m: Tensor


class MLSTMState(_Rows, _MLSTMStateFields):
    """All that :func:`mlstm` remembers of N sequences, in float32 (float64 for float64 inputs).

    ``kv`` is ``[N, H, K, V]``, the weighted sum of kvᵀ, and ``z`` is ``[N, H, K]``, that of k. Both
    are divided by exp(m), where ``m`` is ``[N, H]``. They are C, n and m of ``transformers``.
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
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> "MLSTMState":
        """The state before any token, for inputs of ``dtype``."""
        kv, z = State.zeros(batch_size, num_heads, key_dim, value_dim, dtype=dtype, device=device)
        return cls(kv, z, kv.new_zeros(batch_size, num_heads))


def _register(state: type, module: str) -> None:
    """Make a state known to ``torch.load`` and ``torch.export``, under its public name, and keep
    FSDP from rounding it."""
    state.__module__ = module
    keep_float32_through_casts(state)
    torch.serialization.add_safe_globals([state])
    name_for_export(state, f"{module}.{state.__name__}")


_register(State, "linattn")
_register(WindowState, "linattn")
_register(LayerState, "linattn.nn")
_register(MLSTMState, "linattn.models")
