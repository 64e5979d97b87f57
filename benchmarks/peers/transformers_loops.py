"""The recurrences as transformers computes them in PyTorch, with linattn's order of arguments."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from harness.problem import Call, Function, as_call, as_list


def import_quietly() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()  # it warns of its slow paths
    return transformers


def _modeling(family: str) -> Any:
    import_quietly()
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def ssd() -> Function:
    return partial(_modeling("mamba2").mamba2_chunk_scan, chunk_size=256)


def gated_delta_rule() -> Function:
    rule = _modeling("qwen3_next").torch_chunk_gated_delta_rule
    return lambda *inputs: rule(*inputs, use_qk_l2norm_in_kernel=True)[0]


def selective_scan(pass_name: str, inputs: Sequence[Tensor], upstream: Tensor) -> Call:
    """The loop gets its tokens with the channels first, as it wants them, before any timing."""
    theirs = [x.flatten(2).mT.contiguous() if x.dim() > 2 else x for x in (*inputs, upstream)]
    loop = partial(_modeling("mamba").mamba_selective_scan, delta_softplus=True)
    call = as_call(pass_name, loop, theirs[:-1], theirs[-1])
    return lambda: [
        x.mT.view_as(ours) if x.dim() == 3 else x
        for x, ours in zip(as_list(call()), (upstream, *inputs), strict=False)
    ]


def rwkv4(pass_name: str, inputs: Sequence[Tensor], upstream: Tensor) -> Call:
    loop = _modeling("rwkv").rwkv_linear_attention_cpu
    return as_call(pass_name, lambda k, v, w, u: loop((-w).log(), u, k, v)[0], inputs, upstream)
