"""The Python package's design: its layers, and the one file that knows torch's private names."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PYTHON = Path(__file__).resolve().parents[3] / "python"
# From the bottom up. A part imports only those of earlier rows.
LAYERS = [
    {"_core", "_pickles"},
    {"_ops"},
    {"feature_maps", "models", "reference"},
    {"nn", "compat", "onnx", "parity"},
    {"distributed"},
    {"integrations"},
    {""},
    {"check"},
]
OURS_OR_PYTHONS = {"_fields", "_make", "_replace", "_asdict", "_set_options", "_before_cast"}
# The layers' own methods, from which `distributed` builds their forward on a slice.
OURS_OR_PYTHONS |= {"_project", "_merge", "_with_options", "_convolution", "_recur_in_range"}
OURS_OR_PYTHONS |= {"_split", "_rule_options", "_scan_options", "_normalize", "_project_back"}
OURS_OR_PYTHONS |= {"_operands", "_gate"}
OF_TRANSFORMERS = {"_attn_implementation", "_kernel_funcs", "_old_forward"}
OF_TRANSFORMERS |= {"_supported_generation_modes", "_prepare_cache_for_generation"}


def module_name(file):
    return ".".join(file.relative_to(PYTHON).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(file): file for file in PYTHON.glob("linattn/**/*.py")}


def imports(module):
    """The modules of linattn that this one imports anywhere, inside functions too."""
    package = list(FILES[module].relative_to(PYTHON).parts[:-1])
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {x.name for x in node.names}
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            source = ".".join([*start, *filter(None, [node.module])])
            named = [f"{source}.{x.name}" for x in node.names]
            found |= {x if x in FILES else source for x in named}
    return found & FILES.keys()


def part(module):
    return f"{module}.".split(".")[1]


def test_imports_point_down():
    level = {name: row for row, names in enumerate(LAYERS) for name in names}
    edges = {(part(module), part(x)) for module in FILES for x in imports(module)}
    assert ("nn", "models") in edges
    assert [(a, b) for a, b in edges if a != b and level[b] >= level[a]] == []


def test_accelerate_and_linearize_share_only_the_reading_of_a_call():
    def folder(module):
        return f"{module}...".split(".")[3]

    edges = {(folder(module), folder(x)) for module in FILES for x in imports(module)}
    own = {"_calls", "_accelerate", "_linearize"}
    between = {(a, b) for a, b in edges if a != b and {a, b} <= own}
    assert between == {("_accelerate", "_calls"), ("_linearize", "_calls")}


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter({module: imports(module) for module in FILES})
    assert len(list(order.static_order())) == len(FILES)


def private_names(source):
    """Those that the source takes from torch, or from any object but its own."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner not in ("self", "super()", "ops", "torch.ops.linattn"):
                found.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for path in (f"{getattr(node, 'module', '')}.{x.name}".strip(".") for x in node.names):
                found |= set(path.split(".")) if path.startswith("torch") else set()
    private = {x for x in found if x.startswith("_") and not x.startswith(("__", "_linattn_"))}
    return private - OURS_OR_PYTHONS - OF_TRANSFORMERS


def test_one_file_has_torchs_private_names():
    users = [module for module, file in FILES.items() if private_names(file.read_text())]
    assert users == ["linattn._core.torch_private"]


@pytest.mark.parametrize(
    "source", ["torch._C.f()", "from torch.utils import _pytree", "import torch._dynamo", "x._base"]
)
def test_a_private_name_is_noticed(source):
    assert private_names(source)


WITHOUT_PRIVATE_NAMES = """
import pytest, torch

def unknown_key(op, key):
    raise RuntimeError(f"could not parse dispatch key: {key}")

functorch, library = torch._C._functorch, torch.library
del functorch.get_interpreter_stack, functorch.get_unwrapped
del torch.utils._pytree._register_namedtuple, torch._subclasses.functional_tensor
library.get_kernel = unknown_key
import linattn

layer, x = linattn.nn.GatedDeltaNet(8, 2), torch.ones(1, 3, 8)
out, state = layer.step(x)
out.sum().backward()
with torch.no_grad():
    layer.step_(x[:, :1], state)
with pytest.raises(RuntimeError):
    torch.func.grad(lambda x: layer(x).sum())(x)
"""


def test_a_change_in_torchs_private_names_breaks_only_their_features():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True)
