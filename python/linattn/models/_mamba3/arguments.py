"""The checks of Mamba-3's tokens and state. A step is three operators that each write a field, so
these refuse whatever the second or the third would."""

from typing import NamedTuple

from torch import Tensor

from linattn._core.checks import check_floating, check_operand, check_shape
from linattn._core.dtypes import cast, common_dtype, state_dtype
from linattn._core.kinds import check_tensors
from linattn._core.limits import MAX_FEATURES
from linattn._ops.mamba3_states import Mamba3State
from linattn.models._fields import check_fields


class Tokens(NamedTuple):
    """A call's tensors. q, k and v have one dtype, and the gates the state's."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    dt: Tensor
    lam: Tensor

    def is_mimo(self) -> bool:
        return self.v.dim() == 5

    def rank(self) -> int:
        return self.v.size(2) if self.is_mimo() else 1

    def count_sequences(self, cu_seqlens: object) -> int:
        """N. Offsets that are no vector are left for an operator to refuse."""
        if isinstance(cu_seqlens, Tensor) and cu_seqlens.dim() == 1 and cu_seqlens.size(0) > 0:
            return cu_seqlens.size(0) - 1
        return self.v.size(0)

    def state_shapes(self, rows: int) -> list[tuple[int, ...]]:
        k, v = self.k.shape, self.v.shape
        return [(rows, v[-2], k[-1], v[-1]), (rows, *k[2:]), (rows, *v[2:])]


def read_tokens(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, dt: Tensor, lam: Tensor, *, is_step: bool
) -> Tokens:
    given = {"v": v, "q": q, "k": k, "g": g, "dt": dt, "lam": lam}
    for name, x in given.items():
        check_operand(name, x, v, is_step=is_step)
    check_floating(**given)
    _check_shapes(q, k, v)
    check_shape((*v.shape[:2], v.size(-2)), g=g, dt=dt, lam=lam)
    dtype = common_dtype(q, k, v)
    sums = state_dtype(dtype)
    return Tokens(*[cast(x, dtype) for x in (q, k, v)], *[cast(x, sums) for x in (g, dt, lam)])


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("v", v), ("q", q), ("k", k)):
        if x.dim() not in (4, 5) or x.dim() != v.dim():
            raise ValueError(
                f"linattn: {name} must be [B, T, heads, D], or q, k and v all "
                f"[B, T, R, heads, D], got {list(x.shape)}"
            )
    check_shape((*v.shape[:-2], *k.shape[-2:]), k=k)
    check_shape((*v.shape[:-2], q.size(-2), k.size(-1)), q=q)
    for name, x in (("k", k), ("v", v)):
        if not 1 <= x.size(-1) <= MAX_FEATURES or 0 in x.shape[2:]:
            raise ValueError(
                f"linattn: {name} must have heads of 1 to {MAX_FEATURES} channels, "
                f"got shape {list(x.shape)}"
            )
    queries, keys, heads = q.size(-2), k.size(-2), v.size(-2)
    if heads % keys != 0:
        raise ValueError(f"linattn: k's {keys} heads must divide v's {heads}")
    if queries == 0 or max(queries, heads) % min(queries, heads) != 0:
        raise ValueError(f"linattn: q's {queries} heads must divide v's {heads}, or be a multiple")


def read_initial_state(state: object, tokens: Tokens, cu_seqlens: object) -> Mamba3State:
    """The state, in the dtype of the sums."""
    fields = _read_fields("initial_state", state)
    shapes = tokens.state_shapes(tokens.count_sequences(cu_seqlens))
    for (name, x), shape in zip(fields.items(), shapes, strict=True):
        check_shape(shape, **{name: x})
        check_operand(name, x, tokens.v, is_step=False)
    check_floating(**fields)
    return Mamba3State(*[cast(x, tokens.g.dtype) for x in fields.values()])


def read_pool(state: object, tokens: Tokens, has_slots: bool, cu_seqlens: object) -> Mamba3State:
    """The state of a step, which cannot convert it."""
    fields = _read_fields("state", state)
    kv = fields["state.kv"]
    rows = kv.size(0) if has_slots and kv.dim() > 0 else tokens.count_sequences(cu_seqlens)
    check_fields(fields, tokens.state_shapes(rows), tokens.g.dtype, tokens.v, is_pool=True)
    return Mamba3State(*fields.values())


def _read_fields(name: str, state: object) -> dict[str, Tensor]:
    if not isinstance(state, tuple | list) or len(state) != len(Mamba3State._fields):
        raise TypeError(
            f"linattn: {name} must be a Mamba3State or a tuple (kv, key, value), "
            f"got {type(state).__name__}"
        )
    fields = {f"{name}.{field}": x for field, x in zip(Mamba3State._fields, state, strict=True)}
    check_tensors(**fields)
    return fields
