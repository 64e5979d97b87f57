"""Runs a peer that is written in Triton with a process for each case, so that it can be stopped.

It compiles up to 300 configurations of its kernels for a case. So the processes tune side by side,
and wait. Then each is timed in turn, on a quiet machine.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from harness.card_rows import Outcome, fault_of, outcome_of
from harness.problem import Contender
from harness.timing import Card
from peers.triton_tuning import Tally, limit_tuning

Contenders = dict[tuple[str, str], Contender]  # by pass and name

BYTES_A_PROCESS = 8 << 30  # of the card's memory, while it tunes
SECONDS_TO_TIME = 20  # one case, after which its process counts as hung
STARTING = threading.Lock()  # Process.start polls the other children, which is not thread-safe


def serve(parent: Connection, build: Callable[[], Contenders], card: Card, deadline: float) -> None:
    """Tunes and checks, reports, waits for a turn, and sends the outcomes."""
    tally = limit_tuning(deadline)
    faults = {key: fault_of(peer) for key, peer in build().items()}
    card.free_bytes()  # the inputs are drawn again, so that a waiting process holds little memory
    parent.send(tally)
    parent.recv()
    parent.send({key: faults[key] or outcome_of(card, x, key[0]) for key, x in build().items()})


class Worker:
    """One case's process. ``build`` is pickled, and makes the contenders there."""

    def __init__(self, build: Callable[[], Contenders], card: Card) -> None:
        self.build, self.card = build, card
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
        arguments = (theirs, self.build, self.card, search_ends)
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        with STARTING:
            self.process.start()
        theirs.close()
        self.tally = self.receive(deadline, "tuning")

    def outcomes(self, deadline: float) -> dict[tuple[str, str], Outcome] | str:
        """Each contender's outcome, or the fault of the whole process."""
        if self.fault is None:
            with suppress(BrokenPipeError):  # receive says how the process ended
                self.pipe.send("your turn")
            found = self.receive(min(deadline, time.monotonic() + SECONDS_TO_TIME), "being timed")
            self.stop()
        return self.fault or found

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


def tune(workers: Sequence[Worker], card: Card, deadline: float) -> None:
    """Tunes the cases in their order, as many at once as there is room for."""
    room = len(os.sched_getaffinity(0))
    if (free := card.free_bytes()) is not None:
        room = max(min(room, free // BYTES_A_PROCESS), 1)
    multiprocessing.set_forkserver_preload(["torch"])
    with ThreadPoolExecutor(room) as pool:
        list(pool.map(lambda worker: worker.tune(deadline), workers))
