"""python -m linattn.check passes, and fails on each kind of fault."""

import math
import os
import re
import subprocess
import sys

import pytest
import torch
from descriptions.arguments import without

import linattn
from linattn import models
from linattn.check import _operators as operators
from linattn.check.__main__ import main
from linattn.check._cases import CASES
from linattn.check._measure import Case

SMALL = [
    Case(operators.gla, torch.float32, 8, length=20),
    Case(operators.gated_scan, torch.bfloat16, 8, length=20),
]


def test_the_command_passes_with_nothing_but_torch(tmp_path):
    for name in ("numpy", "onnx", "pytest", "transformers"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "linattn.check", "--device=cpu"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{len(CASES)} of {len(CASES)} cases passed" in done.stdout
    assert f"the {linattn.build_info()['cpu_isa']} kernels" in done.stdout


def test_every_operator_with_a_step_has_a_case():
    named = {x.removesuffix("_step") for x in models.__all__ if x.endswith("_step")}
    plain = {x.removesuffix("_with_state") for x in linattn.__all__ if x.endswith("_with_state")}
    assert named | plain <= {case.operator.__name__ for case in CASES}


def wrong_output(gla, **arguments):
    out, state = gla(**arguments)
    return out + 1e-4 * out.detach(), state


def wrong_final_state(gla, **arguments):
    out, state = gla(**arguments)
    return out, state + 1e-4 * state.detach() * (arguments["initial_state"] is not None)


def wrong_gradient(gla, **arguments):
    g = arguments["g"]
    return gla(**arguments | {"g": g + 1e-4 * (g - g.detach())})


def nan_in_one_gradient(gla, **arguments):
    k = arguments["k"].clone()
    k.register_hook(lambda dk: dk.index_fill(1, torch.tensor(0), math.nan))
    return gla(**arguments | {"k": k})


def wrong_step_output(step, *arguments):
    return 1.0001 * step(*arguments)


def wrong_step_state(step, *arguments):
    out = step(*arguments)
    arguments[-1][0, 0, 0, 0] += 1e-3
    return out


def misses(report):
    """The phase and the name of each error that the report marks."""
    lines = [line for line in report.splitlines() if "MISS" in line]
    return {f"{x.split()[0]} {name}" for x in lines for name in re.findall(r"(\w+) \S+ MISS", x)}


def plant(monkeypatch, name, fault):
    right = getattr(models, name)
    monkeypatch.setattr(models, name, lambda *args, **kwargs: fault(right, *args, **kwargs))


@pytest.mark.parametrize(
    ("name", "fault", "expected"),
    [
        ("gla", wrong_output, {"forward out"}),
        ("gla", wrong_final_state, {"forward state"}),
        ("gla", wrong_gradient, {"backward dg"}),
        ("gla", nan_in_one_gradient, {"backward dk"}),
        ("gla_step", wrong_step_output, {"step out"}),
        ("gla_step", wrong_step_state, {"step out", "step state"}),
    ],
)
def test_a_planted_fault_is_named(monkeypatch, capsys, name, fault, expected):
    plant(monkeypatch, name, fault)
    assert main(["--device=cpu"], SMALL) == 1
    report = capsys.readouterr().out
    assert misses(report) == expected
    assert "1 of 2 cases passed" in report
    assert report.endswith(f"FAILED: {SMALL[0]}\n")


@pytest.mark.parametrize(
    ("dropped", "expected"),
    [("read_slots", {"out", "pool"}), ("dry_run", {"pool"}), ("accepted", {"pool"})],
)
def test_a_step_that_drops_a_keyword_of_serving_is_named(monkeypatch, capsys, dropped, expected):
    plant(monkeypatch, "gla_step", lambda step, *xs, **more: step(*xs, **without(more, dropped)))
    case = Case(operators.gla, torch.float32, 8, length=80, serves=True)
    assert main(["--device=cpu"], [case]) == 1
    assert misses(capsys.readouterr().out) == {f"serving {name}" for name in expected}


def test_it_goes_on_after_a_case_that_raises(monkeypatch, capsys):
    plant(monkeypatch, "gla", lambda *_, **__: 1 / 0)
    assert main(["--device=cpu"], SMALL) == 1
    report = capsys.readouterr().out
    assert "raised ZeroDivisionError" in report
    assert "1 of 2 cases passed" in report


def test_a_gpu_is_refused_by_a_build_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(linattn, "build_info", lambda: {"cuda": False})
    with pytest.raises(SystemExit, match="cannot run on cuda: this build has no CUDA kernels"):
        main([], SMALL)


def test_a_gpu_that_torch_cannot_use_is_refused_unless_it_is_hidden(monkeypatch, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: a card'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit, match=r"cannot run on cuda: torch .* can use 0 GPUs"):
        main([], SMALL)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main([], SMALL) == 0


@pytest.mark.parametrize("name", ["mps", "cuda:x", "cuda:99"])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(SystemExit, match=f"cannot run on {name}"):
        main([f"--device={name}"], SMALL)
