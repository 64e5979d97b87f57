"""Other packages' names, argument orders, keywords and defaults, on linattn's kernels.

None of these modules needs the package that it is named after. Each is imported on first use.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from linattn.compat import causal_conv1d, fla, mamba_ssm

__all__ = ["causal_conv1d", "fla", "mamba_ssm"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
