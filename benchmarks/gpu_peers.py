"""flash-linear-attention as a contender. Run as a script, it tunes that library's kernels."""

from collections.abc import Callable
from functools import partial

import torch
from timing import Shape, with_backward
from torch import Tensor
from torch.nn.functional import elu

SHAPES = [(8, 32, 4096, 64), (4, 16, 8192, 128), (1, 8, 65536, 128), (8, 8, 1024, 64)]


def random_tokens(shape: Shape, device: str) -> list[Tensor]:
    """Query, key, value and upstream gradient, in the [B, T, H, D] memory that the peer needs."""
    batch, heads, length, dim = shape
    drawn = torch.randn(4, batch, length, heads, dim, device=device, dtype=torch.bfloat16)
    return list(drawn.transpose(2, 3))


def flash_linear_attention(bare: bool) -> dict[str, Callable[..., Tensor]]:
    """Both of its chunk modes: bare, or with elu + 1 and the normaliser."""
    from fla.ops.linear_attn import chunk_linear_attn, fused_chunk_linear_attn

    def attend(mode: Callable[..., tuple[Tensor, object]], *inputs: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in inputs)
        if not bare:
            q, k = elu(q) + 1, elu(k) + 1
        return mode(q, k, v, normalize=not bare)[0].transpose(1, 2)

    return {
        "fla chunk": partial(attend, chunk_linear_attn),
        "fla fused_chunk": partial(attend, fused_chunk_linear_attn),
    }


if __name__ == "__main__":
    for shape in SHAPES:
        *tokens, upstream = random_tokens(shape, "cuda")
        for bare in (False, True):
            for contender in flash_linear_attention(bare).values():
                with_backward(contender, tokens, upstream)()
