"""Measures a call's memory on the CPU."""

import ctypes
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor


def extra_resident_bytes(call: Callable[[], Sequence[Tensor]]) -> int:
    """The peak of resident memory in a call, beyond its results. It needs Linux, glibc and a fresh
    process, whose heap holds no pages to reuse."""

    def status(field: str) -> int:
        text = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", text)[0])

    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 16 << 10)  # so that freed blocks leave the process
    call()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    results = sum(x.nbytes for x in call())
    return status("VmHWM") - before - results
