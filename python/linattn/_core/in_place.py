"""Decides whether a state may be updated in place."""

import torch
from torch import Tensor

from linattn._core.dtypes import may_store, state_dtype
from linattn._core.torch_private import transforms_are_active


def may_overwrite(state: Tensor, *inputs: object) -> bool:
    """Whether a step on ``inputs`` may write to ``state``, or the call must make a new state.

    A step has no gradient, and destroys what an earlier call's backward pass may need.
    """
    return (
        not state.requires_grad
        and not needs_gradient(*inputs)
        and not transforms_are_active()  # requires_grad hides an outer transform's gradient
        and is_writable(state)
    )


def may_step(state: Tensor, dtype: torch.dtype, is_one_token: bool, *inputs: object) -> bool:
    """Whether a step can stand in for a call that returns a new state of ``dtype``.

    ONNX has no steps, so a trace takes one only for one token on a state of that very dtype.
    """
    if torch.compiler.is_compiling():
        fits = is_one_token and state.dtype == dtype
    else:
        fits = state.dtype == dtype or may_store(state_dtype(dtype), state.dtype)
    return fits and may_overwrite(state, *inputs)


def may_reuse_temporaries() -> bool:
    """Whether arithmetic may overwrite its own intermediate results."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or transforms_are_active())


def needs_gradient(*tensors: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in tensors
    )


def check_writable(name: str, x: Tensor) -> None:
    """Refuse now what an in-place operator would refuse after other fields have been written."""
    if not x.is_contiguous() and not _has_distinct_elements(x):
        raise ValueError(
            f"linattn: {name} is updated in place and must not overlap itself, "
            f"got strides {list(x.stride())} for shape {list(x.shape)}; clone it first"
        )
    if not is_writable(x):
        raise RuntimeError(
            f"linattn: {name} was made in inference mode and cannot be updated outside it; "
            "clone it first"
        )


def is_writable(x: Tensor) -> bool:
    """False for a tensor that was made in inference mode, once that mode has been left."""
    if torch.compiler.is_compiling():  # which cannot trace is_inference
        return True
    return not x.is_inference() or torch.is_inference_mode_enabled()


def _has_distinct_elements(x: Tensor) -> bool:
    """The operators' test: each dimension steps over all that the finer ones span."""
    for dim in range(x.dim()):
        span = 0
        for other in range(x.dim()):
            if other != dim and x.stride(other) <= x.stride(dim):
                span += x.stride(other) * (x.size(other) - 1)
        if x.size(dim) > 1 and x.stride(dim) <= span:
            return False
    return True
