"""``Mamba2``'s step between its projections, in one call of the library."""

from typing import Any

import torch
from torch import Tensor, nn

from linattn._core import torch_private
from linattn._core.dtypes import state_dtype
from linattn._core.kinds import dt_limits, with_kind_errors
from linattn._core.torch_private import member
from linattn.nn._convolution import ShortConvolution
from linattn.nn._mamba2_options import NO_DT_LIMIT
from linattn.nn._norm import GatedRMSNorm

_step = with_kind_errors(torch.ops.linattn._mamba2_step.default)
_VECTORS = ("cu_seqlens", "read_slots", "snapshot_at", "snapshot_slots")  # in the schema's order
_PLAIN = {Tensor, nn.Parameter, type(None)}


def step_in_one_call(
    block: Any,
    projected: Tensor,
    conv_state: Tensor,
    kv: Tensor,
    key_padding_mask: Tensor | None,
    slots: Tensor | None = None,
    **serving: Tensor,
) -> Tensor | None:
    """The norm's output for ``in_proj``'s, with the bits of the separate calls.

    It is None, and nothing has changed, if something observes those calls or they need a cast.
    """
    if (
        torch.compiler.is_compiling()
        or not projected.is_cpu
        or projected.dtype == torch.float16
        or torch.is_autocast_enabled("cpu")
        or torch_private.is_intercepted()
        or torch_private.has_global_hooks()
    ):
        return None
    conv, norm = member(block, "conv1d"), member(block, "norm")
    if not (_is_unobserved(conv, ShortConvolution) and _is_unobserved(norm, GatedRMSNorm)):
        return None
    if not (norm.activation == "silu" and type(norm.eps) is float):
        return None
    A_log, D = member(block, "A_log"), skip_weight(block)
    dt_bias, norm_weight = member(block, "dt_bias"), member(norm, "weight")
    taps, bias = member(conv, "weight"), member(conv, "bias")
    tensors = (projected, conv_state, kv, taps, bias, A_log, D, dt_bias, norm_weight)
    if D is None or dt_bias is None or not _PLAIN.issuperset(map(type, tensors)):
        return None
    if not (state_dtype(projected.dtype) == A_log.dtype == D.dtype == dt_bias.dtype):
        return None
    skip_shape = (block.num_heads, block.head_dim) if block.D_per_channel else A_log.shape
    if A_log.shape != dt_bias.shape or D.shape != skip_shape:
        return None
    arguments = (*tensors, key_padding_mask, slots, norm.eps, norm.group_size)
    if block.dt_limit != NO_DT_LIMIT or not norm.gate_first:
        options = (*dt_limits(block.dt_limit), norm.gate_first)
        return _step(*arguments, *map(serving.get, _VECTORS), *options)
    vectors = map(serving.get, _VECTORS) if serving else ()  # each argument costs a step some time
    return _step(*arguments, *vectors)


def skip_weight(block: Any) -> Tensor:
    """The block's D as ``ssd`` takes it: ``[H]``, or ``[H, V]`` if it is per channel."""
    D = member(block, "D")
    return D.view(block.num_heads, block.head_dim) if block.D_per_channel else D


def _is_unobserved(module: nn.Module, kind: type) -> bool:
    """Whether calling the module only runs the ``forward`` of ``kind``."""
    return (
        type(module) is kind
        and "forward" not in vars(module)
        and not torch_private.has_hooks(module)
    )
