"""C++ programs, built as a user would against the CMake package inside the Python one: those of
examples/libtorch, and the blocks of the README and the manual."""

import re
import subprocess
import sys

import pytest
import torch
from pages import PAGES, ROOT, blocks

import linattn

EXAMPLE = ROOT / "examples" / "libtorch"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(source, target, folder):
    prefix = f"-DCMAKE_PREFIX_PATH={linattn.cmake_prefix_path}"
    run("cmake", "-S", source, "-B", folder, prefix, "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed")
    run("cmake", "--build", folder, "--target", target)
    assert not re.search("libpython|libtorch_python", run("ldd", folder / target))
    return folder / target


@pytest.mark.extended
def test_training_and_decoding_without_python(tmp_path):
    program = build(EXAMPLE, "train_and_decode", tmp_path)
    assert "decoded and parallel outputs differ by" in run(program)


@pytest.mark.extended
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_program_without_our_headers_finds_the_operators(tmp_path):
    assert "#include <linattn" not in (EXAMPLE / "run_saved.cpp").read_text()
    run(sys.executable, EXAMPLE / "save_model.py", tmp_path / "model.pt")
    program = build(EXAMPLE, "run_saved", tmp_path)
    assert run(program, tmp_path / "model.pt") == "the same output as in Python\n"


@pytest.mark.extended
def test_a_saved_language_model_generates_pythons_text(tmp_path):
    prompt, text, model = "A café ", tmp_path / "text.txt", tmp_path / "model.pt2"
    # Words in a random order, so that the sample depends on the seed and on the states.
    words = ["state ", "stays ", "token ", "tokens ", prompt]
    text.write_text("".join(words[i] for i in torch.randint(len(words), (1000,))), "utf-8")
    train = [sys.executable, ROOT / "examples" / "train_lm.py", text, "--layer", "gated_deltanet"]
    printed = run(*train, "--steps", "30", "--device", "cpu", "--prompt", prompt, "--save", model)
    generated = run(build(EXAMPLE, "generate", tmp_path), model, prompt)
    assert len(generated) > 350
    assert set(words) <= set(re.findall("|".join(words), generated))
    assert f"\n\n{generated}\nHeld-out" in printed


@pytest.mark.extended
@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "cpp")], ids=lambda x: x.name)
def test_the_docs_programs_run(page, tmp_path):
    (linking,) = blocks(ROOT / "docs" / "cpp.md", "cmake")
    head = "cmake_minimum_required(VERSION 3.21)\nproject(app LANGUAGES CXX)\n"
    (tmp_path / "CMakeLists.txt").write_text(head + linking)
    for i, program in enumerate(blocks(page, "cpp")):
        (tmp_path / "main.cpp").write_text(program)
        run(build(tmp_path, "app", tmp_path / str(i)))


def test_the_header_has_every_public_operator():
    """tests/cpp/api_test.cpp includes <linattn/linattn.h>, and no other header of ours."""
    source = (ROOT / "tests" / "cpp" / "api_test.cpp").read_text()
    assert re.findall(r"#include .(linattn/.*).", source) == ["linattn/linattn.h"]
    names = [x.partition("::") for x in torch._C._dispatch_get_all_op_names()]
    public = {name for space, _, name in names if space == "linattn" and name[0] != "_"}
    assert "decode_step" in public
    named = ("retention", "gla", "gated_delta_rule", "kda")  # which gated_attention runs
    public = {x.replace("gated_attention", name) for x in public for name in named}
    assert public <= set(re.findall(r"(\w+)\(", source))
