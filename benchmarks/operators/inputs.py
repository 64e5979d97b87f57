"""Linear attention on the CPU, on other inputs than dense, causal float32."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import linattn
from harness.bench import Bench, Options, Shape, fresh_process
from harness.problem import BACKWARD, FORWARD, Check, Contender, Problem
from harness.tables import Ratio, Rows, Table, grid, label, milliseconds
from harness.timing import Turn
from operators._rules import DELTA, interleaved, last_head, random_tokens
from operators.attention import QUICK_SHAPE, SHAPES
from peers.plain import two_products

MOST_TIME = {  # as a multiple of the dense call's
    "float16": 1.1,
    "`[B, T, H, D]` views": 1.2,
    "padding mask": 1.2,
    "packed": 1.2,
    "keys near -90, every other one": 1.2,
    "log decay of -6": 1.25,
}


def forward(tokens: Sequence[Tensor], **options: Any) -> Contender:
    options = {"is_causal": True} | options
    of_last_head = {name: x[-1:] if name == "log_decay" else x for name, x in options.items()}
    ours = partial(linattn.linear_attention, **options)
    reference = partial(linattn.reference.linear_attention, **of_last_head)
    return Problem(ours, reference, tokens, given=last_head).contender(FORWARD)


def variants(shape: Shape) -> dict[str, Contender]:
    batch, heads, length, _ = shape
    query, key, value = tokens = random_tokens(shape)
    cuts = torch.randint(batch * length, (batch * length // 256,)).sort().values
    offsets = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), batch * length)])
    packed = [x.transpose(0, 1).flatten(1, 2)[None] for x in tokens]
    padding = torch.arange(length) >= torch.randint(length // 2, length, (batch, 1))
    faint = key - 90 * (torch.arange(length) % 2)[:, None]  # their products are subnormal
    non_causal = Check(linattn.linear_attention(query, key, value), 1e-3)
    return {
        "dense": forward(tokens),
        "bfloat16": forward([x.bfloat16() for x in tokens]),
        "float16": forward([x.half() for x in tokens]),
        "`[B, T, H, D]` views": forward([interleaved(x) for x in tokens]),
        "padding mask": forward(tokens, key_padding_mask=padding),
        "packed": forward(packed, cu_seqlens=offsets),
        "keys near -90, every other one": forward([query, faint, value]),
        "log decay of -6": forward(tokens, log_decay=torch.full((heads,), -6.0)),
        "non-causal": forward(tokens, is_causal=False),
        "two products": Contender(partial(two_products, query, key, value), non_causal),
    }


@cache
def checked_dense_call(shape: Shape) -> Contender:
    contender = forward(random_tokens(shape))
    contender.verify(f"linattn on {linattn.build_info()['cpu_isa']}")
    return contender


def dense_turn(options: Options, shape: Shape) -> float:
    return Bench(options).turn(checked_dense_call(shape))


@cache
def avx2_process() -> Executor:
    """A process chooses its instruction set only once, so those kernels need another."""
    process = fresh_process()
    with mock.patch.dict(os.environ, LINATTN_CPU_ISA="avx2"):
        process.submit(os.getpid).result()  # starts it
    return process


def against_dense(bench: Bench, shape: Shape) -> Rows:
    row: dict[str, object] = {"B,H,T,D": label(shape)}
    shape, isa = bench.shape(shape, QUICK_SHAPE), str(linattn.build_info()["cpu_isa"])
    elsewhere: dict[str, Turn] = {}
    if isa.startswith("avx512"):
        elsewhere["avx2"] = lambda: avx2_process().submit(dense_turn, bench.options, shape).result()
    times = bench.time(variants(shape), elsewhere=elsewhere)

    dense, limits = times["dense"], dict(MOST_TIME)
    if isa == "avx512_bf16":
        row["bfloat16, speed"] = Ratio(dense / times["bfloat16"], at_least=1.4)
    else:
        limits["bfloat16"] = 1.1
    row |= {f"{name}, time": Ratio(times[name] / dense, at_most=x) for name, x in limits.items()}
    if elsewhere:
        row["AVX2 kernels, speed"] = Ratio(100 * dense / times["avx2"], at_least=45, unit="%")
    gain = Ratio(times["two products"] / times["non-causal"], at_least=1.5)
    yield row | {"non-causal, speed against two products in PyTorch": gain}


def interleaved_heads(bench: Bench, shape: Shape) -> Rows:
    shape = bench.shape(shape, (1, 2, 64, 16))
    dense = DELTA.problem(DELTA.draw(shape))
    strided = DELTA.problem([interleaved(x) for x in dense.inputs])
    contenders = {
        "from `[B, T, H, D]`": Contender(strided.call(FORWARD), dense.check(FORWARD)),
        "contiguous": dense.contender(FORWARD),
    }
    mine, contiguous = (times := bench.time(contenders, rounds=10)).values()
    yield {
        "B,H,T,D": label(shape),
        **{name: milliseconds(seconds) for name, seconds in times.items()},
        "time": Ratio(mine / contiguous, at_most=1.1),
    }


def delta_in_bfloat16(bench: Bench, shape: Shape) -> Rows:
    """Two value heads share each key head, and the memory is [B, T, H, D], as in Qwen3.5."""
    shape = bench.shape(shape, (1, 2, 64, 32))
    query, key, value, *gates = map(interleaved, DELTA.draw(shape))
    query, key = (interleaved(x[:, ::2]) for x in (query, key))
    ours, reference = (partial(DELTA.attend, x) for x in (linattn, linattn.reference))

    def of_last_key_head(x: Tensor) -> Tensor:
        return x[:, -(x.size(1) // key.size(1)) :]

    def problem(dtype: torch.dtype) -> Problem:
        inputs = [x.to(dtype) for x in (query, key, value)] + gates
        return Problem(ours, reference, inputs, given=of_last_key_head, like_output=2)

    problems = {"float32": problem(torch.float32), "bfloat16": problem(torch.bfloat16)}
    has_pairs = linattn.build_info()["cpu_isa"] == "avx512_bf16"
    for pass_name, target in ((FORWARD, 1.8), (BACKWARD, 1.5)):
        times = bench.time({name: x.contender(pass_name) for name, x in problems.items()}, 10)
        least = target if has_pairs and shape[3] >= 128 else 0.9
        yield {
            "B,H,T,D": label(shape),
            "pass": pass_name,
            **{name: milliseconds(seconds) for name, seconds in times.items()},
            "speed": Ratio(times["float32"] / times["bfloat16"], at_least=least),
        }


def shared_heads(bench: Bench, dim: int, features: str) -> Rows:
    length, bare = bench.size(4096, 32), features == "no φ, no z"
    inputs = [torch.randn(1, heads, length, dim) for heads in (32, 4, 4)]
    options: dict[str, Any] = {"feature_map": "identity", "normalize": False, "scale": 1.0}
    ours = partial(linattn.linear_attention, **(options if bare else {}))
    theirs = partial(two_products, bare=bare)
    problem = Problem(ours, theirs, inputs)
    mine, other = bench.time(
        {"linattn": problem.contender(FORWARD), "two products": problem.contender(FORWARD, theirs)}
    ).values()
    yield {
        "D": dim,
        "": features,
        "linattn": milliseconds(mine),
        "two products in PyTorch": milliseconds(other),
        "against them": Ratio(other / mine, at_least=1),
    }


TABLES = [
    Table(
        "kinds",
        "cpu",
        "Forward, against dense float32",
        against_dense,
        grid(SHAPES[:3]),
        transposed=True,
    ),
    Table("interleaved", "cpu", "Gated delta, ms", interleaved_heads, grid(SHAPES[:2])),
    Table(
        "bfloat16",
        "cpu",
        "Gated delta in bfloat16 against float32, on half as many key heads, ms",
        delta_in_bfloat16,
        grid([(1, 32, 512, 128), (2, 16, 512, 64)]),
    ),
    Table(
        "shared",
        "cpu",
        "Non-causal, 32 query heads on 4 key heads, 4,096 tokens, ms",
        shared_heads,
        grid([64, 128], ["elu, normalised", "no φ, no z"]),
    ),
]
