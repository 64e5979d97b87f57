"""Finds the tables, and chooses those of a device, of some operators and with some cases."""

import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import replace

import operators
from harness.tables import Table, label


def all_tables(device: str) -> dict[str, Table]:
    """The tables by their paths, such as ``attention/drift``, with the most important first."""
    found = [x.name for x in pkgutil.iter_modules(operators.__path__) if x.name[0] != "_"]
    modules = {name: f"operators.{name}" for name in (*operators.MOST_IMPORTANT, *found)}
    return {
        f"{name}/{table.name}": table
        for name, module in (modules | {"models": "models.accelerated"}).items()
        for table in importlib.import_module(module).TABLES
        if table.device == device
    }


def choose(device: str, only: Sequence[str], words: Sequence[str]) -> dict[str, Table]:
    """The tables that ``only`` names, with the cases whose names contain one of ``words``.

    An empty sequence chooses everything. A name or a word that matches nothing is an error.
    """
    tables = all_tables(device)
    names = {path: {path, path.partition("/")[0]} for path in tables}
    if unknown := set(only).difference(*names.values()):
        raise LookupError(f"no operator or table for {device} is called {min(unknown)!r}")
    tables = {path: x for path, x in tables.items() if not only or names[path] & set(only)}
    for word in words:
        if not any(word in label(*case) for table in tables.values() for case in table.cases):
            raise LookupError(f"no case has {word!r} in its name")
    chosen = {}
    for path, table in tables.items():
        if cases := [x for x in table.cases if not words or any(w in label(*x) for w in words)]:
            chosen[path] = replace(table, cases=cases)
    return chosen
