"""examples/libtorch, built as a user would against the CMake package inside the Python one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import linattn

EXAMPLE = Path(__file__).parents[2] / "examples" / "libtorch"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libtorch")
    run(
        "cmake", "-S", EXAMPLE, "-B", folder, f"-DCMAKE_PREFIX_PATH={linattn.cmake_prefix_path}",
        "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed",
    )  # fmt: skip
    run("cmake", "--build", folder, "--parallel", "2")
    return folder


def test_training_and_decoding_without_python(built):
    assert "decoded and parallel outputs differ by" in run(built / "train_and_decode")
    assert "libpython" not in (libraries := run("ldd", built / "train_and_decode"))
    assert "libtorch_python" not in libraries


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_program_without_our_headers_finds_the_operators(built):
    assert "#include <linattn" not in (EXAMPLE / "run_saved.cpp").read_text()
    run(sys.executable, EXAMPLE / "save_model.py", built / "model.pt")
    assert run(built / "run_saved", built / "model.pt") == "the same output as in Python\n"
