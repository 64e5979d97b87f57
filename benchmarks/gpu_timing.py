"""Measures one call on a GPU, or on the CPU in a rehearsal."""

import statistics
import time
import timeit

import torch
from timing import Call


def median_seconds(call: Call, device: str, *, as_graph: bool = False) -> float:
    """The median of 3 to 25 calls, as many as fit in 0.2 s. Each starts with a cold L2 cache.

    ``as_graph`` replays a CUDA graph, for calls that take less time than Python's launch does.
    """
    if device == "cpu":
        return statistics.median(timeit.repeat(call, number=1, repeat=3))
    if as_graph:
        call()  # loads the kernels, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        call = graph.replay

    flush = torch.empty(256 << 20, dtype=torch.uint8, device=device)
    began, warm_ups = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < 0.05:  # an idle card's clocks are low
        flush.zero_()
        call()
        torch.cuda.synchronize()
        warm_ups += 1

    count = min(max(int(0.2 * warm_ups / elapsed), 3), 25)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def copy_seconds(traffic: int, device: str, *, as_graph: bool = False) -> float:
    """The time of a plain copy that reads and writes ``traffic`` bytes in all."""
    source, target = (torch.ones(traffic // 8, device=device) for _ in range(2))
    return median_seconds(lambda: target.copy_(source), device, as_graph=as_graph)


def extra_bytes(call: Call) -> int:
    """The peak of a call's memory on the GPU, beyond what was there before and its results."""
    torch.cuda.reset_peak_memory_stats()
    results = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return extra
