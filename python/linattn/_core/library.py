"""Loads the compiled library, once it is known to fit the installed torch."""

from importlib import import_module
from pathlib import Path
from typing import Any

import torch

#: For CMAKE_PREFIX_PATH, where ``find_package(linattn)`` finds the C++ library.
cmake_prefix_path = str(Path(__file__).resolve().parents[1])

_REBUILD = (
    "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps <linattn's source>"
)


def _check_torch_version() -> None:
    record = Path(cmake_prefix_path, "lib", "torch_version.txt")
    if not record.exists():
        raise ImportError(f"linattn at {record.parents[1]} has not been built. Run: {_REBUILD}")
    built_for = record.read_text().strip()
    if not torch.__version__.startswith(built_for + "."):
        raise ImportError(
            f"linattn was built for torch {built_for}, but torch {torch.__version__} is installed. "
            f"Rebuild it:\n    {_REBUILD}\n"
            f"or go back to that torch:\n    pip install 'torch=={built_for}.*'"
        )


_check_torch_version()
_C = import_module("linattn._C")
_C.build_info()  # reports a bad LINATTN_CPU_ISA now rather than in the first call


def build_info() -> dict[str, Any]:
    """Describe this build and what it runs on.

    ``torch_version`` is the torch that it was compiled against, ``cuda`` says whether it has the
    CUDA kernels, and ``cpu_isa`` is the instruction set in use, one of ``supported_cpu_isas``.
    """
    return _C.build_info()


def set_batch_invariant(enabled: bool) -> bool:
    """Set this thread's mode in the operators, and return what it was."""
    before = _C.is_batch_invariant()
    _C.set_batch_invariant(enabled)
    return before
