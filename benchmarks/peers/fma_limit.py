"""The processor's own limit: multiply-adds on registers, from fma_limit.cpp."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

FLOPS = 4e9  # long enough to hide the start of a thread


@functools.cache
def _compiled() -> Callable[[int, float], float]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/fma_limit.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        spend = ctypes.CDLL(library).spend
    spend.argtypes = [ctypes.c_int64, ctypes.c_float]
    return spend


def spend() -> tuple[()]:
    """Spends FLOPS on as many threads as torch has. It has no results."""
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_compiled(), [int(FLOPS / threads)] * threads, [0.5] * threads))
    return ()
