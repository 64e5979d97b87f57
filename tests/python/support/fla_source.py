"""flash-linear-attention's references, layers, signatures and calls, read without importing the
package, which transformers would then find."""

import __future__

import ast
import functools
import re
import runpy
import sys
import types
from collections import Counter
from pathlib import Path

import einops
import torch

FOLDER = Path(sys.prefix, "fla")
RECURRENCES = ("chunk_", "fused_chunk_", "fused_recurrent_", "fused_mul_recurrent_", "mesa_net_")
RECURRENCES += ("parallel_retention", "parallel_based", "parallel_rebased")  # the rest are softmax
DEFINING = ["ops/**/*.py", "modules/causal_conv1d/ops.py", "modules/norm/*.py"]
DEFINING += ["modules/activations/ops.py", "layers/utils.py"]


def package():
    assert (FOLDER / "fla").is_dir(), f"make test installs flash-linear-attention into {FOLDER}"
    return FOLDER / "fla"


@functools.cache
def plain(path, name):
    """A function from a file of fla/ops that needs only torch and einops."""
    return runpy.run_path(str(package() / "ops" / path))[name]


def parts(path, *names, **scope):
    """Some functions or classes of a file that cannot be run whole. They see torch and `scope`."""
    body = ast.parse((package() / path).read_text()).body
    code = ast.Module([x for x in body if getattr(x, "name", None) in names], [])
    scope |= {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
    scope |= {"rearrange": einops.rearrange, "repeat": einops.repeat}
    exec(compile(code, path, "exec", __future__.annotations.compiler_flag), scope)
    return types.SimpleNamespace(**{name: scope[name] for name in names})


@functools.cache
def with_imports_changed(path, fla="linattn.compat.fla"):
    """Run a file as a module. It imports from the module `fla` in place of the package, and from
    linattn.compat in place of mamba_ssm and causal_conv1d."""
    text = (package() / path).read_text()
    text = re.sub(
        r"from (mamba_ssm|causal_conv1d)\S* import", r"from linattn.compat.\1 import", text
    )
    text = re.sub(r"from fla\.\S+ import", f"from {fla} import", text)
    name = f"{Path(path).stem}_on_{fla.replace('.', '_')}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(package() / path)
    exec(compile(text, module.__file__, "exec"), vars(module))
    return module


@functools.cache
def layer_file(name):
    """The path of the file that defines a layer's class."""
    files = package().glob("layers/*.py")
    (file,) = (x for x in files if f"\nclass {name}(" in x.read_text())
    return f"layers/{file.name}"


def layer(name, fla="linattn.compat.fla"):
    """A layer's class, such as "GatedDeltaNet", from its file with only the imports changed."""
    return getattr(with_imports_changed(layer_file(name), fla), name)


@functools.cache
def definitions(*names):
    """The syntax tree of each function, and as "Class.method" of each class's methods."""
    found, start = {}, re.compile(rf"^(def|class) ({'|'.join(names)})\(", re.MULTILINE)
    for file in (x for pattern in DEFINING for x in package().glob(pattern)):
        text = "" if "backends" in file.parts or "ascend" in file.name else file.read_text()
        for node in ast.parse(text).body if start.search(text) else []:
            if isinstance(node, ast.FunctionDef) and node.name in names:
                found[node.name] = node
            elif isinstance(node, ast.ClassDef) and node.name in names:
                methods = [x for x in node.body if isinstance(x, ast.FunctionDef)]
                found |= {f"{node.name}.{x.name}": x for x in methods}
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
