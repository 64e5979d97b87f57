"""Times the CPU kernels on heads as models lay them out: interleaved by token, and shared."""

from functools import partial
from typing import Any

import torch
from cpu_inputs import BOUNDS
from timing import (
    Rows,
    against,
    best_times,
    label,
    milliseconds,
    print_table,
    random_tokens,
    require_close,
)
from torch import Tensor
from torch.nn.functional import elu

import linattn

BARE: dict[str, Any] = {"feature_map": "identity", "normalize": False, "scale": 1.0}


def interleaved_rows() -> Rows:
    for shape in ((1, 8, 4096, 64), (1, 16, 4096, 128)):
        dense = [*random_tokens(shape), -0.1 * torch.rand(shape[:3]), torch.rand(shape[:3])]
        interleaved = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in dense]

        def attend(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
            library = linattn.reference if q.dtype == torch.float64 else linattn
            return library.linear_attention(
                q, k, v, is_causal=True, feature_map="l2norm", normalize=False, log_decay=g,
                beta=beta,
            )  # fmt: skip

        expected = attend(*(x[:, -1:].double() for x in dense))
        calls = {n: partial(attend, *xs) for n, xs in enumerate((interleaved, dense))}
        for call in calls.values():
            require_close("linattn", call()[:, -1:], expected, BOUNDS[torch.float32])
        times = best_times(calls, rounds=10)
        ratio = against(times[0] / times[1], 1.1, at_most=True)
        yield [label(shape), *map(milliseconds, times.values()), ratio]


def two_products(query: Tensor, key: Tensor, value: Tensor, *, bare: bool) -> Tensor:
    """Each state is summed once, and its query heads read it as one matrix."""
    q = query.view(*key.shape[:2], -1, key.size(3))
    if bare:
        return (q @ (key.mT @ value)).view(query.shape)
    q, k = elu(q).add_(1), elu(key).add_(1)
    return (q @ (k.mT @ value)).div_(q @ k.sum(2)[..., None] + 1e-6).view(query.shape)


def shared_rows() -> Rows:
    for dim in (64, 128):
        inputs = (torch.randn(1, 32, 4096, dim), *random_tokens((1, 4, 4096, dim))[:2])
        for bare in (False, True):
            options = BARE if bare else {}
            calls = {
                "linattn": partial(linattn.linear_attention, *inputs, **options),
                "two products": partial(two_products, *inputs, bare=bare),
            }
            expected = two_products(*(x.double() for x in inputs), bare=bare)
            for name, call in calls.items():
                require_close(name, call(), expected, BOUNDS[torch.float32])
            times = best_times(calls)
            ratio = against(times["two products"] / times["linattn"], 1)
            features = "no φ, no z" if bare else "elu, normalised"
            yield [str(dim), features, *map(milliseconds, times.values()), ratio]


def compare() -> None:
    header = ["B,H,T,D", "from `[B, T, H, D]`", "contiguous", "time"]
    print_table("Gated delta, ms", header, interleaved_rows())
    header = ["D", "", "linattn", "two products in PyTorch", "against them"]
    print_table(
        "Non-causal, 32 query heads on 4 key heads, 4,096 tokens, ms", header, shared_rows()
    )
