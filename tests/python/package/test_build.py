"""What depends on the build and the process, tested in processes of their own."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from setuptools import find_packages

import linattn

ROOT = Path(__file__).parents[3]
INFO = linattn.build_info()
NARROWER_ISAS = [isa for isa in INFO["supported_cpu_isas"] if isa != INFO["cpu_isa"]]


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_build_info():
    assert torch.__version__.split(".")[:2] == INFO["torch_version"].split(".")[:2]
    assert isinstance(INFO["cuda"], bool)
    if "LINATTN_CPU_ISA" not in os.environ:
        assert INFO["cpu_isa"] == INFO["supported_cpu_isas"][-1]
    capability = torch.backends.cpu.get_cpu_capability().lower()
    assert capability in INFO["supported_cpu_isas"] or not capability.startswith("avx")


@pytest.mark.extended
@pytest.mark.parametrize("isa", NARROWER_ISAS)
def test_the_contract_holds_on_every_instruction_set(isa):
    chosen = "attention and not (properties or million or rule_split or window)"
    files = [str(ROOT / "tests/python/kernels"), "-k", chosen]
    run = python(
        "-c",
        f"import linattn, pytest; assert linattn.build_info()['cpu_isa'] == {isa!r};"
        f"raise SystemExit(pytest.main(['-qx', '--device=cpu', *{files!r}]))",
        LINATTN_CPU_ISA=isa,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_an_unknown_instruction_set_is_refused():
    run = python("-c", "import linattn", LINATTN_CPU_ISA="sse9")
    assert "LINATTN_CPU_ISA must be portable, avx2" in run.stderr
    assert "got 'sse9'" in run.stderr


def test_another_torch_version_is_refused_with_the_remedy():
    run = python("-c", "import torch; torch.__version__ = '2.99.0'; import linattn")
    assert "ImportError: linattn was built for torch" in run.stderr
    assert "but torch 2.99.0 is installed" in run.stderr
    assert "pip install --no-build-isolation" in run.stderr


def test_the_import_needs_nothing_that_torch_may_remove():
    run = python(
        "-c",
        "import torch; del torch.jit.export, torch.utils._pytree._register_namedtuple;"
        "import linattn; layer = linattn.nn.LinearAttention(8, 2, is_causal=True);"
        "print(list(layer.step(torch.ones(1, 3, 8))[0].shape))",
    )
    assert run.stdout == "[1, 3, 8]\n", run.stderr


def test_the_import_needs_no_optional_package():
    optional = ["einops", "fla", "matplotlib", "onnx", "onnx_ir", "onnxruntime", "onnxscript"]
    optional += ["transformers", "triton"]
    run = python(
        "-c",
        "import sys, torch; before = set(sys.modules); import linattn; linattn.onnx.translations;"
        "assert 'linattn.compat.fla' not in sys.modules and 'fla' in dir(linattn.compat);"
        "linattn.compat.fla, linattn.compat.mamba_ssm, linattn.compat.causal_conv1d;"
        f"print((set(sys.modules) - before) & set({optional}))",
    )
    assert run.stdout == "set()\n", run.stderr


def test_pip_cmake_and_the_module_give_one_version():
    assert metadata.version("linattn") == linattn.__version__
    file = Path(linattn.cmake_prefix_path, "lib/cmake/linattn/linattnConfigVersion.cmake")
    assert f'set(PACKAGE_VERSION "{linattn.__version__}")' in file.read_text()


def test_every_subpackage_is_shipped():
    """setuptools leaves out a folder without an __init__.py, which works in a checkout."""
    source = ROOT / "python"
    folders = {".".join(x.parent.relative_to(source).parts) for x in source.rglob("*.py")}
    assert "linattn.onnx" in folders
    assert folders == set(find_packages(source))


@pytest.mark.skipif(INFO["cuda"], reason="this build has the CUDA kernels")
def test_cuda_tensors_on_a_cpu_build_are_refused_with_the_remedy():
    x = torch.zeros(1, 1, 1, 1)
    cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match=r"(?s)no CUDA kernels, because .*LINATTN_CUDA=ON pip"):
        torch.ops.linattn.linear_attention.default.redispatch(cuda, x, x, x)


# What `nvcc --list-gpu-arch` prints, in its order.
NVCC_KNOWS = {
    "12.4": [50, 70, 75, 80, 86, 87, 89, 90],
    "12.8": [50, 70, 75, 80, 86, 87, 89, 90, 100, 101, 120],
    "13.0": [75, 80, 86, 87, 88, 89, 90, 100, 110, 103, 120, 121],
}


@pytest.fixture
def cmake(tmp_path):
    """Run lines of CMake on a machine that has only these cards and this nvcc."""

    def program(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(*lines, cards=(), nvcc="13.0", **environment):
        program("nvidia-smi", f"printf '%s\\n' {' '.join(cards)}" if cards else "echo none; exit 9")
        known = " ".join(f"compute_{x}" for x in NVCC_KNOWS[nvcc])
        program("nvcc", f'[ "$1" = --version ] && echo release {nvcc} || echo {known}')
        script = tmp_path / "script.cmake"
        script.write_text("\n".join(["cmake_minimum_required(VERSION 3.26)", *lines]))
        return subprocess.run(
            [shutil.which("cmake"), "-P", script],
            env={"PATH": str(tmp_path), **environment},
            cwd=ROOT,
            capture_output=True,
            text=True,
        )

    return run


PRINT_TARGETS = [
    "include(cmake/CudaArchitectures.cmake)",
    "linattn_cuda_architectures(targets nvcc)",
    'message("${targets}")',
]


@pytest.mark.parametrize(
    ("nvcc", "cards", "wanted", "targets"),
    [
        ("13.0", [], "", "80-real;90;100-real;120"),
        ("12.8", [], "", "80-real;90;100-real;120"),
        ("12.4", [], "", "80-real;90"),
        ("13.0", ["9.0", "7.5", "8.6", "9.0"], "", "86-real;90"),
        ("13.0", ["7.5"], "", ""),
        ("12.4", ["12.0"], "", "90"),
        ("12.8", ["11.0", "12.0"], "", "101;120"),
        ("13.0", ["9.0"], "12.0;8.0", "80-real;120"),
        ("13.0", [], "8.6+PTX 9.0a", "86;90"),
        ("13.0", [], "Ampere;Blackwell", "80-real;86-real;100-real;120"),
    ],
)
def test_the_cuda_targets(cmake, nvcc, cards, wanted, targets):
    run = cmake(*PRINT_TARGETS, cards=cards, nvcc=nvcc, TORCH_CUDA_ARCH_LIST=wanted)
    assert (run.returncode, run.stderr) == (0, f"{targets}\n")


def test_a_malformed_cuda_target_is_refused(cmake):
    run = cmake(*PRINT_TARGETS, TORCH_CUDA_ARCH_LIST="sm_90")
    assert run.returncode != 0
    assert "must hold entries like 8.6 or 9.0+PTX, got sm_90" in " ".join(run.stderr.split())


@pytest.mark.parametrize(
    ("choice", "cards", "reason"),
    [
        ("OFF", ["9.0"], "LINATTN_CUDA is OFF"),
        ("IF_GPU", [], "nvidia-smi found no GPU and LINATTN_CUDA is not ON"),
        ("IF_GPU", ["9.0"], "this PyTorch has no CUDA support"),
        ("AUTO", [], "this PyTorch has no CUDA support"),
    ],
)
def test_one_line_says_why_cuda_is_not_built(cmake, choice, cards, reason):
    run = cmake(f"set(LINATTN_CUDA {choice})", "include(cmake/CudaKernels.cmake)", cards=cards)
    assert (run.returncode, run.stderr) == (
        0,
        f"linattn: building without CUDA, because {reason}\n",
    )


def test_cuda_that_is_required_and_cannot_be_built_is_an_error(cmake):
    run = cmake("set(LINATTN_CUDA ON)", "include(cmake/CudaKernels.cmake)")
    assert run.returncode != 0
    assert "cannot build its CUDA kernels: this PyTorch has no CUDA" in run.stderr
