"""The cases, chosen so that every family of kernels runs on either device."""

from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, float64
from torch.nn.functional import pad

from linattn.check import _operators as operators
from linattn.check._measure import Case
from linattn.check._operators import Operator, Tensors


def packed(operator: Operator) -> Operator:
    """Pad the batch's rows with ignored tokens, and pack them into one row that ends in a tail."""

    def call(state: Any, tokens: Tensors, weights: Tensors) -> tuple[Tensor, Any]:
        margin = 3
        padded = {
            name: pad(x, (0, 0) * (x.dim() - 2) + (margin, margin), value=-1)
            for name, x in tokens.items()
        }
        like = next(iter(padded.values()))
        batch, length = like.shape[:2]
        ignored = like.new_ones(batch, length, dtype=torch.bool)
        ignored[:, margin:-margin] = False
        offsets = length * torch.arange(batch + 1, device=like.device)
        offsets[-1] -= margin
        row = {name: x.flatten(0, 1)[None] for name, x in padded.items()}
        out, state = operator.call(
            state, row, weights, key_padding_mask=ignored.view(1, -1), cu_seqlens=offsets
        )
        return out[0].unflatten(0, (batch, length))[:, margin:-margin], state

    return operator._replace(call=call)


# The comments name the CUDA kernels. Both devices also split a call with few heads and many tokens.
CASES = [
    # fused
    Case(operators.linear_attention, bfloat16, 128, length=1100, heads=1, batch=1),
    Case(operators.linear_attention, float16, 64, variant=packed, serves=True),
    Case(operators.non_causal_attention, bfloat16, 64, length=600),
    # gated
    Case(operators.attention_with_token_decay, bfloat16, 64),
    Case(operators.attention_with_channel_decay, bfloat16, 64, batch=1),
    Case(operators.retention, bfloat16, 256, length=150, batch=1),
    Case(operators.ssd, bfloat16, 64, heads=4, batch=1, serves=True),
    Case(operators.mamba3, bfloat16, 64, length=150, variant=packed, serves=True),
    Case(operators.gla, bfloat16, 128, batch=1),
    Case(operators.gla, float16, 64, variant=packed, serves=True),
    Case(operators.rwkv6, bfloat16, 64, serves=True),
    Case(operators.gated_delta_rule, bfloat16, 128, variant=packed, serves=True),
    Case(operators.gated_delta_rule, float16, 128, batch=1),
    Case(operators.gated_delta_rule, bfloat16, 128, 2100, heads=1, batch=1),
    Case(operators.kda, bfloat16, 128, batch=1),
    Case(operators.kda_on_raw_gates, bfloat16, 128, length=150, variant=packed),
    Case(operators.gated_delta_product, bfloat16, 64, length=100, variant=packed, serves=True),
    Case(operators.mlstm, bfloat16, 64, length=150, variant=packed, serves=True),
    Case(operators.rwkv7, bfloat16, 64, serves=True),
    Case(operators.rwkv7, float16, 64, variant=packed),
    # general
    Case(operators.linear_attention, float32, 64, variant=packed),
    Case(operators.attention_with_token_decay, float32, 64, length=1100, heads=1, batch=1),
    Case(operators.gla, float32, 128, batch=1),
    Case(operators.ssd, float32, 64, heads=4, batch=1),
    Case(operators.gated_delta_rule, float32, 128, batch=1, serves=True),
    Case(operators.kda, float64, 64, batch=1),
    Case(operators.rwkv7, float32, 64, batch=1),
    Case(operators.gdn2, bfloat16, 64, length=70, batch=1),
    # the window, on tensor cores and in general
    Case(operators.windowed_attention, bfloat16, 128, serves=True),
    Case(operators.windowed_attention, float16, 64, variant=packed),
    Case(operators.windowed_attention, float32, 64),
    # the convolution, with four channels to a thread and with one
    Case(operators.causal_conv1d, bfloat16, 1536, heads=1, variant=packed, serves=True),
    Case(operators.causal_conv1d, float32, 770, heads=1),
    # the norm: in registers, too wide for them, and one channel at a time
    Case(operators.gated_rms_norm, bfloat16, 128),
    Case(operators.gated_rms_norm, float16, 5120, length=20, heads=1),
    Case(operators.gated_rms_norm, float32, 770, length=20),
    # the diagonal scans
    Case(operators.selective_scan, bfloat16, 768, heads=1, batch=1),
    Case(operators.selective_scan, float32, 256, heads=1, variant=packed, serves=True),
    Case(operators.gated_scan, bfloat16, 1024, heads=1, variant=packed, serves=True),
    Case(operators.gated_scan, float32, 16, length=8200, heads=1, batch=1),
    Case(operators.rwkv4, float16, 768, heads=1, serves=True),
]
