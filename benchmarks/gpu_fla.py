"""Runs flash-linear-attention with a process for each case, so that it can be stopped.

It compiles up to 300 configurations of its kernels for a case. So the processes tune side by side,
and wait. Then each is timed in turn, on a quiet machine.
"""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from multiprocessing.connection import Connection
from typing import Any

import gpu_peers
import torch
from gpu_cases import Case
from gpu_peers import Outcomes
from gpu_tuning import Tally, limit_tuning
from torch import Tensor

BYTES_A_PROCESS = 8 << 30  # of the card's memory, while it tunes
SECONDS_TO_TIME = 20  # one case, after which its process counts as hung
STARTING = threading.Lock()  # Process.start polls the other children, which is not thread-safe


def serve(
    parent: Connection, case: Case, expected: list[Any], device: str, deadline: float
) -> None:
    """Tune and check, report, wait for a turn, and send the outcomes."""
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or a case would take the winners of another shape
    tally = limit_tuning(deadline)
    peers = gpu_peers.in_fla(case)
    faulty = gpu_peers.faults(case, peers, torch.tensor(expected), device)
    torch.cuda.empty_cache()
    parent.send(tally)
    parent.recv()
    parent.send(gpu_peers.outcomes(case, peers, faulty, device))


class Worker:
    """One case's process."""

    def __init__(self, case: Case, expected: Tensor, device: str) -> None:
        self.case, self.expected, self.device = case, expected, device
        self.tally: Tally | None = None
        self.fault: str | None = None

    def tune(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            self.fault = "ran late: the time for tuning was up before its turn"
            return
        # The search ends early enough for the last kernels to compile their first configurations.
        search_ends = deadline - 0.3 * (deadline - time.monotonic())
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        arguments = (theirs, self.case, self.expected.tolist(), self.device, search_ends)
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        with STARTING:
            self.process.start()
        theirs.close()
        self.tally = self.receive(deadline, "tuning")

    def outcomes(self, deadline: float) -> Outcomes:
        if self.fault is None:
            with suppress(BrokenPipeError):  # receive says how the process ended
                self.pipe.send("your turn")
            found = self.receive(min(deadline, time.monotonic() + SECONDS_TO_TIME), "being timed")
            self.stop()
        if self.fault is None:
            return found
        return dict.fromkeys(product(self.case.passes, gpu_peers.in_fla(self.case)), self.fault)

    def receive(self, deadline: float, activity: str) -> Any:
        """The process's next message. Without one in time, it is stopped and has a fault."""
        try:
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                return self.pipe.recv()
            self.fault = f"ran late, and was killed while {activity}"
        except (EOFError, ConnectionResetError):
            self.process.join(5)
            code = self.process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            self.fault = f"died while {activity}: {cause}"
        self.stop()
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def tuned_workers(expected: dict[Case, Tensor], device: str, seconds: float) -> list[Worker]:
    """Tune the cases within ``seconds``, as many at once as there is room for."""
    deadline = time.monotonic() + seconds
    room = len(os.sched_getaffinity(0))
    if device == "cuda":
        torch.cuda.empty_cache()
        room = max(min(room, torch.cuda.mem_get_info()[0] // BYTES_A_PROCESS), 1)
    multiprocessing.set_forkserver_preload(["torch"])
    workers = [Worker(case, output, device) for case, output in expected.items()]
    steps_first = sorted(workers, key=lambda worker: not worker.case.is_step)
    with ThreadPoolExecutor(room) as pool:
        list(pool.map(lambda worker: worker.tune(deadline), steps_first))
    return workers
