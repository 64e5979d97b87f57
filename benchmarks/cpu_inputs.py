"""Times the CPU kernels on other inputs than dense, causal float32."""

import multiprocessing
import os
from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from timing import (
    Call,
    Rows,
    Shape,
    against,
    best_times,
    label,
    print_table,
    random_tokens,
    require_close,
)
from torch import Tensor
from torch.nn.functional import elu, scaled_dot_product_attention

import linattn

BOUNDS = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}


def checked(inputs: Sequence[Tensor], is_causal: bool = True, **options: Any) -> Call:
    call = partial(linattn.linear_attention, *inputs, is_causal=is_causal, **options)
    last_head = (x[:, -1:].double() for x in inputs)
    own = {name: x[-1:] if name == "log_decay" else x for name, x in options.items()}
    expected = linattn.reference.linear_attention(*last_head, is_causal=is_causal, **own)
    require_close("linattn", call()[:, -1:], expected, BOUNDS[inputs[0].dtype])
    return call


def two_products(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    q, k = elu(query).add_(1), elu(key).add_(1)
    return (q @ (k.mT @ value)).div_(q @ k.sum(2)[..., None] + 1e-6)


@cache
def dense_call(shape: Shape, threads: int) -> Call:
    torch.set_num_threads(threads)
    return checked(random_tokens(shape))


def time_dense_call(shape: Shape, threads: int) -> float:
    return best_times({"": dense_call(shape, threads)}, rounds=1)[""]


def measure(shape: Shape, with_avx2: Any) -> dict[str, str]:
    batch, _, length, _ = shape
    tokens = random_tokens(shape)
    cuts = torch.randint(batch * length, (batch * length // 256,)).sort().values
    offsets = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), batch * length)])
    padding = torch.arange(length) >= torch.randint(length // 2, length, (batch, 1))
    require_close("two products", two_products(*tokens), linattn.linear_attention(*tokens), 1e-3)
    faint = tokens[1] - 90 * (torch.arange(length) % 2)[:, None]  # their products are subnormal
    calls: dict[str, Call] = {
        "dense": checked(tokens),
        "bfloat16": checked([x.bfloat16() for x in tokens]),
        "float16": checked([x.half() for x in tokens]),
        "`[B, T, H, D]` views": checked(
            [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tokens]
        ),
        "padding mask": checked(tokens, key_padding_mask=padding),
        "packed": checked(
            [x.transpose(0, 1).flatten(1, 2)[None] for x in tokens], cu_seqlens=offsets
        ),
        "keys near -90, every other one": checked([tokens[0], faint, tokens[2]]),
        "log decay of -6": checked(tokens, log_decay=torch.full(shape[1:2], -6.0)),
        "non-causal": checked(tokens, is_causal=False),
        "two products": partial(two_products, *tokens),
    }
    rounds = [
        best_times(calls, rounds=1)
        | {"avx2": with_avx2(time_dense_call, (shape, torch.get_num_threads()))}
        for _ in range(5)
    ]
    times = {name: min(times[name] for times in rounds) for name in rounds[0]}
    dense, isa = times["dense"], str(linattn.build_info()["cpu_isa"])
    limits = {"float16": 1.1, "`[B, T, H, D]` views": 1.2, "padding mask": 1.2, "packed": 1.2}
    limits |= {"keys near -90, every other one": 1.2, "log decay of -6": 1.25}
    cells = {}
    if isa == "avx512_bf16":
        cells["bfloat16, speed"] = against(dense / times["bfloat16"], 1.4)
    else:
        limits["bfloat16"] = 1.1
    cells |= {
        f"{name}, time": against(times[name] / dense, limit, at_most=True)
        for name, limit in limits.items()
    }
    if isa.startswith("avx512"):
        cells["AVX2 kernels, speed"] = against(100 * dense / times["avx2"], 45, unit="%")
    cells["non-causal, speed against two products in PyTorch"] = against(
        times["two products"] / times["non-causal"], 1.5
    )
    return cells


def tiny_call() -> Rows:
    tokens = random_tokens((1, 1, 4, 16))
    calls: list[Call] = [
        checked(tokens),
        partial(scaled_dot_product_attention, *tokens, is_causal=True),
    ]
    mine, other = best_times(dict(enumerate(calls))).values()
    yield [f"{mine * 1e6:.1f}", f"{other * 1e6:.1f}", against(other / mine, 1)]


def compare(shapes: list[Shape]) -> None:
    with mock.patch.dict(os.environ, LINATTN_CPU_ISA="avx2"):  # a process chooses only once
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        columns = [measure(shape, pool.apply) for shape in shapes]
    rows = ([name, *(column[name] for column in columns)] for name in columns[0])
    print_table("Forward, against dense float32", ["", *map(label, shapes)], rows)
    print_table(
        "One call at 1,1,4,16, microseconds", ["linattn", "SDPA", "against it"], tiny_call()
    )
