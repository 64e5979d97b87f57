"""Times the CUDA kernels against their peers: bfloat16, causal."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import gpu_peers
import plain
import torch
from timing import (
    Call,
    Shape,
    against,
    label,
    milliseconds,
    print_table,
    relative_error,
    with_backward,
)
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import linattn

BOUND = 1e-2  # ours in bfloat16
PEER_BOUND = 0.2  # of the output alone: enough to tell that a peer computes the same function
FLA = ["fla chunk", "fla fused_chunk"]


def median_times(calls: dict[str, Call], device: str) -> dict[str, float]:
    """Seconds per call. Contenders take turns, and each call starts with a cold L2 cache."""
    flush = torch.empty(256 << 20 if device == "cuda" else 0, dtype=torch.uint8, device=device)

    def once(call: Call) -> float:
        flush.zero_()
        if device == "cpu":
            began = time.perf_counter()
            call()
            return time.perf_counter() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    rounds = [{name: once(call) for name, call in calls.items()} for _ in range(11)]
    return {name: statistics.median(times[name] for times in rounds[2:]) for name in calls}


def flash_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(query, key, value, is_causal=True)


def checked_calls(shape: Shape, device: str, bare: bool, backward: bool) -> dict[str, Call]:
    *inputs, upstream = gpu_peers.random_tokens(shape, device)
    options = {"feature_map": "identity", "normalize": False} if bare else {}

    def ours(library: object) -> Callable[..., Tensor]:
        return partial(vars(library)["linear_attention"], is_causal=True, **options)

    def as_call(attend: Callable[..., Tensor], *xs: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        return with_backward(attend, xs[:3], xs[3]) if backward else lambda: (attend(*xs[:3]),)

    attends = {"linattn": ours(linattn)}
    if device == "cuda":
        attends |= gpu_peers.flash_linear_attention(bare)
    if not bare:
        attends["PyTorch"] = partial(plain.all_chunks, chunk=128)
    last_head = [x[-1:, -1:].double() for x in (*inputs, upstream)]
    expected = as_call(ours(linattn.reference), *last_head)()
    calls: dict[str, Call] = {}
    for name, attend in attends.items():
        call = as_call(attend, *inputs, upstream)
        errors = [relative_error(x[-1:, -1:], y) for x, y in zip(call(), expected, strict=True)]
        if name == "linattn" and not all(error <= BOUND for error in errors):
            raise SystemExit(f"linattn is wrong at {label(shape)}: relative errors {errors}")
        if errors[0] <= PEER_BOUND:
            calls[name] = call
        else:
            print(f"({name} is not timed at {label(shape)}: its output is {errors[0]:.0%} off)")
    if not bare:
        calls["FlashAttention"] = as_call(flash_attention, *inputs, upstream)
    # Reading q, k and v and writing the output moves as much as copying two of them.
    source = upstream.new_empty(2 * upstream.numel())
    calls["copy"] = partial(torch.empty_like(source).copy_, source)
    return calls


def rows(
    shapes: list[Shape], device: str, bare: bool, backward: bool, names: list[str]
) -> Iterator[list[str]]:
    for shape in shapes:
        times = median_times(checked_calls(shape, device, bare, backward), device)
        mine = times["linattn"]
        row = [label(shape), *(milliseconds(times[n]) if n in times else "-" for n in names)]
        peers = [times[name] for name in FLA if name in times]
        row.append(
            against(min(peers) / mine, 1 if bare else 2 if backward else 3) if peers else "-"
        )
        if not bare:
            row.append(against(times["FlashAttention"] / mine, 1))
        if not backward:
            goal = 60 if shape == shapes[0] and not bare else 0
            row.append(against(100 * times["copy"] / mine, goal, unit="%"))
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu rehearses this script on a small shape",
    )
    device = parser.parse_args().device
    torch.manual_seed(0)
    shapes = gpu_peers.SHAPES if device == "cuda" else [(1, 2, 256, 64)]
    card = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU"
    print(f"{card}, torch {torch.__version__}")
    for bare in (False, True):
        names = ["linattn", *FLA, *([] if bare else ["PyTorch", "FlashAttention"])]
        for backward in (False, True):
            title = "Forward and backward" if backward else "Forward"
            header = ["B,H,T,D", *names, "against fla"]
            header += [] if bare else ["against FlashAttention"]
            header += [] if backward else ["of copy bandwidth"]
            what = "bare" if bare else "with elu + 1 and the normaliser"
            print_table(f"{title}, {what}, ms", header, rows(shapes, device, bare, backward, names))


if __name__ == "__main__":
    main()
