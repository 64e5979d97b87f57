"""Imports a module of linattn as soon as the process imports a certain part of torch.

DTensors and the FLOP counter must know the operators, but each takes as long to import as all of
linattn or longer, and some builds of torch have no DTensors.
"""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(theirs: str, ours: str) -> None:
    """Import ``ours`` once ``theirs`` has been imported, which may already be so."""
    if sys.modules.get(theirs) is not None:
        _import_or_warn(ours)
    else:
        sys.meta_path.insert(0, _Finder(theirs, ours))


def _import_or_warn(name: str) -> None:
    """A change in torch must break one feature, and not the import that happens to come here."""
    try:
        import_module(name)
    except Exception as error:
        warnings.warn(f"linattn: {name} does not work with this torch: {error!r}", stacklevel=2)


class _Finder:
    """Lets the other finders find one module, and wraps its loader."""

    def __init__(self, theirs: str, ours: str) -> None:
        self.theirs, self.ours = theirs, ours

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.theirs:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                loader: Any = _Loader(spec, self.ours)
                spec.loader = loader
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until it runs the module, and then imports ``ours``."""

    def __init__(self, spec: ModuleSpec, ours: str) -> None:
        self.loader: Any = spec.loader
        self.spec, self.ours = spec, ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.spec.loader = self.loader
        self.loader.exec_module(module)
        _import_or_warn(self.ours)
