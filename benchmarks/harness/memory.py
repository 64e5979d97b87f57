"""Measures a call's memory on the CPU, and sets up the allocator. It needs Linux and glibc."""

import ctypes
import re
from pathlib import Path

from harness.problem import Problem, as_list, total_bytes

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h


def extra_memory(problem: Problem, pass_name: str) -> float:
    """The peak of resident memory in a call, beyond its results, as a multiple of its inputs.

    It needs a fresh process, whose heap holds no pages to reuse.
    """

    def status(field: str) -> int:
        text = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", text)[0])

    call = problem.call(pass_name)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)  # so that freed blocks leave the process
    call()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    results = total_bytes(as_list(call()))
    return (status("VmHWM") - before - results) / total_bytes(problem.inputs)


def keep_freed_memory() -> None:
    """From now on, this process reuses its pages instead of faulting new ones in."""
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
