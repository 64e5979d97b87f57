"""``Mamba2``'s step between its projections, in one call of the library."""

from typing import Any

import torch
from torch import Tensor, nn

from linattn._core import torch_private
from linattn._core.dtypes import state_dtype
from linattn._core.kinds import with_kind_errors
from linattn._core.torch_private import member
from linattn.nn._convolution import ShortConvolution
from linattn.nn._norm import GatedRMSNorm

_step = with_kind_errors(torch.ops.linattn._mamba2_step.default)
_VECTORS = ("cu_seqlens", "read_slots", "snapshot_at", "snapshot_slots")  # the last arguments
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
    if not (norm.gate_first and norm.activation == "silu" and type(norm.eps) is float):
        return None
    A_log, D = member(block, "A_log"), member(block, "D")
    dt_bias, norm_weight = member(block, "dt_bias"), member(norm, "weight")
    taps, bias = member(conv, "weight"), member(conv, "bias")
    tensors = (projected, conv_state, kv, taps, bias, A_log, D, dt_bias, norm_weight)
    if D is None or dt_bias is None or not _PLAIN.issuperset(map(type, tensors)):
        return None
    if not (state_dtype(projected.dtype) == A_log.dtype == D.dtype == dt_bias.dtype):
        return None
    if not A_log.shape == D.shape == dt_bias.shape:
        return None
    vectors = map(serving.get, _VECTORS) if serving else ()
    return _step(*tensors, key_padding_mask, slots, norm.eps, norm.group_size, *vectors)


def _is_unobserved(module: nn.Module, kind: type) -> bool:
    """Whether calling the module only runs the ``forward`` of ``kind``."""
    return (
        type(module) is kind
        and "forward" not in vars(module)
        and not torch_private.has_hooks(module)
    )
