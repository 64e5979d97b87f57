"""Makes Triton's autotuner keep to a time limit, and share a card with other processes."""

import fcntl
import os
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

THREADS = 4  # configurations that compile at once
SHARE = 0.25  # of the time left, for one kernel; a forward and backward pass have up to 14


@dataclass
class Tally:
    """Configurations, over all kernels tuned so far."""

    tried: int = 0
    offered: int = 0


def limit_tuning(deadline: float) -> Tally:
    """From now on, each kernel tries its configurations in random order until its time is up.

    ``deadline`` is on time.monotonic's clock. Processes compile side by side
    but take turns to measure, since a card that is shared would pick winners by chance.
    """
    import triton
    from triton.runtime.autotuner import Autotuner
    from triton.testing import do_bench

    tally = Tally()
    offered_configs = Autotuner.prune_configs
    compilers = ThreadPoolExecutor(THREADS, initializer=os.nice, initargs=(10,))

    def compiled_configs(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
        offered = offered_configs(tuner, keywords)
        waiting = random.Random(0).sample(offered, len(offered))
        until = time.monotonic() + SHARE * (deadline - time.monotonic())
        compiled: list[Any] = []
        while waiting and (not compiled or time.monotonic() < until):
            batch, waiting = waiting[:THREADS], waiting[THREADS:]
            # The autotuner meets any error again when it runs the configuration, and judges it.
            with triton.AsyncCompileMode(compilers, ignore_errors=True):
                for config in batch:
                    options = keywords | config.all_kwargs() | {"warmup": True}
                    tuner.fn.run(*tuner.nargs.values(), **options)
            compiled += batch
        tally.tried += len(compiled)
        tally.offered += len(offered)
        return compiled

    def measure_alone(launch: Callable[[], object], quantiles: Sequence[float]) -> Any:
        launch()  # loads the kernel
        with open(__file__) as file:  # any file that all the processes know serves as their lock
            fcntl.flock(file, fcntl.LOCK_EX)
            return do_bench(launch, warmup=1, rep=10, quantiles=quantiles)

    Autotuner.prune_configs = compiled_configs
    Autotuner.do_bench = staticmethod(measure_alone)
    return tally
