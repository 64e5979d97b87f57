"""The dtypes in which calls run: for mixed inputs, under autocast, and for states."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the state, and of all sums, for tokens of ``dtype``."""
    if dtype == torch.float32 or dtype == torch.bfloat16:  # spares a step the dispatcher
        return torch.float32
    return torch.promote_types(dtype, torch.float32)


def may_store(sums: torch.dtype, pool: torch.dtype) -> bool:
    """Whether a step takes a pool of this dtype. Only float32 sums may be rounded."""
    return pool == sums or (sums == torch.float32 and pool in (torch.bfloat16, torch.float16))


def pool_dtype(sums: torch.dtype, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype of a pool whose owner asks for ``dtype``."""
    if dtype is None:
        return sums
    if not may_store(sums, dtype):
        wanted = "torch.float32, bfloat16 or float16" if sums == torch.float32 else "torch.float64"
        raise TypeError(f"linattn: this layer's state must be {wanted}, got {dtype}")
    return dtype


def widen(x: Tensor) -> Tensor:
    """``x`` in the dtype that a state would have for it."""
    return x.to(state_dtype(x.dtype))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x.to(dtype)`` for the steps, since that takes a microsecond to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def beside(x: Any, dtype: torch.dtype) -> Any:
    """A gate, a weight or None, in a dtype that an operator takes beside tokens of ``dtype``."""
    return x if x is None or x.dtype == dtype else cast(x, state_dtype(dtype))


def device_type(x: Tensor) -> str:
    """``x.device.type``, which makes a new string each time."""
    return "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type


def is_autocasting(device: str) -> bool:
    return device in ("cpu", "cuda") and torch.is_autocast_enabled(device)


def without_autocast(tokens: Tensor) -> AbstractContextManager[Any]:
    device = device_type(tokens)
    return torch.autocast(device, enabled=False) if is_autocasting(device) else nullcontext()


def autocast(tokens: Tensor) -> Tensor:
    """What autocast does to the tokens of a public operator, for a call of a private one."""
    return autocast_by_rule(tokens, "lower")


def autocast_gates(gates: Tensor | None) -> Tensor | None:
    return None if gates is None else autocast_by_rule(gates, "lower_or_float32")


def autocast_by_rule(x: Tensor, rule: str) -> Tensor:
    """x as autocast would cast it, by the rule that an operator's table gives its argument."""
    device = device_type(x)
    if not is_autocasting(device):
        return x
    return torch.ops.linattn._autocast(x, rule, torch.get_autocast_dtype(device))


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which an operator would see these tokens."""
    device = device_type(x)
    if is_autocasting(device) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return x.dtype


def common_dtype(a: Tensor, b: Tensor, c: Tensor) -> torch.dtype:
    """The dtype that holds all three without rounding, after autocast."""
    if a.dtype == b.dtype == c.dtype:
        return autocast_dtype(a)
    first_two = torch.promote_types(autocast_dtype(a), autocast_dtype(b))
    return torch.promote_types(first_two, autocast_dtype(c))


def scan_precision(*tokens: Tensor) -> tuple[tuple[Tensor, ...], AbstractContextManager[Any]]:
    """The tokens of a recurrence that can leave float16's range, and the context to run it in.
    They are float32 where they would be float16, as for an output that only a norm brings back."""
    if autocast_dtype(tokens[0]) != torch.float16:
        return tokens, nullcontext()
    return tuple(x.float() for x in tokens), without_autocast(tokens[0])
