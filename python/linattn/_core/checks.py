"""Checks of the arguments that Python uses before an operator has seen them."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from linattn._core.in_place import needs_gradient
from linattn._core.kinds import check_integers, check_tensors
from linattn._core.torch_private import (
    assert_on_host,
    is_exporting,
    is_fake,
    is_mapped,
    is_tracing,
    transform_layers,
    transforms_are_active,
)


def check_layout(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.dim() != 4:
            check_tensors(**{name: x})
            raise ValueError(f"linattn: {name} must be [B, T, heads, D], got {list(x.shape)}")


def check_floating(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        if not x.is_floating_point():
            raise TypeError(f"linattn: {name} must have a floating dtype, got {x.dtype}")


def check_state(name: str, state: Tensor) -> None:
    if not (isinstance(state, Tensor) and state.dim() == 4):
        raise ValueError(f"linattn: {name} must be a tensor of 4 dimensions, got {describe(state)}")


def check_shape(shape: Sequence[int], **tensors: object) -> None:
    """torch would broadcast a wrong shape without a word."""
    shape = tuple(shape)
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.shape != shape:
            _refuse_shape(name, x, shape)


def check_given(shape: Sequence[int], **tensors: object) -> None:
    """:func:`check_shape` for arguments that may be None."""
    shape = tuple(shape)
    for name, x in tensors.items():
        if x is not None and (not isinstance(x, Tensor) or x.shape != shape):
            _refuse_shape(name, x, shape)


def _refuse_shape(name: str, x: object, shape: Sequence[int]) -> NoReturn:
    raise ValueError(f"linattn: {name} must be a tensor of shape {list(shape)}, got {describe(x)}")


def check_operand(name: str, x: Tensor, tokens: Tensor, *, is_step: bool) -> None:
    """For a tensor that the operator never sees. After a step, an error would come too late."""
    if not isinstance(x, Tensor):
        check_tensors(**{name: x})
    if x.device != tokens.device and (is_step or x.dim() > 0):  # torch moves a CPU scalar itself
        raise ValueError(f"linattn: {name} must be on {tokens.device}, got {x.device}")
    if is_step and x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"linattn: a step is not differentiable, but {name} requires a gradient; "
            "call it under torch.no_grad()"
        )


def describe(x: object) -> str:
    return f"shape {list(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__


def check_counts(least: int = 1, most: int | None = None, **counts: Any) -> None:
    """Refuse, by name, a size or a number of steps that is no int from ``least`` to ``most``."""
    check_integers(**counts)
    for name, count in counts.items():
        if count < least or (most is not None and count > most):
            bound = "positive" if least == 1 else f"at least {least}"
            wanted = bound if most is None else f"from {least} to {most}"
            raise ValueError(f"linattn: {name} must be {wanted}, got {count}")


def check_constants(**numbers: object) -> None:
    """Refuse a tensor that is given for a float, if a derivative or a vmap would have to follow it.

    The operators cannot: torch has made it a float before they see it.
    """
    for name, x in numbers.items():
        if not isinstance(x, Tensor):
            continue
        layers = transform_layers(x)
        if x.numel() != 1 or any(map(is_mapped, layers)):
            raise TypeError(f"linattn: {name} must be one number for the whole call, got several")
        if needs_gradient(*layers) or torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise TypeError(
                f"linattn: {name} is a constant, but got a tensor that needs a gradient; "
                "pass a float or detach it"
            )


def as_floats(**numbers: object) -> list[Any]:
    """An operator cannot read a tensor for a float under ``torch.func`` or ``torch.compile``."""
    check_constants(**numbers)
    return [_read_float(name, x) if isinstance(x, Tensor) else x for name, x in numbers.items()]


def as_float(name: str, x: Any) -> Any:
    """:func:`as_floats` for one argument, at next to no cost if it is not a tensor."""
    return as_floats(**{name: x})[0] if isinstance(x, Tensor) else x


def _read_float(name: str, x: Tensor) -> float:
    number = float(x.detach())
    if not torch.compiler.is_compiling() and is_tracing():  # the trace keeps this number
        refuse_if(x != number, f"linattn: {name} is a constant, and was traced as {number}")
    return number


def has_values(x: Tensor) -> bool:
    """Whether Python may branch on the tensor's values.

    It may not where a graph is being recorded, which would keep one branch for all later inputs,
    nor under ``torch.vmap``, whose slices could need different branches.
    """
    if torch.compiler.is_compiling() or is_tracing() or x.is_meta or is_capturing(x):
        return False
    return not any(is_mapped(layer) or is_fake(layer) for layer in transform_layers(x))


def is_vmapped(x: Tensor) -> bool:
    """Whether ``torch.vmap`` maps over x, below any other transforms."""
    return not torch.compiler.is_compiling() and any(map(is_mapped, transform_layers(x)))


def may_be_any(flags: Tensor) -> bool:
    """``flags.any()``, or True where the values cannot be read."""
    return not has_values(flags) or bool(flags.any())


def refuse_if(condition: Tensor, message: str) -> None:
    """Raise a ``ValueError`` if any element of the bool tensor is True. It waits for a GPU.

    The check is an operator, so a compiled, exported, traced or mapped call makes it too.
    TorchScript turns the error into a ``RuntimeError``.
    """
    if is_capturing(condition):
        raise RuntimeError(
            "linattn: a CUDA graph cannot capture this call, which has to read its arguments to "
            f"rule out this error: {message}"
        )
    _refuse_if(condition, message)
    if is_exporting() and not transforms_are_active():
        assert_on_host(condition.sum().item() == 0)  # AOTInductor only logs an operator's error


def is_capturing(x: Tensor) -> bool:
    """Whether the work on x is being recorded in a CUDA graph, which cannot wait for its values."""
    if torch.compiler.is_compiling():
        return False
    return x.is_cuda and not is_fake(x) and torch.cuda.is_current_stream_capturing()


_library = torch.library.Library("linattn", "IMPL")
_refuse_if = torch.ops.linattn._refuse_if.default
torch.fx.node.has_side_effect(_refuse_if)  # or compilers would drop it, since it returns nothing
torch.library.register_vmap(
    _refuse_if, lambda info, dims, *arguments: (_refuse_if(*arguments), None), lib=_library
)
