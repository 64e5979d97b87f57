"""What depends on the build and the process, tested in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import linattn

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


@pytest.mark.parametrize("isa", NARROWER_ISAS)
def test_the_contract_holds_on_every_instruction_set(isa):
    files = [str(Path(__file__).with_name(f"test_{x}.py")) for x in ("accuracy", "cases", "gates")]
    files += ["-k", "not (test_gates and long)"]  # whose reference takes most of a minute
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


@pytest.mark.skipif(INFO["cuda"], reason="this build has the CUDA kernels")
def test_cuda_tensors_on_a_cpu_build_are_refused_with_the_remedy():
    x = torch.zeros(1, 1, 1, 1)
    cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match=r"(?s)no CUDA kernels, because .*LINATTN_CUDA=ON pip"):
        torch.ops.linattn.linear_attention.default.redispatch(cuda, x, x, x)
