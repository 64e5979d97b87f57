"""How a call is timed: by its best turn on the CPU, and by its median on a GPU."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from harness.problem import Call

Turn = Callable[[], float]  # runs a contender for a while, and returns its best seconds


def take_turn(call: Call, seconds: float) -> float:
    """The best time of as many calls as start within ``seconds``, and of at least one."""
    time.sleep(seconds / 4)  # for the last contender's threads to stop spinning
    best, turn_ends = math.inf, time.perf_counter() + seconds
    while (start := time.perf_counter()) < turn_ends or best == math.inf:
        call()
        best = min(best, time.perf_counter() - start)
    return best


def best_times(turns: Mapping[str, Turn], rounds: int) -> dict[str, float]:
    """The contenders take turns, so that noise falls on all."""
    best = dict.fromkeys(turns, math.inf)
    for _ in range(rounds):
        for name, turn in turns.items():
            if not 5 < best[name] < math.inf:  # one call that long averages out the noise
                best[name] = min(best[name], turn())
    return best


class Card:
    """Measures calls on the GPU. A rehearsal replaces only the methods that name torch.cuda."""

    device = "cuda"
    flush_bytes = 256 << 20  # more than any L2 cache holds
    warm_up_seconds = 0.05  # an idle card's clocks are low

    def median_seconds(self, call: Call, *, as_graph: bool) -> float:
        """The median of 3 to 25 calls, as many as fit in 0.2 s. Each starts with a cold L2 cache.

        ``as_graph`` replays a CUDA graph, for calls that take less time than Python's launch does.
        """
        launch = self.captured(call) if as_graph else call
        flush = torch.empty(self.flush_bytes, dtype=torch.uint8, device=self.device)
        began, warm_ups = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < self.warm_up_seconds or not warm_ups:
            flush.zero_()
            launch()
            self.synchronize()
            warm_ups += 1

        count = min(max(int(0.2 * warm_ups / elapsed), 3), 25)
        events = [(self.event(), self.event()) for _ in range(count)]
        for start, end in events:
            flush.zero_()
            start.record()
            launch()
            end.record()
        self.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3

    def copy_seconds(self, traffic: int, *, as_graph: bool) -> float:
        """The time of a plain copy that reads and writes ``traffic`` bytes in all."""
        source, target = (torch.ones(traffic // 8, device=self.device) for _ in range(2))
        return self.median_seconds(lambda: target.copy_(source), as_graph=as_graph)

    def name(self) -> str:
        return torch.cuda.get_device_name()

    def event(self) -> Any:
        return torch.cuda.Event(enable_timing=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def captured(self, call: Call) -> Callable[[], object]:
        call()  # loads the kernels, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph.replay

    def extra_bytes(self, call: Call) -> int | None:
        """The peak of a call's memory, beyond what was there before and its results."""
        torch.cuda.reset_peak_memory_stats()
        results = call()
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del results
        return extra

    def free_bytes(self) -> int | None:
        """Gives torch's cached memory back, and returns what other processes can then take."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]


class HostEvent:
    """A CUDA event's interface on the host's clock."""

    def record(self) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1e3 * (end.seconds - self.seconds)


class RehearsedCard(Card):
    """The CPU in a card's place. It measures no memory."""

    device = "cpu"
    flush_bytes = 1 << 10
    warm_up_seconds = 0.0

    def name(self) -> str:
        return "A rehearsal on the CPU"

    def event(self) -> HostEvent:
        return HostEvent()

    def synchronize(self) -> None:
        torch.cpu.synchronize()

    def captured(self, call: Call) -> Callable[[], object]:
        return call

    def extra_bytes(self, call: Call) -> None:
        return None

    def free_bytes(self) -> None:
        return None
