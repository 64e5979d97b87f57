"""flash-linear-attention's references, signatures and calls, read without importing the package,
which transformers would then find."""

import ast
import functools
import re
import runpy
import sys
from collections import Counter
from pathlib import Path

FOLDER = Path(sys.prefix, "fla")
RECURRENCES = ("chunk_", "fused_chunk_", "fused_recurrent_", "fused_mul_recurrent_", "mesa_net_")
RECURRENCES += ("parallel_retention", "parallel_based", "parallel_rebased")  # the rest are softmax


def package():
    assert (FOLDER / "fla").is_dir(), f"make test installs flash-linear-attention into {FOLDER}"
    return FOLDER / "fla"


@functools.cache
def plain(path, name):
    """A function from a file of fla/ops that needs only torch and einops."""
    return runpy.run_path(str(package() / "ops" / path))[name]


@functools.cache
def definitions(*names):
    """The syntax tree of each function."""
    found = {}
    files = [*package().glob("ops/**/*.py"), package() / "modules/causal_conv1d/ops.py"]
    for file in files:
        text = "" if "backends" in file.parts else file.read_text()
        if not any(f"\ndef {name}(" in text for name in names):
            continue
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and node.name in names:
                found[node.name] = node
    return found


def signatures(names):
    """For each function, its parameters' names in order, each with its default or `...`."""
    found = {}
    for name, node in definitions(*names).items():
        given = [ast.unparse(x) for x in node.args.defaults]
        defaults = [...] * (len(node.args.args) - len(given)) + given
        found[name] = [(x.arg, y) for x, y in zip(node.args.args, defaults, strict=True)]
    return found


def keywords(names):
    """For each function, its keyword-only parameters and the names that it reads from **kwargs."""
    read = re.compile(r"kwargs(?:\.get\(|\.pop\(|\[)'(\w+)'")
    return {
        name: {*read.findall(ast.unparse(node)), *(x.arg for x in node.args.kwonlyargs)}
        for name, node in definitions(*names).items()
    }


@functools.cache
def layer_calls():
    """How often each file of fla/layers names each recurrence of fla/ops, apart from its import."""
    calls = Counter()
    for file in package().glob("layers/*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        imports = [x for x in nodes if isinstance(x, ast.ImportFrom)]
        imports = [x for x in imports if re.match(r"fla\.ops\.(?!utils)", x.module)]
        names = {y.name for x in imports for y in x.names if y.name.startswith(RECURRENCES)}
        calls.update((file.stem, x.id) for x in nodes if isinstance(x, ast.Name) and x.id in names)
    return calls
