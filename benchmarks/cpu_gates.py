"""Times decay and the delta rule on the CPU, against the plain rule and their peers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import peers
import torch
import transformers
from timing import (
    Call,
    Rows,
    Shape,
    against,
    as_pass,
    best_times,
    label,
    milliseconds,
    print_table,
    random_tokens,
    require_close,
    with_backward,
)
from torch import Tensor
from torch.nn.functional import normalize
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

import linattn

DELTA = {"feature_map": "l2norm", "normalize": False}
BARE = {"feature_map": "identity", "normalize": False}


def attend(library: Any, options: dict[str, Any], *inputs: Tensor) -> Tensor:
    gates = dict(zip(("log_decay", "beta"), inputs[3:], strict=False))
    return library.linear_attention(*inputs[:3], is_causal=True, **gates, **options)


def checked(inputs: Sequence[Tensor], options: dict[str, Any], backward: bool = False) -> Call:
    """Our call, once its last head has given the float64 reference's results."""
    upstream = torch.randn_like(inputs[2])

    def as_call(library: Any, *xs: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        return as_pass(partial(attend, library, options), xs[:-1], xs[-1], backward)

    ours = as_call(linattn, *inputs, upstream)
    exact = as_call(linattn.reference, *(x[:, -1:].double() for x in (*inputs, upstream)))
    for actual, expected in zip(ours(), exact(), strict=True):
        require_close("linattn", actual[:, -1:], expected, 1e-4 if backward else 1e-5)
    return ours


def checked_onnx_runtime(query: Tensor, key: Tensor, value: Tensor, *gates: Tensor) -> Call:
    inputs = (normalize(query, dim=3), normalize(key, dim=3), value)
    named = dict(zip(("decay", "beta"), gates, strict=False))
    call = peers.onnx_runtime(*inputs, None, in_place=False, **named)
    require_close("ONNX Runtime", call(), attend(linattn, BARE, *inputs, *gates), 1e-3)
    return call


def checked_pair(
    ours: Callable[..., Tensor],
    theirs: Callable[..., Tensor],
    inputs: list[Tensor],
    upstream: Tensor,
) -> tuple[Call, Call]:
    calls = with_backward(ours, inputs, upstream), with_backward(theirs, inputs, upstream)
    for actual, expected in zip(calls[0](), calls[1](), strict=True):
        require_close("linattn or transformers", actual, expected, 1e-3)
    return calls


def contests(shape: Shape) -> dict[str, tuple[Call, Call, float]]:
    """Our call, the other one, and the goal for their ratio: below 0 for a limit on ours."""
    tokens = random_tokens(shape)
    decay, channels, beta = (
        -0.1 * torch.rand(shape[:3]),
        -0.1 * torch.rand(shape),
        torch.rand(shape[:3]),
    )
    per_token = checked([*tokens, decay], {})
    q, k, v, g, b = (x.transpose(1, 2).contiguous() for x in (*tokens, decay, beta))
    mamba = checked_pair(
        linattn.models.ssd,  # type: ignore[arg-type]
        partial(mamba2_chunk_scan, chunk_size=256),
        [v, -g, -1 - torch.rand(shape[1]), k[:, :, :8], q[:, :, :8]],
        v,
    )
    delta = checked_pair(
        lambda *xs: linattn.models.gated_delta_rule(*xs, use_qk_l2norm_in_kernel=True)[0],  # type: ignore
        lambda *xs: torch_chunk_gated_delta_rule(*xs, use_qk_l2norm_in_kernel=True)[0],
        [q, k, v, g, b],
        v,
    )
    return {
        "per token | the plain rule": (per_token, checked(tokens, {}), -1.25),
        "per token, with backward | the plain rule": (
            checked([*tokens, decay], {}, True), checked(tokens, {}, True), -1.25),
        "per token | ONNX Runtime": (per_token, checked_onnx_runtime(*tokens, decay), 4),
        "per channel | ONNX Runtime": (
            checked([*tokens, channels], {}), checked_onnx_runtime(*tokens, channels), 3),
        "gated delta | ONNX Runtime": (
            checked([*tokens, decay, beta], DELTA), checked_onnx_runtime(*tokens, decay, beta), 4),
        "Mamba-2, with backward | transformers": (*mamba, 5),
        "gated delta, with backward | transformers": (*delta, 5),
    }  # fmt: skip


def compare(shapes: list[Shape]) -> None:
    transformers.logging.set_verbosity_error()  # it warns of its fallbacks

    def rows() -> Rows:
        for shape in shapes:
            for name, (ours, theirs, goal) in contests(shape).items():
                mine, other = best_times({"ours": ours, "theirs": theirs}).values()
                ratio = (
                    against(other / mine, goal) + " as fast"
                    if goal > 0
                    else against(mine / other, -goal, at_most=True) + " the time"
                )
                yield [label(shape), name, milliseconds(mine), milliseconds(other), ratio]

    print_table("Gates, ms", ["B,H,T,D", "rule", "against", "linattn", "the other", ""], rows())
